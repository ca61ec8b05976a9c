#pragma once

#include "train/data/data_file.h"
#include "train/data/tokens.h"

namespace tapeformer {

class Source;

// A range of a source's units.
struct Split {
  std::string name;  // for messages, such as "the validation split of input.txt"
  std::shared_ptr<const Source> source;
  int64_t begin = 0, end = 0;

  // Under data.weights, the units that come from one entry of data.path.
  struct Part {
    std::string name;
    double share = 0;
    int64_t begin = 0, end = 0;
  };
  std::vector<Part> parts;
};

// Data files, seen as a row of units: characters of running text, tokens, or rows.
class Source {
 public:
  // What one pass over the files finds.
  struct CorpusStats {
    int64_t units = 0, bytes = 0;
    uint32_t fingerprint = 0;  // of the contents, and not of the files' names or encoding
    std::string alphabet;      // each character once
    int64_t id_bound = 0;      // in token files: the largest id, plus 1
    ReadCounts counts;

    std::string json() const;
    static CorpusStats from_json(std::string_view json);
  };

  virtual ~Source() = default;

  const CorpusStats& stats() const { return stats_; }
  // The files, their formats, and how much was read and left out.
  const std::string& description() const { return description_; }
  // A BPE of up to `size` tokens, learnt from the units before `end`.
  virtual Tokenizer learn_bpe(int64_t end, int64_t size, BpePattern pattern) const = 0;
  // Shows `visit` all the text, in pieces that cut no word. Data that is only ids refuses.
  virtual void visit_texts(const Tokenizer::VisitText& visit) const;
  // The columns that were read for each role of a row. Empty for data that has no columns.
  const Roles& roles() const { return roles_; }

  // The unit at which the validation split begins; it runs to the end. So a source orders its units
  // with those that it holds out last. By default they are the last data.validation_fraction.
  virtual int64_t validation_start(const DataConfig& config) const;
  // For the source of data.validation_path: leaves out the rows or documents that `training` has
  // too, and says so in its description. Both were opened by the same function.
  virtual void leave_out_copies_of(const Source& /*training*/) {}

 protected:
  CorpusStats stats_;
  std::string description_;
  Roles roles_;
};

// Documents, or ids, that follow each other as one long text.
class RunningText : public Source {
 public:
  // With `between` from each document to the next.
  virtual Tokens tokens(const Split& split, const Tokenizer& tokenizer,
                        const Ids& between) const = 0;
  // If it was opened with data.weights: the unit of `split` at which each of its paths begins, and
  // then the end.
  virtual std::vector<int64_t> starts_of_paths(const Split& split) const = 0;
};

// `paths` are as the config gives them, and `files` what they stand for. For a source that will not
// be split, such as a file to evaluate on, config.validation_fraction is 0.
using OpenSource = std::function<std::shared_ptr<Source>(const Paths& paths, const Paths& files,
                                                         const DataConfig& config)>;

// These give RunningText. The first picks one of the other two by the files' formats.
std::shared_ptr<Source> open_running_text(const Paths& paths, const Paths& files,
                                          const DataConfig& config);
std::shared_ptr<Source> open_text(const Paths& paths, const DataFiles& files,
                                  const DataConfig& config);
std::shared_ptr<Source> open_token_files(const Paths& paths, const DataFiles& files,
                                         const DataConfig& config);
// A RowSource of a source and a target.
std::shared_ptr<Source> open_pairs(const Paths& paths, const Paths& files,
                                   const DataConfig& config);

}  // namespace tapeformer
