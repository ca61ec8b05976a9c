#include "nn/kv_cache.h"

#include "autograd/ops/support.h"

namespace tapeformer {

const Tensor& KvCache::append(const std::string& layer, const Tensor& packed, int64_t width) {
  const int64_t batch = packed.shape()[0];
  const int64_t added = packed.shape()[1];
  check(length_ + added <= capacity_, "the cache holds {} positions, not {}", capacity_,
        length_ + added);
  Tensor& stored = keys_values_[layer];
  if (!stored) stored = Tensor::empty({batch, capacity_, width}, packed.dtype());
  check(stored.shape()[0] == batch, "the cache holds {} sequences, not {}", stored.shape()[0],
        batch);
  kernels().copy({{batch, added, width},
                  contiguous(packed, packed.columns() - width),
                  contiguous(stored, length_ * width)});
  return stored;
}

void KvCache::select_rows(const std::vector<int32_t>& rows) {
  const Tensor ids = Tensor::from_ints({std::ssize(rows)}, rows);
  for (auto& [layer, stored] : keys_values_) {
    const Tensor selected = Tensor::empty(stored.shape().with(0, ids.elements()), stored.dtype());
    const int64_t size = stored.shape().with(0, 1).elements();
    kernels().embedding({ids}, stored.reshaped({stored.shape()[0], size}), selected);
    stored = selected;
  }
  if (!source_lengths_) return;
  std::vector<int32_t> lengths;
  lengths.reserve(rows.size());
  for (const int32_t row : rows) lengths.push_back(source_lengths_.ints()[row]);
  source_lengths_ = Tensor::from_ints(ids.shape(), lengths);
}

}  // namespace tapeformer
