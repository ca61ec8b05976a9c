// The kernels whose threads work apart. Each is the function for one item of its call.
#pragma once

#include "core/cuda/plugin/access.cuh"

namespace tapeformer::cuda {

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

__device__ inline void do_item(const Combine& c, int64_t i) {
  store(c.out, i, c.a_scale * load(c.a, i) + (has(c.b) ? c.b_scale * load(c.b, i) : 0));
}

// A value that i32 cannot hold becomes 0.
__device__ inline void do_item(const Convert& c, int64_t i) {
  if (!c.to_integers) return store(c.to, i, static_cast<float>(element<int32_t>(c.from, i)));
  const float x = element(c.from, i);
  element<int32_t>(c.to, i) = fabsf(x) < 0x1p31F ? static_cast<int32_t>(x) : 0;
}

__device__ inline float compare_or_select(Strided::Op op, float a, float b) {
  if (op == Strided::kKeepIf) return b != 0 ? a : 0;
  if (op == Strided::kKeepUnless) return b == 0 ? a : 0;
  if (op == Strided::kLess) return a < b ? 1 : 0;
  if (op == Strided::kLessOrEqual) return a <= b ? 1 : 0;
  return (a == b) == (op == Strided::kEqual) ? 1 : 0;
}

__device__ inline void do_item(const Strided& c, int64_t i) {
  int64_t at_a = c.a.offset, at_b = c.b.offset, at_out = c.out.offset;
#pragma unroll
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    if (c.sizes[axis] == 1) continue;
    const int64_t index = i % c.sizes[axis];
    i /= c.sizes[axis];
    at_a += index * c.a.strides[axis];
    at_b += index * c.b.strides[axis];
    at_out += index * c.out.strides[axis];
  }
  float value = load(c.a.array, at_a);
  const float b = load_or(c.b.array, at_b, 0);
  if (c.op == Strided::kAdd) value += b;
  if (c.op == Strided::kSubtract) value -= b;
  if (c.op == Strided::kMultiply) value *= b;
  if (c.op == Strided::kDivide) value /= b;
  if (c.op > Strided::kDivide && c.op < Strided::kCopy) value = compare_or_select(c.op, value, b);
  store(c.out.array, at_out, value);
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
  const float x = load(c.x, i);
  if (!has(c.dy)) return store(c.y, i, unary_value(c.op, x));
  store(c.dx, i, load(c.dy, i) * unary_slope(c.op, x, load(c.y, i)));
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

__device__ inline void do_item(const PartialSums& c, int64_t i) {
  const int64_t first = i / c.inner / c.parts * c.terms * c.inner + i % c.inner;
  float total = 0;
  for (int64_t term = i / c.inner % c.parts; term < c.terms; term += c.parts) {
    const float x = load(c.x, first + term * c.inner);
    total += c.squares ? x * x : x;
  }
  store(c.out, i, c.root ? larger(sqrtf(total), c.least) : c.scale * total);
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
  const int64_t part = i / c.width, column = i % c.width, stride = gated ? 2 * c.width : c.width;
  float dbias = 0, dbias_up = 0;
  for (int64_t row = part; row < c.rows; row += c.parts) {
    const int64_t at = row * stride + column;
    const Point point = activation_at(c.kind, load(c.x, at) + load_or(c.bias, column, 0));
    const float up = gated ? load(c.x, at + c.width) + load_or(c.bias, column + c.width, 0) : 1;
    if (!has(c.dx)) {
      store(c.y, row * c.width + column, point.value * up);
      continue;
    }
    const float dy = load(c.y, row * c.width + column);
    store(c.dx, at, dy * point.slope * up);
    dbias += dy * point.slope * up;
    if (gated) store(c.dx, at + c.width, dy * point.value);
    dbias_up += dy * point.value;
  }
  store(c.dbias, part * stride + column, dbias);
  if (gated) store(c.dbias, part * stride + column + c.width, dbias_up);
}

__device__ inline void do_item(const LinkIds& c, int64_t i) {
  const int32_t id = element<int32_t>(c.ids, i);
  int64_t later = i + 1, earlier = i - 1;
  while (later < c.count && element<int32_t>(c.ids, later) != id) ++later;
  while (earlier >= 0 && element<int32_t>(c.ids, earlier) != id) --earlier;
  element<int32_t>(c.links, 2 * i) = later < c.count ? static_cast<int32_t>(later) : -1;
  element<int32_t>(c.links, 2 * i + 1) = earlier < 0 ? 1 : 0;
}

// A kernel cannot throw, so an id that is outside the table gives NaN.
__device__ inline void do_item(const Lookup& c, int64_t i) {
  const int64_t place = i / c.width, column = i % c.width;
  const int64_t at = element<int32_t>(c.ids, place) * c.width + column;
  const bool valid = at >= 0 && at < c.table.bytes / (c.table.bf16 ? 2 : 4);
  if (!has(c.links)) return store(c.y, i, valid ? c.scale * load(c.table, at) : NAN);
  if (!valid || element<int32_t>(c.links, 2 * place + 1) == 0) return;
  float total = 0;
  for (int64_t next = place; next >= 0; next = element<int32_t>(c.links, 2 * next))
    total += load(c.y, next * c.width + column);
  store(c.table, at, c.scale * total);
}

// MurmurHash3's finaliser. The masks are the CPU's, bit for bit.
__device__ inline uint32_t scrambled(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6BU;
  x = (x ^ x >> 13) * 0xC2B2AE35U;
  return x ^ x >> 16;
}

__device__ inline void do_item(const Drop& c, int64_t i) {
  const int64_t key = i / c.per_sequence * 2;
  const uint32_t place = static_cast<uint32_t>(i % c.per_sequence) + element<uint32_t>(c.keys, key);
  const uint32_t draw =
      scrambled(scrambled(place) ^ element<uint32_t>(c.keys, key + 1) ^ c.site) >> 8;
  store(c.out, i,
        (draw < static_cast<uint32_t>(c.rate * 0x1p24F) ? 0 : 1 / (1 - c.rate)) * load(c.x, i));
}

__device__ inline void do_item(const Rotate& c, int64_t i) {
  const int64_t half = c.head_size / 2, head = i / half, at = head * c.head_size + i % half;
  const float a = load(c.x, at), b = load(c.x, at + half);
  const int64_t row = head / c.heads;
  float cosine = 1, sine = 0;
  if (head % c.heads < c.rotated_heads && has(c.positions)) {
    const double angle = element<int32_t>(c.positions, row) * element<double>(c.angles, i % half);
    cosine = static_cast<float>(cos(angle));
    sine = c.direction * static_cast<float>(sin(angle));
  } else if (head % c.heads < c.rotated_heads) {
    const int64_t angle = (c.first_position + row % c.length) * c.head_size + i % half;
    cosine = element(c.angles, angle);
    sine = c.direction * element(c.angles, angle + half);
  }
  store(c.out, at, a * cosine - b * sine);
  store(c.out, at + half, a * sine + b * cosine);
}

__device__ inline void do_item(const Blend& c, int64_t i) {
  const int64_t row = i / c.width / c.runs_out;
  const int64_t first = row * c.weights_in_row + c.first + i / c.width % c.runs_out * c.step_out;
  float total = 0;
  for (int64_t run = 0; run < c.runs_in; ++run)
    total += element(c.weights, first + run * c.step_in) *
             load(c.x, (row * c.runs_in + run) * c.width + i % c.width);
  store(c.out, i, total);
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

__device__ inline Piece piece_of(const Update& c, int64_t item) {
  int64_t low = 0;
  for (int64_t high = c.piece_count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (element<Piece>(c.pieces, middle).first_item <= item ? low : high) = middle;
  }
  return element<Piece>(c.pieces, low);
}

__device__ inline void do_item(const Update& c, int64_t i) {
  const float norm = element(c.gradient_norm, 0);
  if (!(norm < INFINITY)) {
    if (c.rule == Update::kNesterov) element(c.directions, i) = 0;
    return;
  }
  const Piece piece = piece_of(c, i);
  const int64_t at = piece.offset + i - piece.first_item;
  if (piece.lazy_columns > 0 && element(c.gradients, at) == 0) {
    const int64_t row = at - (i - piece.first_item) % piece.lazy_columns;
    int64_t zeros = 0;
    while (zeros < piece.lazy_columns && element(c.gradients, row + zeros) == 0) ++zeros;
    if (zeros == piece.lazy_columns) return;
  }
  float& value = element(c.values, at);
  float& first = element(c.first_moments, at);
  const float clip = c.clip_norm > 0 ? fminf(1, c.clip_norm / (norm + 1e-6F)) : 1;
  const float gradient =
      clip * element(c.gradients, at) + (c.decoupled_decay ? 0 : piece.decay * value);
  float direction = 0;
  if (c.rule == Update::kAdam) {
    float& second = element(c.second_moments, at);
    first += (1 - c.beta1) * (gradient - first);
    second += (1 - c.beta2) * (gradient * gradient - second);
    direction = first * element(c.step, 1) / (sqrtf(second * element(c.step, 2)) + c.epsilon);
  } else if (c.rule == Update::kSgd) {
    direction = first = c.beta1 * first + gradient;
  } else if (c.rule == Update::kNesterov) {
    first = c.beta1 * first + (1 - c.beta1) * gradient;
    element(c.directions, i) = c.beta1 * first + (1 - c.beta1) * gradient;
    return;
  } else {
    direction = c.direction_gain * element(c.directions, i);
  }
  const float rate = piece.rate * element(c.step, 0);
  value = value * (c.decoupled_decay ? 1 - rate * piece.decay : 1) - rate * direction;
  store(c.rounded, at, value);
}

}  // namespace tapeformer::cuda
