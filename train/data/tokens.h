#pragma once

#include "train/io/files.h"
#include "train/io/stored_bytes.h"
#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

// Ids of `width` bytes each: 2, 4 or 8.
struct PackedIds {
  StoredBytes bytes;
  int64_t width = 2;

  int64_t size() const { return bytes.size() / width; }
  PackedIds part(int64_t begin, int64_t end) const {
    return {bytes.part(begin * width, (end - begin) * width), width};
  }
  // Appends those in [begin, end). One that is too large for an id becomes the largest.
  void read(int64_t begin, int64_t end, Ids& ids) const;
};

// A long run of ids, which may span several files.
class Tokens {
 public:
  // The bytes that each id takes.
  static int64_t width_for(const Tokenizer& tokenizer) {
    return tokenizer.size() > 1 << 16 ? 4 : 2;
  }
  static void pack(const Ids& ids, int64_t width, std::string& bytes);

  void append(const PackedIds& part);

  int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  Ids read(int64_t begin, int64_t end) const;

 private:
  std::vector<PackedIds> parts_;
  std::vector<int64_t> ends_;
};

}  // namespace tapeformer
