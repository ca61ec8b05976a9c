#pragma once

#include <cstdint>
#include <string>

namespace tapeformer {

// The word error rate is errors / words.
struct WordErrors {
  int64_t errors = 0;  // the fewest substitutions, insertions and deletions of words
  int64_t words = 0;   // in the wanted text
};

// Case, punctuation and the way a letter is encoded are not errors. In scripts without spaces, such
// as Chinese, each character counts as a word.
WordErrors word_errors(const std::string& wanted, const std::string& given);

}  // namespace tapeformer
