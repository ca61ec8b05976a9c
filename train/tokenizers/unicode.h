#pragma once

// The normalisers that a tokenizer.json may ask for.

#include <string>

namespace tapeformer {

struct Normalizer {
  bool compose = false;  // NFC
  // BERT's steps, in the order that they apply.
  bool clean = false;  // drop control characters, and make every kind of space a plain one
  bool space_ideographs = false;
  bool strip_accents = false;
  bool lower_case = false;

  bool changes_text() const { return compose || is_berts(); }
  std::string operator()(std::string_view text) const;

 private:
  bool is_berts() const { return clean || space_ideographs || strip_accents || lower_case; }
};

}  // namespace tapeformer
