// LayerNorm and RMSNorm. A team shares each row, and with `kHeld` each member has one pack of it,
// which it reads once. A thread writes only the columns that it has read, so a gradient may
// overwrite its input.
#pragma once

#include "core/cuda/plugin/pack.cuh"

namespace tapeformer::cuda {

// One thread's packs of one row. A team with no row left has one of no width, since it must still
// take part in its warp's sums.
template <bool kHeld>
struct NormRow {
  __device__ NormRow(const Norm& c, int64_t index)
      : team{c.team_size},
        width(index < c.count ? c.width : 0),
        start(index / c.groups * c.stride + c.first_column + index % c.groups * c.width) {}

  __device__ Place in_row(int64_t column) const { return {start + column, width - column}; }
  __device__ Place in_vector(int64_t column) const { return {column, width - column}; }

  // Calls visit(column) for the first column of each.
  template <typename Visit>
  __device__ void for_packs(Visit visit) const {
    if constexpr (kHeld) {
      visit(team.member() * kPack);
    } else {
      for (int64_t column = team.member() * kPack; column < width; column += team.size * kPack)
        visit(column);
    }
  }

  // A function that gives what `read` does, from registers if it can.
  template <typename Read>
  __device__ auto held(Read read) const {
    if constexpr (kHeld) {
      return [pack = read(team.member() * kPack)](int64_t /*column*/) { return pack; };
    } else {
      return read;
    }
  }

  template <typename Read>
  __device__ float mean(Read read) const {
    float total = 0;
    for_packs([&](int64_t column) { total += read(column).sum(); });
    return team.sum(total) / static_cast<float>(width);
  }

  // (x - mean) scale, and 0 past the row's end.
  __device__ Pack normalised(const Pack& x, int64_t column, float mean, float scale) const {
    return pack_of([&](int i) { return column + i < width ? (x[i] - mean) * scale : 0; });
  }

  Team team;
  int64_t width, start;
};

__device__ inline int64_t team_index(const Norm& c) {
  return (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / c.team_size;
}

template <bool kHeld>
__global__ void __launch_bounds__(kLargestNormTeam, 2) norm_forward(const Norm c) {
  const int64_t index = team_index(c);
  const NormRow<kHeld> row(c, index);
  const auto x = row.held([&](int64_t j) {
    if (!has(c.branch)) return load(c.x, row.in_row(j));
    return c.stream_scale * load(c.stream, row.in_row(j)) + load(c.branch, row.in_row(j));
  });
  const float mean = c.centred ? row.mean(x) : 0;
  const float variance = row.mean([&](int64_t j) {
    const Pack centred = row.normalised(x(j), j, mean, 1);
    return centred * centred;
  });
  const float scale = 1 / sqrtf(variance + c.epsilon);
  row.for_packs([&](int64_t j) {
    const Pack own = x(j);
    if (has(c.branch)) store(c.x, row.in_row(j), own);
    store(c.y, row.in_row(j),
          row.normalised(own, j, mean, scale) * load(c.gain, row.in_vector(j), 1) +
              load(c.bias, row.in_vector(j)));
  });
  if (index >= c.count || row.team.member() != 0) return;
  element(c.statistics, 2 * index) = mean;
  element(c.statistics, 2 * index + 1) = scale;
}

// With u the normalised row and g = gain dy:  dx = scale (g - mean(g) - u mean(g u)).
template <bool kHeld>
__global__ void __launch_bounds__(kLargestNormTeam, 1) norm_backward(const Norm c) {
  const int64_t team = team_index(c);
  const NormRow<kHeld> first_row(c, team < c.teams ? team : c.count);
  const auto gain =
      first_row.held([&](int64_t j) { return load(c.gain, first_row.in_vector(j), 1); });
  Pack dgain{}, dbias{};
  const auto leave_shares = [&](int64_t j, bool add) {
    const Place place{team * c.width + j, first_row.width - j};
    store({c.dgain.data, c.dgain.bytes, false, add}, place, dgain);
    store({c.dbias.data, c.dbias.bytes, false, add}, place, dbias);
    dgain = dbias = {};
  };
  for (int64_t round = 0; round < c.count; round += c.teams) {
    const int64_t index = team < c.teams ? round + team : c.count;
    const NormRow<kHeld> row(c, index);
    const float mean = index < c.count ? element(c.statistics, 2 * index) : 0;
    const float scale = index < c.count ? element(c.statistics, 2 * index + 1) : 0;
    const auto u = row.held(
        [&](int64_t j) { return row.normalised(load(c.x, row.in_row(j)), j, mean, scale); });
    const auto dy = row.held([&](int64_t j) { return load(c.y, row.in_row(j)); });
    const auto g = [&](int64_t j) { return dy(j) * gain(j); };
    const float level = c.centred ? row.mean(g) : 0;
    const float along = row.mean([&](int64_t j) { return g(j) * u(j); });
    row.for_packs([&](int64_t j) {
      const Pack own_u = u(j), own_dy = dy(j), own_g = own_dy * gain(j);
      dgain = dgain + own_dy * own_u;
      dbias = dbias + own_dy;
      if (!kHeld) leave_shares(j, round > 0);
      const Pack dx =
          pack_of([&](int i) { return scale * (own_g[i] - level - own_u[i] * along); }) +
          load(c.other, row.in_row(j));
      store(c.stream, row.in_row(j), c.stream_scale * dx);
      store(c.branch, row.in_row(j), dx);
    });
  }
  if (kHeld) leave_shares(first_row.team.member() * kPack, false);
}

}  // namespace tapeformer::cuda
