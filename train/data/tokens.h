#pragma once

#include "train/io/files.h"
#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

// A long run of ids, packed in 16 or 32 bits, that may span several mapped files.
class Tokens {
 public:
  // The bytes that each id takes.
  static int64_t width_for(const Tokenizer& tokenizer) {
    return tokenizer.size() > 1 << 16 ? 4 : 2;
  }
  static void pack(const Ids& ids, int64_t width, std::string& bytes);

  explicit Tokens(int64_t width) : width_(width) {}
  void append(const SharedBytes& packed);

  int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  Ids read(int64_t begin, int64_t end) const;

 private:
  int64_t width_;
  std::vector<SharedBytes> parts_;
  std::vector<int64_t> ends_;
};

}  // namespace tapeformer
