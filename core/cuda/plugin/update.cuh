// The optimizers' updates, for one pack of parameters.
#pragma once

#include "core/cuda/plugin/pack.cuh"

namespace tapeformer::cuda {

__device__ inline bool is_all_zeros(const Array& array, int64_t first, int64_t count) {
  for (int64_t done = 0; done < count; done += kPack) {
    const Pack x = load(array, Place{first + done, count - done});
    if (pack_of([&](int j) { return x[j] != 0 ? 1.0F : 0.0F; }).sum() > 0) return false;
  }
  return true;
}

// Moves a running mean, which is in `moments`, towards x. It returns the new mean.
__device__ inline Pack update_mean(const Array& moments, Place place, float beta, const Pack& x) {
  const Pack old = load(moments, place);
  const Pack mean = pack_of([&](int j) { return old[j] + (1 - beta) * (x[j] - old[j]); });
  store(moments, place, mean);
  return mean;
}

__device__ inline void do_item(const Update& c, int64_t i) {
  const auto piece = entry_of<Piece>(c.pieces, i);
  const PackInRow own(i - piece.first, piece.columns);
  const int64_t row = own.row * piece.columns;
  const Place place = own.from(piece.offset + row);
  const Place in_directions = own.from(piece.offset_in_directions + row);
  const float norm = element(c.gradient_norm, 0);
  if (!(norm < INFINITY)) {
    if (c.rule == Update::kNesterov) store(c.directions, in_directions, {});
    return;
  }
  if (piece.lazy && is_all_zeros(c.gradients, piece.offset + row, piece.columns)) return;

  const Pack value = load(c.values, place);
  Pack direction;
  if (c.rule == Update::kDescend) {
    direction = c.direction_gain * load(c.directions, in_directions);
  } else {
    const float clip = c.clip_norm > 0 ? fminf(1, c.clip_norm / (norm + 1e-6F)) : 1;
    Pack gradient = clip * load(c.gradients, place);
    if (!c.decoupled_decay) gradient = gradient + piece.decay * value;
    if (c.rule == Update::kSgd) {
      direction = c.beta1 * load(c.first_moments, place) + gradient;
      store(c.first_moments, place, direction);
    } else {
      const Pack first = update_mean(c.first_moments, place, c.beta1, gradient);
      if (c.rule == Update::kNesterov)
        return store(c.directions, in_directions, c.beta1 * first + (1 - c.beta1) * gradient);
      const Pack second = update_mean(c.second_moments, place, c.beta2, gradient * gradient);
      const float first_gain = element(c.step, 1), second_gain = element(c.step, 2);
      direction = pack_of([&](int j) {
        return first[j] * first_gain / (sqrtf(second[j] * second_gain) + c.epsilon);
      });
    }
  }
  const float rate = piece.rate * element(c.step, 0);
  const Pack moved = (c.decoupled_decay ? 1 - rate * piece.decay : 1) * value + -rate * direction;
  store(c.values, place, moved);
  store(c.rounded, place, moved);
}

}  // namespace tapeformer::cuda
