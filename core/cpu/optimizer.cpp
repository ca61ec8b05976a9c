// Gradient clipping, the update and the bf16 copy of the weights, in one pass over memory.

#include <map>
#include <optional>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/optimizer.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

using kernel::Segment;
using kernel::Update;

// What the gradients are multiplied by, or nothing if their norm is not finite.
std::optional<float> clip_factor(const Update& call) {
  const float norm = *address_of(call.gradient_norm);
  if (!std::isfinite(norm)) return std::nullopt;
  return call.clip_norm > 0 ? std::min(1.0F, call.clip_norm / (norm + 1e-6F)) : 1.0F;
}

// A thread's part of one segment.
struct Piece {
  Piece(const Update& call, const Segment& segment, int64_t offset, int64_t length)
      : length(length),
        values(address_of(call.values) + offset),
        gradients(address_of(call.gradients) + offset),
        first_moments(address_of(call.first_moments) + offset),
        rounded(Cursor(call.rounded_values) + offset),
        offset(offset),
        rate(segment.rate * address_of(call.step)[0]),
        kept(call.decoupled_decay ? 1 - rate * segment.decay : 1),
        pull(call.decoupled_decay ? 0 : segment.decay) {}

  template <typename At>
  HWY_INLINE Vec gradient(At at, float clip) const {
    return hn::MulAdd(at.load(gradients), splat(clip), at.load(values) * splat(pull));
  }

  template <typename At>
  HWY_INLINE void descend(At at, Vec direction) const {
    const Vec value = hn::NegMulAdd(splat(rate), direction, at.load(values) * splat(kept));
    at.store(value, values);
    if (rounded) at.store(value, rounded);
  }

  int64_t length;
  float* values;
  const float* gradients;
  float* first_moments;
  Cursor rounded;
  int64_t offset;
  float rate;
  float kept, pull;  // weight decay: apart from the gradient, or as an L2 term in it
};

// Shares out the elements of all segments evenly, in one parallel region.
template <typename Body>
void for_pieces(const Update& call, const Body& body) {
  int64_t total = 0;
  for (const Segment& segment : call.segments) total += segment.rows * segment.columns;
  parallel_for(total, 2, [&](Range range) HWY_ATTR {
    int64_t passed = 0;
    for (const Segment& segment : call.segments) {
      const int64_t size = segment.rows * segment.columns;
      const int64_t begin = std::max<int64_t>(0, range.begin - passed);
      const int64_t end = std::min(size, range.end - passed);
      if (begin < end) body(Piece(call, segment, segment.offset + begin, end - begin));
      passed += size;
    }
  });
}

void adam(const Update& call) {
  const std::optional<float> clip = clip_factor(call);
  if (!clip) return;
  for_pieces(call, [&](const Piece piece) HWY_ATTR {
    float* second_moments = address_of(call.second_moments) + piece.offset;
    const Vec first_gain = splat(1 - call.beta1);
    const Vec second_gain = splat(1 - call.beta2);
    const Vec first_correction = splat(address_of(call.step)[1]);
    const Vec second_correction = splat(address_of(call.step)[2]);
    const Vec epsilon = splat(call.epsilon);
    for_chunks(piece.length, [&](auto at) HWY_ATTR {
      const Vec gradient = piece.gradient(at, *clip);
      Vec first = at.load(piece.first_moments);
      Vec second = at.load(second_moments);
      first = hn::MulAdd(first_gain, gradient - first, first);
      second = hn::MulAdd(second_gain, gradient * gradient - second, second);
      at.store(first, piece.first_moments);
      at.store(second, second_moments);
      piece.descend(at,
                    first * first_correction / (hn::Sqrt(second * second_correction) + epsilon));
    });
  });
}

void sgd(const Update& call) {
  const std::optional<float> clip = clip_factor(call);
  if (!clip) return;
  for_pieces(call, [&](const Piece piece) HWY_ATTR {
    for_chunks(piece.length, [&](auto at) HWY_ATTR {
      const Vec velocity =
          hn::MulAdd(splat(call.beta1), at.load(piece.first_moments), piece.gradient(at, *clip));
      at.store(velocity, piece.first_moments);
      piece.descend(at, velocity);
    });
  });
}

// Updates the momentum, and writes the look-ahead direction, scaled to a Frobenius norm of 1.
void muon_direction(const Piece piece, float momentum, float clip, float* direction) {
  Vec squares = splat(0);
  for_chunks(piece.length, [&](auto at) HWY_ATTR {
    const Vec fresh = splat(1 - momentum) * piece.gradient(at, clip);
    const Vec moment = hn::MulAdd(splat(momentum), at.load(piece.first_moments), fresh);
    const Vec ahead = hn::MulAdd(splat(momentum), moment, fresh);
    at.store(moment, piece.first_moments);
    at.store(ahead, direction);
    squares = hn::MulAdd(ahead, ahead, squares);
  });
  const Vec scale = splat(1 / std::max(1e-7F, std::sqrt(sum_of(squares))));
  for_chunks(piece.length,
             [&](auto at) HWY_ATTR { at.store(scale * at.load(direction), direction); });
}

// Five Newton-Schulz steps push every singular value of each x[i] towards 1:
// A = XX', X = aX + (bA + cAA) X. A tall matrix takes the transposed form, where A is smaller.
void orthogonalise(const Tensor& x) {
  const int64_t batch = x.shape()[0];
  const int64_t rows = x.shape()[1];
  const int64_t columns = x.shape()[2];
  const bool tall = rows > columns;
  const int64_t side = std::min(rows, columns);
  const Tensor gram = Tensor::empty({batch, side, side});
  const Tensor factor = Tensor::empty({batch, side, side});
  const Tensor product = Tensor::empty(x.shape());
  const Kernels& run = kernels();
  for (int iteration = 0; iteration < 5; ++iteration) {
    run.matmul({.a = x,
                .b = x,
                .batch = batch,
                .m = side,
                .n = side,
                .k = std::max(rows, columns),
                .transpose_a = tall,
                .transpose_b = !tall,
                .out = {gram}});
    run.matmul(
        {.a = gram, .b = gram, .batch = batch, .m = side, .n = side, .k = side, .out = {factor}});
    run.combine({.a = gram, .a_scale = -4.7750F, .b = factor, .b_scale = 2.0315F, .out = {factor}});
    run.matmul({.a = tall ? x : factor,
                .b = tall ? factor : x,
                .batch = batch,
                .m = rows,
                .n = columns,
                .k = side,
                .out = {product}});
    run.combine({.a = x, .a_scale = 3.4445F, .b = product, .out = {x}});
  }
}

// Updates matrices of one shape, stacked so that their small products run side by side.
void muon_stack(const Update& call, std::span<const Segment> stack, float clip) {
  const int64_t rows = stack.front().rows;
  const int64_t columns = stack.front().columns;
  const int64_t size = rows * columns;
  const Tensor directions = Tensor::empty({std::ssize(stack), rows, columns});
  const auto for_matrices = [&](const auto& body) HWY_ATTR {
    parallel_for(std::ssize(stack), size, [&](Range range) HWY_ATTR {
      for (int64_t i = range.begin; i < range.end; ++i) {
        body(Piece(call, stack[i], stack[i].offset, size), address_of(directions) + i * size);
      }
    });
  };
  for_matrices([&](const Piece piece, float* direction)
                   HWY_ATTR { muon_direction(piece, call.beta1, clip, direction); });
  orthogonalise(directions);
  const float gain =
      std::sqrt(std::max(1.0F, static_cast<float>(rows) / static_cast<float>(columns)));
  for_matrices([&](const Piece piece, const float* direction) HWY_ATTR {
    for_chunks(size,
               [&](auto at) HWY_ATTR { piece.descend(at, splat(gain) * at.load(direction)); });
  });
}

void muon(const Update& call) {
  const std::optional<float> clip = clip_factor(call);
  if (!clip) return;
  constexpr int64_t kStackElements = 1 << 20;
  std::map<std::pair<int64_t, int64_t>, std::vector<Segment>> by_shape;
  for (const Segment& matrix : call.segments) {
    by_shape[{matrix.rows, matrix.columns}].push_back(matrix);
  }
  for (const auto& [shape, matrices] : by_shape) {
    const size_t most = std::max<int64_t>(1, kStackElements / (shape.first * shape.second));
    for (size_t first = 0; first < matrices.size(); first += most) {
      muon_stack(call, std::span(matrices).subspan(first, std::min(most, matrices.size() - first)),
                 *clip);
    }
  }
}

void install(Kernels& table) {
  table.adam = adam;
  table.sgd = sgd;
  table.muon = muon;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_optimizer)
