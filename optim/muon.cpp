#include "optim/muon.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "autograd/tape.h"
#include "core/kernel_profile.h"

namespace tapeformer {
namespace {

// Five Newton-Schulz steps push every singular value of each x[i] towards 1:
// A = XX', X = aX + (bA + cAA) X. A tall matrix takes the transposed form, where A is smaller.
// The steps correct their own rounding errors, so they run in the current Precision.
void orthogonalise(const Tensor& directions) {
  const DType dtype = Precision::operands();
  const bool int16 = Precision::current() == DType::kInt16;
  const Tensor x = directions.to(dtype);
  const int64_t batch = x.shape()[0];
  const int64_t rows = x.shape()[1];
  const int64_t columns = x.shape()[2];
  const bool tall = rows > columns;
  const int64_t side = std::min(rows, columns);
  const Tensor gram = Tensor::empty({batch, side, side}, dtype);
  const Tensor factor = Tensor::empty({batch, side, side}, dtype);
  const Tensor product = Tensor::empty(x.shape(), dtype);
  constexpr int kSteps = 5;
  const Kernels& run = kernels();
  for (int iteration = 0; iteration < kSteps; ++iteration) {
    run.matmul({.a = x,
                .b = x,
                .batch = batch,
                .m = side,
                .n = side,
                .k = std::max(rows, columns),
                .transpose_a = tall,
                .transpose_b = !tall,
                .out = {gram},
                .int16 = int16,
                .symmetric = true});
    run.matmul({.a = gram,
                .b = gram,
                .batch = batch,
                .m = side,
                .n = side,
                .k = side,
                .out = {factor},
                .int16 = int16,
                .symmetric = true});
    run.combine({.a = gram, .a_scale = -4.7750F, .b = factor, .b_scale = 2.0315F, .out = {factor}});
    run.matmul({.a = tall ? x : factor,
                .b = tall ? factor : x,
                .batch = batch,
                .m = rows,
                .n = columns,
                .k = side,
                .out = {product},
                .int16 = int16});
    run.combine({.a = x,
                 .a_scale = 3.4445F,
                 .b = product,
                 .out = {iteration < kSteps - 1 ? x : directions}});
  }
}

// Updates matrices of one shape, stacked so that their small products run side by side.
void update_stack(kernel::Update update, std::span<const kernel::Segment> stack) {
  update.segments = stack;
  const int64_t rows = stack.front().rows;
  const int64_t columns = stack.front().columns;
  const Tensor directions = Tensor::empty({std::ssize(stack), rows, columns});
  kernels().nesterov(update, directions);
  orthogonalise(directions);
  const float aspect = static_cast<float>(rows) / static_cast<float>(columns);
  update.direction_gain = std::sqrt(std::max(1.0F, aspect));
  kernels().descend(update, directions);
}

}  // namespace

void muon_update(const kernel::Update& update) {
  constexpr int64_t kStackElements = 1 << 20;
  const ProfileHeading heading("muon");
  std::map<std::pair<int64_t, int64_t>, std::vector<kernel::Segment>> by_shape;
  for (const kernel::Segment& matrix : update.segments) {
    by_shape[{matrix.rows, matrix.columns}].push_back(matrix);
  }
  for (const auto& [shape, matrices] : by_shape) {
    const size_t most = std::max<int64_t>(1, kStackElements / (shape.first * shape.second));
    for (size_t first = 0; first < matrices.size(); first += most) {
      update_stack(update,
                   std::span(matrices).subspan(first, std::min(most, matrices.size() - first)));
    }
  }
}

}  // namespace tapeformer
