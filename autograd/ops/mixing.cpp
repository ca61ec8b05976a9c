#include "autograd/ops/mixing.h"

#include <algorithm>
#include <cmath>

#include "autograd/ops/support.h"

namespace tapeformer {
namespace {

kernel::Embedding rows_of(const Var& chosen, int64_t column) {
  constexpr size_t kUnit = 16;
  const std::span<const float> marks = chosen.value().floats();
  const int64_t rows = chosen.value().rows();
  const int64_t columns = chosen.value().columns();
  std::vector<int32_t> ids;
  for (int32_t row = 0; row < rows; ++row) {
    if (marks[row * columns + column] != 0) ids.push_back(row);
  }
  for (int32_t row = 0; row < rows && ids.size() > kUnit && ids.size() % kUnit != 0; ++row) {
    if (marks[row * columns + column] == 0) ids.push_back(row);
  }
  return {Tensor::from_ints({std::ssize(ids)}, ids)};
}

}  // namespace

Var normed_linear(const Var& x, const Var& weight, float epsilon) {
  check_real("normed_linear", x);
  check_real("normed_linear", weight);
  check(weight.shape().rank() == 2 && weight.shape()[1] == x.shape()[-1],
        "normed_linear: a weight of {} does not suit an input of {}", weight.shape(), x.shape());
  const kernel::NormedLinear call{x.value().to(DType::kF32), weight.value().to(DType::kF32),
                                  epsilon, Tensor::empty(x.shape().with(-1, weight.shape()[0])),
                                  Tensor::empty({x.value().rows()})};
  kernels().normed_linear(call);
  return apply_op({"normed_linear", {x, weight}, epsilon}, call.y, [call](const Gradients& g) {
    const Destination dx = g.input(0);
    kernels().normed_linear_backward(call, g.output().to(DType::kF32), dx, g.input(1));
  });
}

Var mix(const std::vector<Var>& sources, const Var& weights, int64_t width) {
  kernel::Mix call{{}, weights.value(), width};
  int64_t runs = 0;
  for (const Var& source : sources) {
    check_real("mix", source);
    check(source.shape().with(-1, 0) == weights.shape().with(-1, 0) &&
              source.shape()[-1] % width == 0,
          "mix: a source of {} does not suit weights of {} and a width of {}", source.shape(),
          weights.shape(), width);
    call.sources.push_back(source.value());
    runs += source.shape()[-1] / width;
  }
  check(runs > 0 && weights.shape()[-1] % runs == 0 && call.weights.dtype() == DType::kF32,
        "mix: {} runs need f32 weights for each, not {}", runs, weights.shape());
  const Tensor y = Tensor::empty(weights.shape().with(-1, weights.shape()[-1] / runs * width));
  kernels().mix(call, y);
  Op op{"mix", sources, width};
  op.inputs.push_back(weights);
  return apply_op(op, y, [call](const Gradients& g) {
    std::vector<Destination> dsources(call.sources.size());
    for (size_t i = 0; i < dsources.size(); ++i) dsources[i] = g.input(i);
    const Tensor dweights = empty_like(call.weights);
    kernels().mix_backward(call, g.output().to(DType::kF32), dsources, dweights);
    g.add(dsources.size(), dweights);
  });
}

Var sinkhorn(const Var& logits, int64_t rounds) {
  check_real("sinkhorn", logits);
  const kernel::Sinkhorn call{logits.value().to(DType::kF32),
                              std::llround(std::sqrt(logits.shape()[-1])), rounds};
  check(call.size * call.size == logits.shape()[-1] && rounds > 0,
        "sinkhorn: needs a round, and a square number of columns, not {}", logits.shape());
  const Tensor y = empty_like(call.logits);
  kernels().sinkhorn(call, y);
  return apply_op({"sinkhorn", {logits}, call}, y, [call](const Gradients& g) {
    const Tensor dlogits = empty_like(call.logits);
    kernels().sinkhorn_backward(call, g.output(), dlogits);
    g.add(0, dlogits);
  });
}

Var top_k_mask(const Var& scores, int64_t k) {
  const int64_t columns = scores.value().columns();
  check(k >= 1 && k <= columns, "top_k_mask: cannot choose {} of {} columns", k, columns);
  const std::span<const float> values = scores.value().floats();
  std::vector<float> marks(values.size());
  for (size_t row = 0; row < values.size(); row += columns) {
    for (int64_t taken = 0; taken < k; ++taken) {
      size_t best = SIZE_MAX;
      for (size_t i = row; i < row + columns; ++i) {
        if (marks[i] == 0 && (best == SIZE_MAX || values[i] > values[best])) best = i;
      }
      marks[best] = 1;
    }
  }
  return apply_op({"top_k_mask", {Var(scores.value())}, k},
                  Tensor::from_floats(scores.shape(), marks), {});
}

Var take_rows(const Var& x, const Var& chosen, int64_t column) {
  check(x.shape().with(-1, 0) == chosen.shape().with(-1, 0) && column >= 0 &&
            column < chosen.shape()[-1],
        "take_rows: column {} of {} cannot choose rows of {}", column, chosen.shape(), x.shape());
  const kernel::Embedding rows = rows_of(chosen, column);
  const Tensor y = Tensor::empty({rows.ids.elements(), x.shape()[-1]}, x.value().dtype());
  kernels().embedding(rows, x.value(), y);
  return apply_op({"take_rows", {x, chosen}, column}, y, [rows](const Gradients& g) {
    kernels().embedding_backward(rows, g.output(), g.input(0));
  });
}

Var put_rows(const std::vector<Var>& parts, const Var& chosen) {
  check(std::ssize(parts) == chosen.shape()[-1], "put_rows: {} parts for a choice of {}",
        parts.size(), chosen.shape());
  const Tensor y = Tensor::empty(chosen.shape().with(-1, parts[0].shape()[-1]));
  std::vector<kernel::Embedding> rows;
  for (const Var& part : parts) {
    rows.push_back(rows_of(chosen, std::ssize(rows)));
    check(part.shape() == Shape{rows.back().ids.elements(), y.columns()},
          "put_rows: a part of {} is not the rows that were taken", part.shape());
    kernels().embedding_backward(rows.back(), part.value(), {y, rows.size() > 1});
  }
  Op op{"put_rows", parts};
  op.inputs.push_back(chosen);
  return apply_op(op, y, [rows](const Gradients& g) {
    for (size_t i = 0; i < rows.size(); ++i) {
      const Tensor dpart = Tensor::empty({rows[i].ids.elements(), g.output().columns()});
      kernels().embedding(rows[i], g.output(), dpart);
      g.add(i, dpart);
    }
  });
}

}  // namespace tapeformer
