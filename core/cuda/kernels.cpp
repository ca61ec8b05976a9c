// The table of core/kernels.h for the GPU, and those of its kernels that are a call or two.

#include <algorithm>
#include <bit>

#include "core/cuda/lowering.h"

namespace tapeformer::cuda {
namespace {

void zero(const Tensor& tensor) {
  const Array all = on_gpu(tensor);
  if (all.bytes > 0) append(Fill{all.data, nullptr, static_cast<size_t>(all.bytes)});
}

void combine(const kernel::Combine& c) {
  append(Combine{packs_of(c.a.elements()), c.a.elements(), on_gpu(c.a), on_gpu(c.b), on_gpu(c.out),
                 c.a_scale, c.b_scale});
}

// The axes that are longer than 1 become the call's last.
void strided(Strided::Op op, const Shape& shape, const kernel::Strided& a, const kernel::Strided& b,
             const kernel::Strided& out, bool add) {
  static_assert(kAxes == Shape::kMaxRank);
  if (shape.elements() == 0) return;
  Strided call{0,
               op,
               {on_gpu(a.tensor), a.offset},
               {on_gpu(b.tensor), b.offset},
               {on_gpu(out.tensor, add), out.offset},
               {1, 1, 1, 1, 1, 1}};
  for (int axis = shape.rank() - 1, place = kAxes - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    call.a.strides[place] = a.strides[axis];
    call.b.strides[place] = b.strides[axis];
    call.out.strides[place] = out.strides[axis];
    call.sizes[place--] = shape[axis];
  }
  const int64_t last = call.sizes[kAxes - 1];
  call.count = shape.elements() / last * packs_of(last);
  append(call);
}

void copy(const kernel::Copy& c) { strided(Strided::kCopy, c.shape, c.from, {}, c.to, c.add); }

void binary(const kernel::Binary& c) {
  const Shape& shape = c.out.tensor.shape();
  kernel::Strided out{c.out.tensor};
  int64_t step = 1;
  for (int axis = shape.rank() - 1; axis >= 0; step *= shape[axis--]) out.strides[axis] = step;
  strided(static_cast<Strided::Op>(c.op), shape, c.a, c.b, out, c.out.add);
}

void unary_backward(const kernel::Unary& c, const Tensor& dy, const Destination& dx) {
  append(Unary{packs_of(c.x.elements()), c.x.elements(), static_cast<Unary::Op>(c.op), on_gpu(c.x),
               on_gpu(c.y), on_gpu(dy), on_gpu(dx)});
}

void convert(const Tensor& from, const Tensor& to) {
  append(Convert{from.elements(), on_gpu(from), on_gpu(to), to.dtype() == DType::kI32});
}

void cumsum(const kernel::Cumsum& c) {
  append(RunningSums{c.outer * c.inner, on_gpu(c.x), on_gpu(c.out), c.count, c.inner, c.reverse});
}

void gather(const kernel::Gather& c, const Tensor& x, const Tensor& y) {
  append(Pick{y.elements(), on_gpu(c.indices), on_gpu(x), on_gpu(y), c.count, c.taken, c.inner,
              false});
}

void gather_backward(const kernel::Gather& c, const Tensor& dy, const Tensor& dx) {
  append(Pick{c.outer * c.inner, on_gpu(c.indices), on_gpu(dx, true), on_gpu(dy), c.count, c.taken,
              c.inner, true});
}

void top_k(const Tensor& x, const Tensor& columns) {
  append(Largest{x.rows(), x.columns(), on_gpu(x), on_gpu(columns), columns.columns()});
}

void argmax(const Tensor& x, const Tensor& best) {
  const Matrix rows = matrix_of(x);
  append(Argmax{x.rows(), x.columns(), rows.stride, rows.array, on_gpu(best)});
}

// The gradient of padded logits goes to products next, so it is padded too.
void cross_entropy_backward(const kernel::CrossEntropy& c, const Tensor& losses,
                            const Destination& dlogits) {
  const Matrix logits = matrix_of(c.logits);
  const Matrix gradient = matrix_of(dlogits, logits.stride > c.logits.columns());
  append(CrossEntropy{c.logits.rows(), c.logits.columns(), logits.stride, gradient.stride,
                      logits.array, to_read(c.targets), on_gpu(c.log_sums), on_gpu(losses),
                      gradient.array, c.options.label_smoothing, c.options.z_loss});
}

// Here the gain may be absent, and the whole row is then one group.
Norm norm_call(const kernel::Norm& c, const Tensor& y, const Destination& stream,
               const Destination& branch) {
  const int64_t width = c.gain ? c.gain.elements() : c.x.columns();
  const int64_t packs = std::clamp<int64_t>(packs_of(width), 1, kLargestNormTeam);
  return {.count = c.x.rows() * c.groups,
          .width = width,
          .teams = c.x.rows() * c.groups,
          .team_size = static_cast<int>(packs <= 32 ? std::bit_ceil<uint64_t>(packs)
                                                    : divided_up(packs, 32) * 32),
          .centred = c.options.kind == NormKind::kLayerNorm,
          .stride = c.x.columns(),
          .first_column = c.first_column,
          .groups = c.groups,
          .epsilon = c.options.epsilon,
          .stream_scale = c.options.stream_scale,
          .x = on_gpu(c.x),
          .gain = on_gpu(c.gain),
          .bias = on_gpu(c.bias),
          .statistics = on_gpu(c.statistics),
          .y = on_gpu(y),
          .stream = on_gpu(stream),
          .branch = on_gpu(branch)};
}

void norm(const kernel::Norm& c, const kernel::NormForward& f) {
  append(norm_call(c, f.y, {f.stream}, {f.branch}));
}

// Each team leaves a row of sums, so there are only as many as keep the GPU busy.
void norm_backward(const kernel::Norm& c, const kernel::NormGradients& g) {
  constexpr int64_t kBusyThreads = 1 << 16;
  Norm call = norm_call(c, g.y, g.stream, g.branch);
  call.backward = true;
  call.other = on_gpu(g.x);
  if (g.gain || g.bias)
    call.teams = std::min(call.count, std::max(kRowsOfShares, kBusyThreads / call.team_size));
  const ColumnSums gain(call.teams, g.gain), bias(call.teams, g.bias);
  call.dgain = on_gpu(gain.shares);
  call.dbias = on_gpu(bias.shares);
  append(call);
  gain.finish();
  bias.finish();
}

void activation_backward(const kernel::BiasActivation& c, const Tensor& y, const Destination& dx,
                         const Destination& dbias) {
  const int64_t parts = dbias ? std::min(y.rows(), kRowsOfShares / 2) : y.rows();
  const ColumnSums sums(parts, dbias);
  append(Activate{parts * packs_of(y.columns()), static_cast<Activate::Kind>(c.kind), y.rows(),
                  parts, y.columns(), on_gpu(c.x), on_gpu(c.bias), on_gpu(y), on_gpu(dx),
                  on_gpu(sums.shares)});
  sums.finish();
}

void dropout(const kernel::Dropout& c) {
  const int64_t per_sequence = c.x.elements() / c.keys.rows();
  append(Drop{c.keys.rows() * packs_of(per_sequence), on_gpu(c.x), to_read(c.keys), on_gpu(c.out),
              per_sequence, c.site, c.rate});
}

// Its norm runs again in backward, so the normalised rows are not kept.
std::pair<kernel::Norm, Tensor> normalise_rows(const kernel::NormedLinear& c) {
  const kernel::Norm call{.options = {NormKind::kRmsNorm, c.epsilon},
                          .x = c.x,
                          .statistics = Tensor::empty({c.x.rows(), 2})};
  const Tensor rows = Tensor::empty(c.x.shape());
  norm(call, {.y = rows});
  return {call, rows};
}

void normed_linear(const kernel::NormedLinear& c) {
  const auto [call, rows] = normalise_rows(c);
  copy({{c.x.rows()}, {call.statistics, {2}, 1}, {c.scales, {1}}});
  kernels().matmul({.a = rows,
                    .b = c.weight,
                    .m = c.x.rows(),
                    .n = c.y.columns(),
                    .k = c.x.columns(),
                    .transpose_b = true,
                    .out = {c.y}});
}

void normed_linear_backward(const kernel::NormedLinear& c, const Tensor& dy, const Destination& dx,
                            const Destination& dweight) {
  const auto [call, rows] = normalise_rows(c);
  if (dweight)
    kernels().matmul({.a = dy,
                      .b = rows,
                      .m = c.y.columns(),
                      .n = c.x.columns(),
                      .k = c.x.rows(),
                      .transpose_a = true,
                      .out = dweight});
  kernels().matmul({.a = dy,
                    .b = c.weight,
                    .m = c.x.rows(),
                    .n = c.x.columns(),
                    .k = c.y.columns(),
                    .out = {rows}});
  norm_backward(call, {.y = rows, .stream = dx});
}

// One for each source. Each after the first adds to y.
std::vector<Blend> blends(const kernel::Mix& c, const Tensor& weights, const Tensor& y) {
  const int64_t outputs = y.columns() / c.width;
  std::vector<Blend> all;
  int64_t first = 0;
  for (const Tensor& source : c.sources) {
    all.push_back({y.rows() * outputs * packs_of(c.width), on_gpu(source), on_gpu(weights),
                   on_gpu(y, first > 0), c.width, source.columns() / c.width, outputs,
                   weights.columns(), first, outputs, 1});
    first += all.back().runs_in * outputs;
  }
  return all;
}

void mix(const kernel::Mix& c, const Tensor& y) {
  for (const Blend& blend : blends(c, c.weights, y)) append(blend);
}

void mix_backward(const kernel::Mix& c, const Tensor& dy, const std::vector<Destination>& dsources,
                  const Tensor& dweights) {
  auto dsource = dsources.begin();
  for (const Blend& b : blends(c, dweights, dy)) {
    append(BlendSlopes{dy.rows() * b.runs_in * b.runs_out, c.width, b});
    if (*dsource) {
      append(Blend{dy.rows() * b.runs_in * packs_of(c.width), b.out, on_gpu(c.weights),
                   on_gpu(*dsource), c.width, b.runs_out, b.runs_in, b.weights_in_row, b.first,
                   b.step_out, b.step_in});
    }
    ++dsource;
  }
}

void sinkhorn(const kernel::Sinkhorn& c, const Tensor& y) {
  append(Sinkhorn{c.logits.rows(), on_gpu(c.logits), on_gpu(y), {}, {}, {}, c.size, 2 * c.rounds});
}

void sinkhorn_backward(const kernel::Sinkhorn& c, const Tensor& dy, const Tensor& dlogits) {
  const Tensor y = Tensor::empty(c.logits.shape()),
               sums = Tensor::empty({c.logits.rows(), 2 * c.rounds, c.size});
  append(Sinkhorn{c.logits.rows(), on_gpu(c.logits), on_gpu(y), on_gpu(sums), on_gpu(dy),
                  on_gpu(dlogits), c.size, 2 * c.rounds});
}

void update(Update::Rule rule, const kernel::Update& c, const Tensor& directions = {}) {
  std::vector<Piece> pieces;
  int64_t items = 0, elements = 0;
  for (const kernel::Segment& segment : c.segments) {
    const int64_t size = segment.rows * segment.columns, rows = segment.lazy ? segment.rows : 1;
    pieces.push_back(
        {items, segment.offset, elements, size / rows, segment.rate, segment.decay, segment.lazy});
    items += rows * packs_of(size / rows);
    elements += size;
  }
  const size_t bytes = pieces.size() * sizeof(Piece);
  const Tensor table = Tensor::empty({static_cast<int64_t>(bytes / sizeof(int32_t))}, DType::kI32);
  backend().upload(on_gpu(table).data, reinterpret_cast<const std::byte*>(pieces.data()), bytes);
  append(Update{items, rule, on_gpu(table), on_gpu(c.values), on_gpu(c.gradients),
                on_gpu(c.first_moments), on_gpu(c.second_moments), on_gpu(c.rounded_values),
                on_gpu(c.step), on_gpu(c.gradient_norm), on_gpu(directions), c.clip_norm, c.beta1,
                c.beta2, c.epsilon, c.direction_gain, c.decoupled_decay});
}

void nesterov(const kernel::Update& c, const Tensor& directions) {
  update(Update::kNesterov, c, directions);
  const int64_t count = std::ssize(c.segments), size = directions.elements() / count;
  const Tensor lengths = Tensor::empty({count});
  sum_in_passes({.x = directions, .outer = count, .count = size, .out = {lengths}}, 1e-7F);
  const kernel::Strided all{directions, {size, 1}};
  strided(Strided::kDivide, {count, size}, all, {lengths, {1, 0}}, all, false);
}

}  // namespace

// A call that serves both directions goes forward when it is given no gradient.
Kernels gpu_kernels() {
  return {.zero = zero,
          .combine = combine,
          .copy = copy,
          .convert = convert,
          .binary = binary,
          .unary = [](const kernel::Unary& c) { unary_backward(c, {}, {}); },
          .unary_backward = unary_backward,
          .sum = [](const kernel::Sum& c) { sum_in_passes(c); },
          .cumsum = cumsum,
          .gather = gather,
          .gather_backward = gather_backward,
          .top_k = top_k,
          .l2_norm =
              [](const Tensor& x, const Tensor& out) {
                sum_in_passes({.x = x, .count = x.elements(), .out = {out}}, 0);
              },
          .matmul = multiply,
          .linear_backward = linear_backward,
          .softmax =
              [](const Tensor& x, const Tensor& y) {
                append(Softmax{x.rows(), x.columns(), on_gpu(x), on_gpu(y)});
              },
          .softmax_backward =
              [](const Tensor& y, const Tensor& dy, const Destination& dx) {
                append(Softmax{y.rows(), y.columns(), {}, on_gpu(y), on_gpu(dy), on_gpu(dx)});
              },
          .log_softmax =
              [](const Tensor& x, const Tensor& y) {
                append(Softmax{x.rows(), x.columns(), on_gpu(x), on_gpu(y), {}, {}, true});
              },
          .log_softmax_backward =
              [](const Tensor& y, const Tensor& dy, const Destination& dx) {
                append(Softmax{y.rows(), y.columns(), {}, on_gpu(y), on_gpu(dy), on_gpu(dx), true});
              },
          .argmax = argmax,
          .cross_entropy = [](const kernel::CrossEntropy& c,
                              const Tensor& losses) { cross_entropy_backward(c, losses, {}); },
          .cross_entropy_backward = cross_entropy_backward,
          .norm = norm,
          .norm_backward = norm_backward,
          .activation = [](const kernel::BiasActivation& c,
                           const Tensor& y) { activation_backward(c, y, {}, {}); },
          .activation_backward = activation_backward,
          .embedding = look_up,
          .embedding_backward = embedding_backward,
          .dropout = dropout,
          .rope = rotate,
          .attention = attention_forward,
          .attention_backward = attention_backward,
          .normed_linear = normed_linear,
          .normed_linear_backward = normed_linear_backward,
          .mix = mix,
          .mix_backward = mix_backward,
          .sinkhorn = sinkhorn,
          .sinkhorn_backward = sinkhorn_backward,
          .adam = [](const kernel::Update& c) { update(Update::kAdam, c); },
          .sgd = [](const kernel::Update& c) { update(Update::kSgd, c); },
          .nesterov = nesterov,
          .descend = [](const kernel::Update& c,
                        const Tensor& directions) { update(Update::kDescend, c, directions); }};
}

}  // namespace tapeformer::cuda
