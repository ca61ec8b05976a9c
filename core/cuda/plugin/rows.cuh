// The kernels that sum along rows. Each is the function that a team of threads runs for one row. A
// thread writes only the columns that it has read, so a gradient may overwrite its input.
#pragma once

#include <cfloat>

#include "core/cuda/plugin/access.cuh"

namespace tapeformer::cuda {

// Calls visit(column) for this thread's columns.
template <typename Team, typename Visit>
__device__ void for_columns(Team, int64_t width, Visit visit) {
  for (int64_t column = Team::member(); column < width; column += Team::kThreads) visit(column);
}

template <typename Team, typename Term>
__device__ float row_sum(Team team, int64_t width, Term term) {
  float total = 0;
  for_columns(team, width, [&](int64_t j) { total += term(j); });
  return Team::sum(total);
}

template <typename Team, typename Term>
__device__ float row_largest(Team team, int64_t width, Term term) {
  float largest = -INFINITY;
  for_columns(team, width, [&](int64_t j) { largest = fmaxf(largest, term(j)); });
  return Team::largest(largest);
}

template <typename Team>
__device__ void do_row(const Softmax& c, int64_t row, Team team) {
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
template <typename Team>
__device__ void do_row(const Argmax& c, int64_t row, Team team) {
  const auto x = [&](int64_t j) { return load(c.x, row * c.width + j); };
  const float largest = row_largest(team, c.width, x);
  const float first = -row_largest(team, c.width, [&](int64_t j) {
    return -static_cast<float>(x(j) == largest ? j : c.width - 1);
  });
  if (Team::member() == 0) element<int32_t>(c.columns, row) = static_cast<int32_t>(first);
}

// Each round finds the best column among those that rank after the previous round's.
template <typename Team>
__device__ void do_row(const Largest& c, int64_t row, Team team) {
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
    if (Team::member() == 0)
      element<int32_t>(c.columns, row * c.k + rank) = static_cast<int32_t>(column);
  }
}

// loss = log Z - (1 - smoothing) x[target] - smoothing mean(x) + z_loss (log Z)^2
template <typename Team>
__device__ void do_row(const CrossEntropy& c, int64_t row, Team team) {
  const int64_t target = element<int32_t>(c.targets, row);
  const auto x = [&](int64_t j) { return load(c.logits, row * c.width + j); };
  const float uniform = c.smoothing / static_cast<float>(c.width);
  if (has(c.dlogits)) {
    const float weight = target < 0 ? 0 : load(c.losses, row), log_sum = element(c.log_sums, row);
    return for_columns(team, c.width, [&](int64_t j) {
      const float wanted = uniform + (j == target ? 1 - c.smoothing : 0);
      store(c.dlogits, row * c.width + j,
            weight * (expf(x(j) - log_sum) * (1 + 2 * c.z_loss * log_sum) - wanted));
    });
  }
  const float largest = row_largest(team, c.width, x);
  const float log_sum =
      largest + logf(row_sum(team, c.width, [&](int64_t j) { return expf(x(j) - largest); }));
  const float spread = c.smoothing > 0 ? uniform * row_sum(team, c.width, x) : 0;
  if (Team::member() != 0) return;
  element(c.log_sums, row) = log_sum;
  float loss = target == -1 ? 0 : NAN;
  if (target >= 0 && target < c.width)
    loss = log_sum - (1 - c.smoothing) * x(target) - spread + c.z_loss * log_sum * log_sum;
  element(c.losses, row) = loss;
}

__device__ inline int64_t start_of(const Norm& c, int64_t row) {
  return row / c.groups * c.stride + c.first_column + row % c.groups * c.width;
}

// With u the normalised row and g = gain dy:  dx = scale (g - mean(g) - u mean(g u)).
template <typename Team>
__device__ void norm_backward(const Norm& c, int64_t row, Team team) {
  const int64_t at = start_of(c, row);
  const float mean = element(c.statistics, 2 * row), scale = element(c.statistics, 2 * row + 1);
  const auto u = [&](int64_t j) { return (load(c.x, at + j) - mean) * scale; };
  const auto g = [&](int64_t j) { return load(c.y, at + j) * load_or(c.gain, j, 1); };
  const auto width = static_cast<float>(c.width);
  const float level = c.centred ? row_sum(team, c.width, g) / width : 0;
  const float along = row_sum(team, c.width, [&](int64_t j) { return g(j) * u(j); }) / width;
  for_columns(team, c.width, [&](int64_t j) {
    const float dx = scale * (g(j) - level - u(j) * along) + load_or(c.other, at + j, 0);
    store(c.stream, at + j, c.stream_scale * dx);
    store(c.branch, at + j, dx);
  });
}

template <typename Team>
__device__ void do_row(const Norm& c, int64_t row, Team team) {
  if (c.backward) return norm_backward(c, row, team);
  const int64_t at = start_of(c, row);
  if (has(c.branch)) {
    for_columns(team, c.width, [&](int64_t j) {
      store(c.x, at + j, c.stream_scale * load(c.stream, at + j) + load(c.branch, at + j));
    });
  }
  const auto x = [&](int64_t j) { return load(c.x, at + j); };
  const auto width = static_cast<float>(c.width);
  const float mean = c.centred ? row_sum(team, c.width, x) / width : 0;
  const float squares =
      row_sum(team, c.width, [&](int64_t j) { return (x(j) - mean) * (x(j) - mean); });
  const float scale = 1 / sqrtf(squares / width + c.epsilon);
  for_columns(team, c.width, [&](int64_t j) {
    store(c.y, at + j, (x(j) - mean) * scale * load_or(c.gain, j, 1) + load_or(c.bias, j, 0));
  });
  if (Team::member() < 2)
    element(c.statistics, 2 * row + Team::member()) = Team::member() == 0 ? mean : scale;
}

__device__ inline void do_item(const NormSums& c, int64_t i) {
  const Norm& norm = c.norm;
  float dgain = 0, dbias = 0;
  for (int64_t row = i / norm.width; row < norm.count; row += c.parts) {
    const int64_t at = start_of(norm, row) + i % norm.width;
    const float dy = load(norm.y, at);
    dgain += dy * (load(norm.x, at) - element(norm.statistics, 2 * row)) *
             element(norm.statistics, 2 * row + 1);
    dbias += dy;
  }
  store(c.dgain, i, dgain);
  store(c.dbias, i, dbias);
}

template <typename Team>
__device__ void do_row(const BlendSlopes& c, int64_t pair, Team team) {
  const Blend& b = c.blend;
  const int64_t in = pair / b.runs_out, row = in / b.runs_in,
                out = row * b.runs_out + pair % b.runs_out;
  const float dot = row_sum(team, c.width, [&](int64_t j) {
    return load(b.x, in * c.width + j) * load(b.out, out * c.width + j);
  });
  if (Team::member() == 0)
    element(b.weights, row * b.weights_in_row + b.first + pair % (b.runs_in * b.runs_out)) = dot;
}

}  // namespace tapeformer::cuda
