#pragma once

#include <map>
#include <string>

#include "core/tensor.h"

namespace tapeformer {

// The attention keys and values of the tokens so far, so that generation computes each only once.
class KvCache {
 public:
  explicit KvCache(int64_t capacity) : capacity_(capacity) {}

  int64_t length() const { return length_; }
  // Keeps these rows of the batch, in this order and with any repeats, as a beam search needs.
  void select_rows(const std::vector<int32_t>& rows);

 private:
  friend class Attention;
  friend class Transformer;

  // Stores the last `width` columns of packed[batch, new positions, ...] after the cached ones.
  const Tensor& append(const std::string& layer, const Tensor& packed, int64_t width);

  int64_t capacity_;
  int64_t length_ = 0;
  std::map<std::string, Tensor> keys_values_;  // by attention layer: [batch, positions, K | V]
  Tensor source_lengths_;
};

}  // namespace tapeformer
