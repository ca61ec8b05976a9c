#include "autograd/ops/support.h"

namespace tapeformer {

Var embedding(const Var& table, const Tensor& ids, float scale) {
  check_real("embedding", table);
  check_ids("embedding", "ids", ids);
  check(table.shape().rank() == 2, "embedding: the table must be [rows, width], not {}",
        table.shape());
  std::vector<int64_t> sizes(ids.shape().begin(), ids.shape().end());
  sizes.push_back(table.shape()[1]);
  const Tensor y = Tensor::empty(Shape(sizes));
  const kernel::Embedding call{ids, scale};
  kernels().embedding(call, table.value(), y);
  return apply_op(
      {"embedding", {table}, EmbeddingAttributes{ids, scale}}, y,
      [call](const Gradients& g) { kernels().embedding_backward(call, g.output(), g.input(0)); });
}

}  // namespace tapeformer
