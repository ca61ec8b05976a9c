// The kernels that sum along rows. Each is the function that a team of threads runs for one row. A
// thread writes only the columns that it has read, so a gradient may overwrite its input.
#pragma once

#include <cfloat>

#include "core/cuda/plugin/pack.cuh"

namespace tapeformer::cuda {

// Calls visit(column) for this thread's columns.
template <typename Visit>
__device__ void for_columns(Team team, int64_t width, Visit visit) {
  for (int64_t column = team.member(); column < width; column += team.size) visit(column);
}

// The same for the first column of each of its packs.
template <typename Visit>
__device__ void for_packs(Team team, int64_t width, Visit visit) {
  for_columns(team, pieces_of(width, kPack), [&](int64_t pack) { visit(pack * kPack); });
}

template <typename Term>
__device__ float row_sum(Team team, int64_t width, Term term) {
  float total = 0;
  for_columns(team, width, [&](int64_t j) { total += term(j); });
  return team.sum(total);
}

template <typename Term>
__device__ float row_largest(Team team, int64_t width, Term term) {
  float largest = -INFINITY;
  for_columns(team, width, [&](int64_t j) { largest = fmaxf(largest, term(j)); });
  return team.largest(largest);
}

__device__ inline void do_row(const Softmax& c, int64_t row, Team team) {
  const int64_t at = row * c.width;
  if (has(c.dy) && c.logarithm) {
    const float total = row_sum(team, c.width, [&](int64_t j) { return load(c.dy, at + j); });
    return for_columns(team, c.width, [&](int64_t j) {
      store(c.dx, at + j, load(c.dy, at + j) - expf(load(c.y, at + j)) * total);
    });
  }
  if (has(c.dy)) {
    const float dot =
        row_sum(team, c.width, [&](int64_t j) { return load(c.y, at + j) * load(c.dy, at + j); });
    return for_columns(team, c.width, [&](int64_t j) {
      store(c.dx, at + j, load(c.y, at + j) * (load(c.dy, at + j) - dot));
    });
  }
  const float largest = row_largest(team, c.width, [&](int64_t j) { return load(c.x, at + j); });
  const auto weight = [&](int64_t j) { return expf(load(c.x, at + j) - largest); };
  const float total = row_sum(team, c.width, weight);
  if (c.logarithm) {
    return for_columns(team, c.width, [&](int64_t j) {
      const float x = load(c.x, at + j), y = x - largest - logf(total);
      store(c.y, at + j, y < -FLT_MAX ? smaller(x, -FLT_MAX) : y);  // the difference can overflow
    });
  }
  for_columns(team, c.width, [&](int64_t j) { store(c.y, at + j, weight(j) / total); });
}

// A float holds any column's index exactly, since a vocabulary has at most 2^24 tokens.
__device__ inline void do_row(const Argmax& c, int64_t row, Team team) {
  const auto x = [&](int64_t j) { return load(c.x, row * c.stride + j); };
  const float largest = row_largest(team, c.width, x);
  const float first = -row_largest(team, c.width, [&](int64_t j) {
    return -static_cast<float>(x(j) == largest ? j : c.width - 1);
  });
  if (team.member() == 0) element<int32_t>(c.columns, row) = static_cast<int32_t>(first);
}

// Each round finds the best column among those that rank after the previous round's.
__device__ inline void do_row(const Largest& c, int64_t row, Team team) {
  const auto x = [&](int64_t j) { return fminf(element(c.x, row * c.width + j), INFINITY); };
  float value = INFINITY;
  int64_t column = -1;
  for (int64_t rank = 0; rank < c.k; ++rank) {
    const auto is_left = [&](int64_t j) { return x(j) < value || (x(j) == value && j > column); };
    const float best =
        row_largest(team, c.width, [&](int64_t j) { return is_left(j) ? x(j) : -INFINITY; });
    column = static_cast<int64_t>(-row_largest(team, c.width, [&](int64_t j) {
      return -static_cast<float>(is_left(j) && x(j) == best ? j : c.width - 1);
    }));
    value = best;
    if (team.member() == 0)
      element<int32_t>(c.columns, row * c.k + rank) = static_cast<int32_t>(column);
  }
}

// loss = log Z - (1 - smoothing) x[target] - smoothing mean(x) + z_loss (log Z)^2
__device__ inline void do_row(const CrossEntropy& c, int64_t row, Team team) {
  const int64_t target = element<int32_t>(c.targets, row);
  const auto logits = [&](int64_t j) {
    return load(c.logits, Place{row * c.stride + j, c.width - j}, -INFINITY);
  };
  const float uniform = c.smoothing / static_cast<float>(c.width);
  if (has(c.dlogits)) {
    const float weight = target < 0 ? 0 : load(c.losses, row), log_sum = element(c.log_sums, row);
    return for_packs(team, c.width, [&](int64_t j) {
      const Pack x = logits(j);
      store(c.dlogits, Place{row * c.gradient_stride + j, c.width - j}, pack_of([&](int i) {
              const float wanted = uniform + (j + i == target ? 1 - c.smoothing : 0);
              return weight * (expf(x[i] - log_sum) * (1 + 2 * c.z_loss * log_sum) - wanted);
            }));
    });
  }
  // In one pass over the row: the total is scaled down whenever a larger logit turns up.
  float own_largest = -FLT_MAX, total = 0, plain_total = 0;
  for_packs(team, c.width, [&](int64_t j) {
    const Pack x = logits(j);
    const float next = fmaxf(own_largest, x.largest());
    total =
        total * expf(own_largest - next) + pack_of([&](int i) { return expf(x[i] - next); }).sum();
    own_largest = next;
    if (c.smoothing > 0)
      plain_total += pack_of([&](int i) { return j + i < c.width ? x[i] : 0; }).sum();
  });
  const float largest = team.largest(own_largest);
  const float log_sum = largest + logf(team.sum(total * expf(own_largest - largest)));
  const float spread = c.smoothing > 0 ? uniform * team.sum(plain_total) : 0;
  if (team.member() != 0) return;
  element(c.log_sums, row) = log_sum;
  float loss = target == -1 ? 0 : NAN;
  if (target >= 0 && target < c.width) {
    loss = log_sum - (1 - c.smoothing) * load(c.logits, row * c.stride + target) - spread +
           c.z_loss * log_sum * log_sum;
  }
  element(c.losses, row) = loss;
}

__device__ inline void do_row(const BlendSlopes& c, int64_t pair, Team team) {
  const Blend& b = c.blend;
  const int64_t in = pair / b.runs_out, row = in / b.runs_in,
                out = row * b.runs_out + pair % b.runs_out;
  const float dot = row_sum(team, c.width, [&](int64_t j) {
    return load(b.x, in * c.width + j) * load(b.out, out * c.width + j);
  });
  if (team.member() == 0)
    element(b.weights, row * b.weights_in_row + b.first + pair % (b.runs_in * b.runs_out)) = dot;
}

}  // namespace tapeformer::cuda
