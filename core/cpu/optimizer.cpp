// Gradient clipping, the update and the bf16 copy of the weights, in one pass over memory.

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

// It stops at the first value that is not.
HWY_INLINE bool is_zero(const float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec v = i + kLanes <= count ? Chunk<true>{i, kLanes}.load(values)
                                      : Chunk<false>{i, count - i}.load(values);
    if (!hn::AllTrue(Floats(), v == splat(0))) return false;
  }
  return true;
}

// The rows of a lazy segment that have a gradient.
template <typename Body>
void for_used_rows(const Update& call, const Segment& segment, const Body& body) {
  parallel_for(segment.rows, segment.columns, [&](Range range) HWY_ATTR {
    for (int64_t row = range.begin; row < range.end; ++row) {
      const int64_t offset = segment.offset + row * segment.columns;
      if (!is_zero(address_of(call.gradients) + offset, segment.columns))
        body(Piece(call, segment, offset, segment.columns));
    }
  });
}

// Shares out the elements of all other segments evenly, in one parallel region.
template <typename Body>
void for_pieces(const Update& call, const Body& body) {
  int64_t total = 0;
  for (const Segment& segment : call.segments) {
    if (segment.lazy)
      for_used_rows(call, segment, body);
    else
      total += segment.rows * segment.columns;
  }
  parallel_for(total, 2, [&](Range range) HWY_ATTR {
    int64_t passed = 0;
    for (const Segment& segment : call.segments) {
      const int64_t size = segment.lazy ? 0 : segment.rows * segment.columns;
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

// Calls body(piece, its direction) for each segment, whole, on some thread.
template <typename Body>
void for_matrices(const Update& call, const Tensor& directions, const Body& body) {
  const int64_t size = call.segments[0].rows * call.segments[0].columns;
  parallel_for(std::ssize(call.segments), size, [&](Range range) HWY_ATTR {
    for (int64_t i = range.begin; i < range.end; ++i) {
      const Segment& matrix = call.segments[i];
      body(Piece(call, matrix, matrix.offset, size), address_of(directions) + i * size);
    }
  });
}

void nesterov(const Update& call, const Tensor& directions) {
  const std::optional<float> clip = clip_factor(call);
  if (!clip) return kernels().zero(directions);
  const float momentum = call.beta1;
  for_matrices(call, directions, [&](const Piece piece, float* direction) HWY_ATTR {
    Vec squares = splat(0);
    for_chunks(piece.length, [&](auto at) HWY_ATTR {
      const Vec fresh = splat(1 - momentum) * piece.gradient(at, *clip);
      const Vec moment = hn::MulAdd(splat(momentum), at.load(piece.first_moments), fresh);
      const Vec ahead = hn::MulAdd(splat(momentum), moment, fresh);
      at.store(moment, piece.first_moments);
      at.store(ahead, direction);
      squares = hn::MulAdd(ahead, ahead, squares);
    });
    const Vec scale = splat(1 / std::max(1e-7F, std::sqrt(sum_of(squares))));
    for_chunks(piece.length,
               [&](auto at) HWY_ATTR { at.store(scale * at.load(direction), direction); });
  });
}

void descend(const Update& call, const Tensor& directions) {
  if (!clip_factor(call)) return;
  const float gain = call.direction_gain;
  for_matrices(call, directions, [&](const Piece piece, const float* direction) HWY_ATTR {
    for_chunks(piece.length,
               [&](auto at) HWY_ATTR { piece.descend(at, splat(gain) * at.load(direction)); });
  });
}

void install_optimizer(Kernels& table) {
  table.adam = adam;
  table.sgd = sgd;
  table.nesterov = nesterov;
  table.descend = descend;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_optimizer)
