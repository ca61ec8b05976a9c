#pragma once

// Which parts of running text are held out for validation, and which are left out as duplicates.
// Sizes and places are in units: characters of text, or the tokens of token files.

#include "train/data/source.h"

namespace tapeformer {

struct Range {
  int64_t begin = 0, end = 0;
};
using Ranges = std::vector<Range>;  // in order, and none overlaps another

int64_t units_in(const Ranges& ranges);

// A file of plain text or of tokens, or one row of a file of rows.
struct Document {
  int64_t size = 0;
  uint32_t checksum = 0;  // documents of one size and checksum are copies
  int32_t source = 0;     // from sources_of
  bool is_row = false;
  uint32_t hash = 0;  // a second one. Among millions of documents, checksums alone collide
};
using Documents = std::vector<Document>;  // in the order of their text

// For each file, a number that it shares with the other files of its entry in data.path.
// Under data.weights that is the entry's index, and never falls from one file to the next.
std::vector<int32_t> sources_of(const Paths& paths, const DataFiles& files,
                                const DataConfig& config);

// Under data.weights: where each of `count` sources lies in the text. It may be empty.
Ranges ranges_of_sources(const Documents& documents, size_t count);

// About `fraction` of each source. A long document gives its end. Of short ones, some are held out
// whole, from all over the source. Copies of a document are all treated alike.
Ranges choose_held_out(const Documents& documents, double fraction);

// A range for each document that has the same text as an earlier one.
Ranges find_duplicates(const Documents& documents);

// Those of `documents` that are among `others` too.
Ranges find_copies(const Documents& documents, const Documents& others);

// Whether a document before the first of `ranges` has a copy from there on.
bool has_copies_across(const Documents& documents, const Ranges& ranges);

// A text in two parts. As a Source's units, all that is kept comes before all that is held out.
// What is `dropped` is in neither.
class Holdout {
 public:
  Holdout() = default;
  Holdout(int64_t text_size, const Ranges& held_out, Ranges dropped = {});

  int64_t size() const { return size_; }  // of both parts
  int64_t kept_size() const { return kept_size_; }
  // Where these units lie in the text. They must all be of one part.
  Ranges places_of(Range units) const;
  // The unit of `split` at which each of these stretches of the text begins, and then its end.
  std::vector<int64_t> starts_of(const Ranges& stretches, const Split& split) const;
  // The fingerprint of the units in their new order, given that of the text.
  uint32_t fingerprint(uint32_t of_text) const;

 private:
  Ranges kept_, held_out_, dropped_;
  int64_t kept_size_ = 0, size_ = 0;
};

}  // namespace tapeformer
