// Rows of a table, and their gradients.

#include <numeric>

#include "core/cuda/lowering.h"

namespace tapeformer::cuda {
namespace {

// i32 [ids, 2]: each id and its place, by a counting sort. An id outside the table becomes -1.
Tensor sorted_ids(std::span<const int32_t> ids, int64_t table_rows) {
  const auto valid = [&](int32_t id) { return id >= 0 && id < table_rows ? id : -1; };
  std::vector<int32_t> starts(table_rows + 2);
  for (const int32_t id : ids) ++starts[valid(id) + 2];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<int32_t> pairs(2 * ids.size());
  for (int32_t place = 0; place < std::ssize(ids); ++place) {
    const int64_t rank = starts[valid(ids[place]) + 1]++;
    pairs[2 * rank] = valid(ids[place]);
    pairs[2 * rank + 1] = place;
  }
  return Tensor::from_ints({std::ssize(ids), 2}, pairs);
}

}  // namespace

void look_up(const kernel::Embedding& c, const Tensor& table, const Tensor& y) {
  append(Lookup{c.ids.elements() * packs_of(table.columns()), to_read(c.ids), on_gpu(table),
                on_gpu(y), table.columns(), c.scale});
}

// The passes depend only on how many ids there are, so each step makes the same calls.
void embedding_backward(const kernel::Embedding& c, const Tensor& dy, const Destination& dtable) {
  if (!dtable.add) kernels().zero(dtable.tensor);
  const Tensor sorted = sorted_ids(c.ids.ints(), dtable.tensor.rows());
  const int64_t width = dy.columns();
  int64_t spread = 1;
  for (Tensor rows = dy; rows; spread *= kRowsInAWindow) {
    const int64_t windows = divided_up(rows.rows(), kRowsInAWindow);
    const Tensor carried = windows > 1 ? Tensor::empty({windows, width}) : Tensor();
    append(AddRows{windows * packs_of(width), to_read(sorted), on_gpu(rows),
                   on_gpu(dtable.tensor, true), on_gpu(carried), rows.rows(), width, spread,
                   c.scale});
    rows = carried;
  }
}

}  // namespace tapeformer::cuda
