// Each kernel of core/kernels.h, as calls for the GPU.

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <utility>

#include "core/check.h"
#include "core/cuda/backend.h"
#include "core/rope_angles.h"
#include "core/tensor_internals.h"

namespace tapeformer::cuda {
namespace {

constexpr int64_t kTermsInAPass = 64;

void append(const Call& call) { GpuBackend::instance().append(call); }

Array on_gpu(const Tensor& tensor, bool add = false) {
  if (!tensor) return {};
  TensorInternals::check_device(tensor);
  return {static_cast<std::byte*>(TensorInternals::address(tensor)),
          tensor.elements() * size_of(tensor.dtype()), tensor.dtype() == DType::kBF16, add};
}

Array on_gpu(const Destination& out) { return on_gpu(out.tensor, out.add); }

// Into how many sums one pass turns so many terms.
int64_t parts_of(int64_t terms) {
  return std::max<int64_t>(1, (terms + kTermsInAPass - 1) / kTermsInAPass);
}

void zero(const Tensor& tensor) {
  const Array all = on_gpu(tensor);
  if (all.bytes > 0) append(Fill{all.data, nullptr, static_cast<size_t>(all.bytes)});
}

void combine(const kernel::Combine& c) {
  append(Combine{c.a.elements(), on_gpu(c.a), on_gpu(c.b), on_gpu(c.out), c.a_scale, c.b_scale});
}

void strided(Strided::Op op, const Shape& shape, const kernel::Strided& a, const kernel::Strided& b,
             const kernel::Strided& out, bool add) {
  static_assert(kAxes == Shape::kMaxRank);
  const auto walk = [](const kernel::Strided& view, bool adds) {
    Walk result{on_gpu(view.tensor, adds), view.offset};
    std::ranges::copy(view.strides, result.strides);
    return result;
  };
  Strided call{shape.elements(),  op, walk(a, false), walk(b, false), walk(out, add),
               {1, 1, 1, 1, 1, 1}};
  std::ranges::copy(shape, call.sizes);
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
  append(Unary{c.x.elements(), static_cast<Unary::Op>(c.op), on_gpu(c.x), on_gpu(c.y), on_gpu(dy),
               on_gpu(dx)});
}

// With `least`, it gives the root of the sum of squares, or that if it is more.
void sum_in_passes(kernel::Sum c, std::optional<float> least = {}) {
  for (bool first = true, last = false; !last; first = false) {
    const int64_t parts = parts_of(c.count);
    last = parts == 1;
    const Destination out = last ? c.out : Destination{Tensor::empty({c.outer, parts, c.inner})};
    append(PartialSums{c.outer * parts * c.inner, on_gpu(c.x), on_gpu(out), c.count, parts, c.inner,
                       last ? c.scale : 1, least && first, least && last, least.value_or(0)});
    c.x = out.tensor;
    c.count = parts;
  }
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

// The gradient of a vector. A kernel writes its sums over groups of rows to `parts`.
struct ColumnSums {
  ColumnSums(int64_t rows, const Destination& out) : out(out) {
    if (out) parts = Tensor::empty({parts_of(rows), out.tensor.elements()});
  }
  void finish() const {
    if (out)
      sum_in_passes({.x = parts, .count = parts.rows(), .inner = parts.columns(), .out = out});
  }
  Destination out;
  Tensor parts;
};

void matmul(const kernel::Matmul& c) {
  if (c.out.tensor.elements() == 0) return;
  // cuBLAS cannot round the product of f32 operands.
  const bool rounds = c.a.dtype() == DType::kF32 && c.out.tensor.dtype() == DType::kBF16;
  Destination out = rounds ? Destination{Tensor::empty(c.out.tensor.shape())} : c.out;
  if (c.bias)
    copy({{c.batch * c.m, c.n},
          {c.bias, {0, 1}},
          {out.tensor, {c.n, 1}},
          std::exchange(out.add, true)});
  if (c.k == 0 && !out.add) zero(out.tensor);
  if (c.k > 0)
    append(Gemm{on_gpu(c.a), on_gpu(c.b), on_gpu(out), c.batch, c.m, c.n, c.k, c.transpose_a,
                c.transpose_b});
  if (rounds) combine({.a = out.tensor, .out = c.out});
}

void cross_entropy_backward(const kernel::CrossEntropy& c, const Tensor& losses,
                            const Destination& dlogits) {
  append(CrossEntropy{c.logits.rows(), c.logits.columns(), on_gpu(c.logits), on_gpu(c.targets),
                      on_gpu(c.log_sums), on_gpu(losses), on_gpu(dlogits),
                      c.options.label_smoothing, c.options.z_loss});
}

// Here the gain may be absent, and the whole row is then one group.
Norm norm_call(const kernel::Norm& c, const Tensor& y, const Destination& stream,
               const Destination& branch) {
  return {.count = c.x.rows() * c.groups,
          .width = c.gain ? c.gain.elements() : c.x.columns(),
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

// The sums go first, since the input's gradient may overwrite the output's.
void norm_backward(const kernel::Norm& c, const kernel::NormGradients& g) {
  Norm call = norm_call(c, g.y, g.stream, g.branch);
  call.backward = true;
  call.other = on_gpu(g.x);
  const ColumnSums gain(call.count, g.gain), bias(call.count, g.bias);
  const int64_t parts = parts_of(call.count);
  if (g.gain || g.bias)
    append(NormSums{parts * call.width, parts, call, on_gpu(gain.parts), on_gpu(bias.parts)});
  gain.finish();
  bias.finish();
  append(call);
}

void activation_backward(const kernel::BiasActivation& c, const Tensor& y, const Destination& dx,
                         const Destination& dbias) {
  const ColumnSums sums(y.rows(), dbias);
  const int64_t parts = dbias ? parts_of(y.rows()) : y.rows();
  append(Activate{parts * y.columns(), static_cast<Activate::Kind>(c.kind), y.rows(), parts,
                  y.columns(), on_gpu(c.x), on_gpu(c.bias), on_gpu(y), on_gpu(dx),
                  on_gpu(sums.parts)});
  sums.finish();
}

void embedding(const kernel::Embedding& c, const Tensor& table, const Tensor& y) {
  append(
      Lookup{y.elements(), on_gpu(c.ids), {}, on_gpu(table), on_gpu(y), table.columns(), c.scale});
}

void embedding_backward(const kernel::Embedding& c, const Tensor& dy, const Destination& dtable) {
  if (!dtable.add) zero(dtable.tensor);
  const Tensor links = Tensor::empty({c.ids.elements(), 2}, DType::kI32);
  append(LinkIds{c.ids.elements(), on_gpu(c.ids), on_gpu(links)});
  append(Lookup{dy.elements(), on_gpu(c.ids), on_gpu(links), on_gpu(dtable.tensor, true),
                on_gpu(dy), dy.columns(), c.scale});
}

void dropout(const kernel::Dropout& c) {
  append(Drop{c.x.elements(), on_gpu(c.x), on_gpu(c.keys), on_gpu(c.out),
              c.x.elements() / c.keys.rows(), c.site, c.rate});
}

// The table for a call of Rotate. Given positions stay on the device, so the host cannot tell how
// long a table they would need, and sends the frequencies instead.
const Tensor& rope_table(const RopeOptions& options, int64_t length) {
  thread_local std::map<RopeKey, Tensor> tables, frequencies;
  const int64_t size = options.heads.size, needed = options.first_position + length;
  Tensor& table = (options.positions ? frequencies : tables)[rope_key(options)];
  if (options.positions && !table) {
    std::vector<int32_t> words(size);
    for (int64_t pair = 0; pair < size / 2; ++pair) {
      const double frequency = options.frequency(pair);
      std::memcpy(&words[2 * pair], &frequency, sizeof(frequency));
    }
    table = Tensor::from_ints({size}, words);
  } else if (!options.positions && (!table || table.rows() < needed)) {
    const float* angles = rope_angles(options, 2 * needed);
    table = Tensor::from_floats({2 * needed, size}, {angles, angles + 2 * needed * size});
  }
  return table;
}

void rope(const kernel::Rope& c) {
  const Heads& heads = c.options.heads;
  const int64_t length = c.x.shape()[1];
  append(Rotate{c.x.elements() / 2, on_gpu(c.x), on_gpu(rope_table(c.options, length)),
                on_gpu(c.options.positions), on_gpu(c.out), length, c.options.first_position,
                heads.queries + 2 * heads.keys, heads.queries + heads.keys, heads.size,
                c.inverse ? -1.0F : 1.0F});
}

// The tiled kernels copy rows of bf16 in pieces of 16 bytes.
bool suits_tiles(const Tensor& tensor) {
  return tensor.dtype() == DType::kBF16 && tensor.columns() % 8 == 0 &&
         reinterpret_cast<uintptr_t>(on_gpu(tensor).data) % 16 == 0;
}

Attention attention_call(const kernel::Attention& c) {
  const auto& [heads, scale, mask, cap] = c.options;
  const int64_t queries = c.queries.shape()[1], stored = c.keys_values.shape()[1];
  return {.pass = Attention::kForward,
          .tiled = cap == 0 && heads.size % 8 == 0 && heads.size <= 128 && suits_tiles(c.queries) &&
                   suits_tiles(c.keys_values),
          .batch = c.queries.shape()[0],
          .heads = heads.queries,
          .key_heads = heads.keys,
          .size = heads.size,
          .queries = queries,
          .keys = mask.causal ? std::min(stored, mask.first_query + queries) : stored,
          .stored_keys = stored,
          .query_columns = c.queries.columns(),
          .key_columns = c.keys_values.columns(),
          .first_query = mask.first_query,
          .window = mask.window,
          .distances = c.relative_bias ? c.relative_bias.rows() : 0,
          .causal = mask.causal,
          .scale = scale,
          .cap = cap,
          .q = on_gpu(c.queries),
          .kv = on_gpu(c.keys_values),
          .bias = on_gpu(c.relative_bias),
          .prefix_lengths = on_gpu(mask.prefix_lengths),
          .key_lengths = on_gpu(mask.key_lengths),
          .key_starts = on_gpu(mask.key_starts),
          .out = on_gpu(c.output),
          .log_sums = on_gpu(c.log_sums)};
}

void attention(const kernel::Attention& c, const kernel::AttentionDetail& detail) {
  Attention call = attention_call(c);
  call.tiled &= !detail.largest_scores;
  call.largest_scores = on_gpu(detail.largest_scores);
  call.entropies = on_gpu(detail.entropies);
  call.probabilities = on_gpu(detail.probabilities);
  append(call);
}

void attention_backward(const kernel::Attention& c, const kernel::AttentionGradients& g) {
  const Tensor dots = Tensor::empty(c.log_sums.shape());
  Attention call = attention_call(c);
  call.tiled &= suits_tiles(g.output);
  call.dout = on_gpu(g.output);
  call.dots = on_gpu(dots);
  call.dq = on_gpu(g.queries);
  call.dkv = on_gpu(g.keys_values);
  call.dbias = on_gpu(g.relative_bias);
  for (const auto pass :
       {Attention::kDots, Attention::kQueries, Attention::kKeys, Attention::kBias}) {
    call.pass = pass;
    append(call);
  }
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
  matmul({.a = rows,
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
    matmul({.a = dy,
            .b = rows,
            .m = c.y.columns(),
            .n = c.x.columns(),
            .k = c.x.rows(),
            .transpose_a = true,
            .out = dweight});
  matmul({.a = dy,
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
    all.push_back({y.elements(), on_gpu(source), on_gpu(weights), on_gpu(y, first > 0), c.width,
                   source.columns() / c.width, outputs, weights.columns(), first, outputs, 1});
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
      append(Blend{dsource->tensor.elements(), b.out, on_gpu(c.weights), on_gpu(*dsource), c.width,
                   b.runs_out, b.runs_in, b.weights_in_row, b.first, b.step_out, b.step_in});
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
  int64_t count = 0;
  for (const kernel::Segment& segment : c.segments) {
    pieces.push_back(
        {count, segment.offset, segment.rate, segment.decay, segment.lazy ? segment.columns : 0});
    count += segment.rows * segment.columns;
  }
  const size_t bytes = pieces.size() * sizeof(Piece);
  const Tensor table = Tensor::empty({static_cast<int64_t>(bytes / sizeof(int32_t))}, DType::kI32);
  backend().upload(on_gpu(table).data, reinterpret_cast<const std::byte*>(pieces.data()), bytes);
  append(Update{count, rule, on_gpu(table), on_gpu(c.values), on_gpu(c.gradients),
                on_gpu(c.first_moments), on_gpu(c.second_moments), on_gpu(c.rounded_values),
                on_gpu(c.step), on_gpu(c.gradient_norm), on_gpu(directions), std::ssize(pieces),
                c.clip_norm, c.beta1, c.beta2, c.epsilon, c.direction_gain, c.decoupled_decay});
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
          .matmul = matmul,
          .linear_backward = kernel::compute_in_turn,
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
          .argmax =
              [](const Tensor& x, const Tensor& best) {
                append(Argmax{x.rows(), x.columns(), on_gpu(x), on_gpu(best)});
              },
          .cross_entropy = [](const kernel::CrossEntropy& c,
                              const Tensor& losses) { cross_entropy_backward(c, losses, {}); },
          .cross_entropy_backward = cross_entropy_backward,
          .norm = norm,
          .norm_backward = norm_backward,
          .activation = [](const kernel::BiasActivation& c,
                           const Tensor& y) { activation_backward(c, y, {}, {}); },
          .activation_backward = activation_backward,
          .embedding = embedding,
          .embedding_backward = embedding_backward,
          .dropout = dropout,
          .rope = rope,
          .attention = attention,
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
