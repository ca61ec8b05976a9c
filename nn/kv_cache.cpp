#include "nn/kv_cache.h"

#include <algorithm>

#include "autograd/ops/support.h"

namespace tapeformer {
namespace {

// The first `length` positions of a store [batch, room, width], in a new one with this much room.
Tensor with_room(const Tensor& stored, int64_t length, int64_t room) {
  const Tensor result = Tensor::empty(stored.shape().with(1, room), stored.dtype());
  kernels().copy({stored.shape().with(1, length), contiguous(stored), contiguous(result)});
  return result;
}

Tensor rows_of(const Tensor& x, const Tensor& rows) {
  const Shape shape = x.shape().with(0, rows.elements());
  const int64_t size = shape.with(0, 1).elements();
  if (x.dtype() == DType::kI32) {
    std::vector<int32_t> values;
    for (const int32_t row : rows.ints()) {
      const auto own = x.ints().subspan(row * size, size);
      values.insert(values.end(), own.begin(), own.end());
    }
    return Tensor::from_ints(shape, values);
  }
  const Tensor result = Tensor::empty(shape, x.dtype());
  kernels().embedding({rows}, x.reshaped({x.shape()[0], size}), result);
  return result;
}

}  // namespace

Tensor KvCache::extend(const std::string& name, const Tensor& x) {
  check(x && x.shape().rank() >= 2 && x.elements() > 0,
        "{}: a cache stores [batch, length, ...], not {}", name, x.shape());
  const int64_t batch = x.shape()[0], added = x.shape()[1], width = x.elements() / (batch * added);
  const Tensor& stored = append(name, x.reshaped({batch, added, width}), width);
  const int64_t length = length_ + added;
  Tensor all = with_room(stored, length, length).reshaped(x.shape().with(1, length));
  Recorder::notify({"cache", {Var(x)}, CacheAttributes{name, length}}, {Var(all)});
  return all;
}

const Tensor& KvCache::append(const std::string& name, const Tensor& x, int64_t width) {
  check(x && x.dtype() != DType::kI32 && x.shape().rank() == 3 && width <= x.columns(),
        "{}: a cache stores f32 or bf16 [batch, length, {} or more], not {}", name, width,
        x.shape());
  const int64_t batch = x.shape()[0], added = x.shape()[1], length = length_ + added;
  check(length <= capacity_, "the cache holds {} positions, not {}", capacity_, length);
  const int64_t room = std::min(capacity_, length + std::max<int64_t>(length / 2, 32));
  Tensor& stored = entries_[name];
  if (!stored) {
    check(length_ == 0, "{}: nothing was stored for the earlier tokens. Call it in every pass",
          name);
    stored = Tensor::empty({batch, room, width}, x.dtype());
  }
  check(stored.shape().rank() == 3 && stored.shape().with(1, 0) == Shape{batch, 0, width},
        "{}: the cache holds {}, so it cannot take {} sequences of width {}", name, stored.shape(),
        batch, width);
  if (stored.shape()[1] < length)
    stored = with_room(stored, std::min(length_, stored.shape()[1]), room);
  kernels().copy({{batch, added, width},
                  contiguous(x, x.columns() - width),
                  contiguous(stored, length_ * width)});
  Recorder::notify({"cache", {Var(x)}, CacheAttributes{name, length}}, {Var(stored)});
  return stored;
}

void KvCache::select_rows(const std::vector<int32_t>& rows) {
  const Tensor ids = Tensor::from_ints({std::ssize(rows)}, rows);
  for (auto& [name, entry] : entries_) {
    if (!entry) continue;
    const int64_t batch = entry.shape().rank() > 0 ? entry.shape()[0] : 0;
    check(std::ranges::all_of(rows, [&](int32_t row) { return row >= 0 && row < batch; }),
          "{}: the cache has {}, whose first axis must be the batch", name, entry.shape());
    entry = rows_of(entry, ids);
  }
}

}  // namespace tapeformer
