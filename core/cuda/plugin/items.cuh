// The kernels whose threads work apart. Each is the function for one item of its call.
#pragma once

#include "core/cuda/plugin/pack.cuh"

namespace tapeformer::cuda {

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

__device__ inline void do_item(const Combine& c, int64_t i) {
  const Place place{i * kPack, c.elements - i * kPack};
  const Pack a = c.a_scale * load(c.a, place);
  store(c.out, place, has(c.b) ? a + c.b_scale * load(c.b, place) : a);
}

// A value that i32 cannot hold becomes 0.
__device__ inline void do_item(const Convert& c, int64_t i) {
  if (!c.to_integers) return store(c.to, i, static_cast<float>(element<int32_t>(c.from, i)));
  const float x = element(c.from, i);
  element<int32_t>(c.to, i) = fabsf(x) < 0x1p31F ? static_cast<int32_t>(x) : 0;
}

__device__ inline float binary_value(Strided::Op op, float a, float b) {
  if (op == Strided::kAdd) return a + b;
  if (op == Strided::kSubtract) return a - b;
  if (op == Strided::kMultiply) return a * b;
  if (op == Strided::kDivide) return a / b;
  if (op == Strided::kKeepIf) return b != 0 ? a : 0;
  if (op == Strided::kKeepUnless) return b == 0 ? a : 0;
  if (op == Strided::kLess) return a < b ? 1 : 0;
  if (op == Strided::kLessOrEqual) return a <= b ? 1 : 0;
  return (a == b) == (op == Strided::kEqual) ? 1 : 0;
}

__device__ inline void do_item(const Strided& c, int64_t i) {
  constexpr int kLast = kAxes - 1;
  const PackInRow own(i, c.sizes[kLast]);
  const auto start = [&](const Walk& walk) {
    return Place{walk.offset + own.column * walk.strides[kLast], own.count, walk.strides[kLast]};
  };
  Place in_a = start(c.a), in_b = start(c.b), in_out = start(c.out);
  int64_t row = own.row;
#pragma unroll
  for (int axis = kLast - 1; axis >= 0; --axis) {
    if (c.sizes[axis] == 1) continue;
    const int64_t index = row % c.sizes[axis];
    row /= c.sizes[axis];
    in_a.first += index * c.a.strides[axis];
    in_b.first += index * c.b.strides[axis];
    in_out.first += index * c.out.strides[axis];
  }
  const Pack a = load(c.a.array, in_a), b = load(c.b.array, in_b);
  store(c.out.array, in_out, c.op == Strided::kCopy ? a : pack_of([&](int j) {
          return binary_value(c.op, a[j], b[j]);
        }));
}

__device__ inline float unary_value(Unary::Op op, float x) {
  if (op == Unary::kExp) return expf(x);
  if (op == Unary::kLog) return logf(x);
  if (op == Unary::kTanh) return tanhf(x);
  if (op == Unary::kSqrt) return sqrtf(x);
  return op == Unary::kSigmoid ? sigmoid(x) : smaller(x, 0.0F) - log1pf(expf(-fabsf(x)));
}

__device__ inline float unary_slope(Unary::Op op, float x, float y) {
  if (op == Unary::kExp) return y;
  if (op == Unary::kLog) return 1 / x;
  if (op == Unary::kTanh) return 1 - y * y;
  if (op == Unary::kSqrt) return 0.5F / y;
  return op == Unary::kSigmoid ? y * (1 - y) : sigmoid(-x);
}

__device__ inline void do_item(const Unary& c, int64_t i) {
  const Place place{i * kPack, c.elements - i * kPack};
  const Pack x = load(c.x, place);
  if (!has(c.dy)) return store(c.y, place, pack_of([&](int j) { return unary_value(c.op, x[j]); }));
  const Pack y = load(c.y, place);
  store(c.dx, place,
        load(c.dy, place) * pack_of([&](int j) { return unary_slope(c.op, x[j], y[j]); }));
}

__device__ inline void do_item(const RunningSums& c, int64_t i) {
  const int64_t first = i / c.inner * c.terms * c.inner + i % c.inner;
  double total = 0;
  for (int64_t term = 0; term < c.terms; ++term) {
    const int64_t at = first + (c.reverse ? c.terms - 1 - term : term) * c.inner;
    total += element(c.x, at);
    element(c.out, at) = static_cast<float>(total);
  }
}

// Where element i of y lies in x, or -1 if its index is outside the axis.
__device__ inline int64_t source_of(const Pick& c, int64_t i) {
  const int64_t index = element<int32_t>(c.indices, i);
  if (index < 0 || index >= c.choices) return -1;
  return (i / c.inner / c.taken * c.choices + index) * c.inner + i % c.inner;
}

// A kernel cannot throw, so an index that is outside the axis gives NaN.
__device__ inline void do_item(const Pick& c, int64_t i) {
  if (!c.backward) {
    const int64_t source = source_of(c, i);
    return store(c.y, i, source < 0 ? NAN : element(c.x, source));
  }
  for (int64_t place = 0; place < c.taken; ++place) {
    const int64_t at = (i / c.inner * c.taken + place) * c.inner + i % c.inner;
    const int64_t source = source_of(c, at);
    if (source >= 0) store(c.x, source, element(c.y, at));
  }
}

struct Point {
  float value, slope;
};

__device__ inline Point activation_at(Activate::Kind kind, float x) {
  const float positive = x < 0 ? 0 : x;  // which keeps a NaN
  if (kind == Activate::kRelu) return {positive, x > 0 ? 1.0F : 0.0F};
  if (kind == Activate::kReluSquared) return {positive * positive, 2 * positive};
  if (kind == Activate::kGelu || kind == Activate::kGeGluExact) {
    const float below = erfcf(x * -0.707106781F) / 2;
    return {x * below, below + x * 0.398942280F * expf(-x * x / 2)};
  }
  // The rest are x sigmoid(u), where u is x, or twice the argument of GELU's tanh.
  const float linear = kind == Activate::kSwiGlu ? 1 : 1.5957691216F;
  const float cubic = kind == Activate::kSwiGlu ? 0 : linear * 0.044715F * x * x;
  const float gate = sigmoid(x * (linear + cubic));
  return {x * gate, gate + x * gate * (1 - gate) * (linear + 3 * cubic)};
}

__device__ inline void do_item(const Activate& c, int64_t i) {
  const bool gated =
      c.kind == Activate::kSwiGlu || c.kind == Activate::kGeGlu || c.kind == Activate::kGeGluExact;
  const PackInRow own(i, c.width);
  const int64_t stride = gated ? 2 * c.width : c.width;
  const auto input = [&](int64_t row, int64_t first) {
    return load(c.x, own.from(row * stride + first)) + load(c.bias, own.from(first));
  };
  if (!has(c.dx)) {
    const Pack x = input(own.row, 0);
    const Pack y = pack_of([&](int j) { return activation_at(c.kind, x[j]).value; });
    return store(c.y, own.from(own.row * c.width), gated ? y * input(own.row, c.width) : y);
  }
  Pack dbias{}, dbias_up{};
  for (int64_t row = own.row; row < c.rows; row += c.parts) {
    const Pack x = input(row, 0), dy = load(c.y, own.from(row * c.width));
    Pack dx, dup;
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      const Point point = activation_at(c.kind, x[j]);
      dx.values[j] = dy[j] * point.slope;
      dup.values[j] = dy[j] * point.value;
    }
    if (gated) {
      dx = dx * input(row, c.width);
      store(c.dx, own.from(row * stride + c.width), dup);
      dbias_up = dbias_up + dup;
    }
    store(c.dx, own.from(row * stride), dx);
    dbias = dbias + dx;
  }
  store(c.dbias, own.from(own.row * stride), dbias);
  if (gated) store(c.dbias, own.from(own.row * stride + c.width), dbias_up);
}

// A kernel cannot throw, so an id that is outside the table gives NaN.
__device__ inline void do_item(const Lookup& c, int64_t i) {
  const PackInRow own(i, c.width);
  const int64_t start = element<int32_t>(c.ids, own.row) * c.width;
  const bool valid = start >= 0 && start < c.table.bytes / (c.table.bf16 ? 2 : 4);
  store(c.y, own.from(own.row * c.width),
        c.scale * load(c.table, Place{start + own.column, valid ? own.count : 0}, NAN));
}

__device__ inline void do_item(const AddRows& c, int64_t i) {
  const PackInRow own(i, c.width);
  const auto id_at = [&](int64_t rank) { return element<int32_t>(c.sorted, 2 * rank * c.spread); };
  const int64_t first = own.row * kRowsInAWindow,
                end = smaller(c.row_count, first + kRowsInAWindow);
  bool began_earlier = first > 0 && id_at(first - 1) == id_at(first);
  Pack total{}, carried{};
  for (int64_t rank = first; rank < end; ++rank) {
    const int64_t row = c.spread == 1 ? element<int32_t>(c.sorted, 2 * rank + 1) : rank;
    total = total + load(c.rows, own.from(row * c.width));
    const int32_t id = id_at(rank);
    if (rank + 1 < end && id_at(rank + 1) == id) continue;
    if (began_earlier) carried = total;
    if (!began_earlier && id >= 0) store(c.table, own.from(id * c.width), c.scale * total);
    began_earlier = false;
    total = {};
  }
  store(c.carried, own.from(own.row * c.width), carried);
}

// MurmurHash3's finaliser. The masks are the CPU's, bit for bit.
__device__ inline uint32_t scrambled(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6BU;
  x = (x ^ x >> 13) * 0xC2B2AE35U;
  return x ^ x >> 16;
}

__device__ inline void do_item(const Drop& c, int64_t i) {
  const PackInRow own(i, c.per_sequence);
  const uint32_t first = static_cast<uint32_t>(own.column) + element<uint32_t>(c.keys, 2 * own.row);
  const uint32_t salt = element<uint32_t>(c.keys, 2 * own.row + 1) ^ c.site;
  const Pack mask = pack_of([&](int j) {
    const uint32_t draw = scrambled(scrambled(first + j) ^ salt) >> 8;
    return draw < static_cast<uint32_t>(c.rate * 0x1p24F) ? 0 : 1 / (1 - c.rate);
  });
  const Place place = own.from(own.row * c.per_sequence);
  store(c.out, place, mask * load(c.x, place));
}

__device__ inline void do_item(const Angles& c, int64_t i) {
  const int64_t row = i / c.pairs, pair = i % c.pairs;
  const double angle = element<int32_t>(c.positions, row) * element<double>(c.frequencies, pair);
  element(c.table, 2 * row * c.pairs + pair) = static_cast<float>(cos(angle));
  element(c.table, (2 * row + 1) * c.pairs + pair) = static_cast<float>(sin(angle));
}

// The heads that are not rotated, which hold values, get an angle of 0.
__device__ inline void do_item(const Rotate& c, int64_t i) {
  const int64_t half = c.head_size / 2;
  const PackInRow own(i, half);
  const int64_t head = own.row,
                angles = (c.first_position + head / c.heads % c.length) * c.head_size;
  const int64_t turned = head % c.heads < c.rotated_heads ? own.count : 0;
  const Pack cosine = load(c.angles, Place{angles + own.column, turned}, 1);
  const Pack sine = c.direction * load(c.angles, Place{angles + half + own.column, turned});
  const Place in_a = own.from(head * c.head_size), in_b = own.from(head * c.head_size + half);
  const Pack a = load(c.x, in_a), b = load(c.x, in_b);
  store(c.out, in_a, pack_of([&](int j) { return a[j] * cosine[j] - b[j] * sine[j]; }));
  store(c.out, in_b, a * sine + b * cosine);
}

__device__ inline void do_item(const Blend& c, int64_t i) {
  const PackInRow own(i, c.width);
  const int64_t row = own.row / c.runs_out;
  const int64_t first = row * c.weights_in_row + c.first + own.row % c.runs_out * c.step_out;
  Pack total{};
  for (int64_t run = 0; run < c.runs_in; ++run) {
    total = total + element(c.weights, first + run * c.step_in) *
                        load(c.x, own.from((row * c.runs_in + run) * c.width));
  }
  store(c.out, own.from(own.row * c.width), total);
}

// A line is a row in even passes, and else a column. Backward undoes the passes in turn: with g the
// gradient by log y, a pass y = x / sum(x) gives x the gradient g - y sum(g).
__device__ inline void do_item(const Sinkhorn& c, int64_t matrix) {
  const int64_t n = c.size, first = matrix * n * n;
  const auto cell = [&](int64_t pass, int64_t line, int64_t i) {
    return first + (pass % 2 == 0 ? line * n + i : i * n + line);
  };
  const auto sum_along = [&](const Array& cells, int64_t pass, int64_t line) {
    float total = 0;
    for (int64_t i = 0; i < n; ++i) total += element(cells, cell(pass, line, i));
    return total;
  };
  for (int64_t row = 0; row < n; ++row) {
    float largest = -INFINITY;
    for (int64_t i = 0; i < n; ++i) largest = fmaxf(largest, element(c.logits, cell(0, row, i)));
    for (int64_t i = 0; i < n; ++i)
      element(c.y, cell(0, row, i)) = expf(element(c.logits, cell(0, row, i)) - largest) + 1e-30F;
  }
  for (int64_t step = 0; step < c.passes * n; ++step) {
    const float total = sum_along(c.y, step / n, step % n);
    store(c.sums, matrix * c.passes * n + step, total);
    for (int64_t i = 0; i < n; ++i) element(c.y, cell(step / n, step % n, i)) /= total;
  }
  if (!has(c.dy)) return;
  for (int64_t at = first; at < first + n * n; ++at)
    element(c.dlogits, at) = load(c.dy, at) * element(c.y, at);
  for (int64_t step = c.passes * n - 1; step >= 0; --step) {
    const float total = sum_along(c.dlogits, step / n, step % n);
    for (int64_t i = 0; i < n; ++i) {
      const int64_t at = cell(step / n, step % n, i);
      element(c.dlogits, at) -= element(c.y, at) * total;
      element(c.y, at) *= element(c.sums, matrix * c.passes * n + step);
    }
  }
}

}  // namespace tapeformer::cuda
