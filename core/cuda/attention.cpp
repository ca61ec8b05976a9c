// Attention, and the rotary positions that go before it.

#include <algorithm>
#include <cstring>

#include "core/cuda/lowering.h"

namespace tapeformer::cuda {
namespace {

// The cosines and sines of at least the first `length` positions.
Tensor angles_in_order(const RopeOptions& options, int64_t length) {
  Tensor& table = gpu().rope_tables[rope_key(options)].angles;
  if (!table || table.rows() < length) {
    const int64_t rows = 2 * length, size = options.heads.size;
    const float* angles = rope_angles(options, rows);
    table = Tensor::from_floats({rows, size}, {angles, angles + rows * size});
  }
  return table;
}

// Those of the given positions, which stay on the device.
Tensor angles_at_positions(const RopeOptions& options) {
  const int64_t size = options.heads.size, rows = options.positions.elements();
  Tensor& frequencies = gpu().rope_tables[rope_key(options)].frequencies;
  if (!frequencies) {
    std::vector<int32_t> words(size);
    for (int64_t pair = 0; pair < size / 2; ++pair) {
      const double frequency = options.frequency(pair);
      std::memcpy(&words[2 * pair], &frequency, sizeof(frequency));
    }
    frequencies = Tensor::from_ints({size}, words);
  }
  Tensor table = Tensor::empty({rows, size});
  append(Angles{rows * size / 2, to_read(options.positions), on_gpu(frequencies), on_gpu(table),
                size / 2});
  return table;
}

bool is_aligned(const Tensor& tensor) {
  return tensor.columns() % kPack == 0 &&
         reinterpret_cast<uintptr_t>(on_gpu(tensor).data) % 16 == 0;
}

// The tiled kernels copy rows of bf16 a pack at a time.
bool suits_tiles(const Tensor& tensor) {
  return tensor.dtype() == DType::kBF16 && is_aligned(tensor);
}

Attention attention_call(const kernel::Attention& c) {
  const auto& [heads, scale, mask, cap] = c.options;
  const int64_t queries = c.queries.shape()[1], stored = c.keys_values.shape()[1];
  return {.pass = Attention::kForward,
          .tiled = cap == 0 && heads.size % 8 == 0 && heads.size <= 128 && suits_tiles(c.queries) &&
                   suits_tiles(c.keys_values) && is_aligned(c.output),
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
          .prefix_lengths = to_read(mask.prefix_lengths),
          .key_lengths = to_read(mask.key_lengths),
          .key_starts = to_read(mask.key_starts),
          .out = on_gpu(c.output),
          .log_sums = on_gpu(c.log_sums)};
}

}  // namespace

void rotate(const kernel::Rope& c) {
  const RopeOptions& options = c.options;
  const Heads& heads = options.heads;
  const int64_t first = options.positions ? 0 : options.first_position;
  const int64_t length = options.positions ? c.x.rows() : c.x.shape()[1];
  const Tensor angles =
      options.positions ? angles_at_positions(options) : angles_in_order(options, first + length);
  append(Rotate{c.x.elements() / heads.size * packs_of(heads.size / 2), on_gpu(c.x), on_gpu(angles),
                on_gpu(c.out), length, first, heads.queries + 2 * heads.keys,
                heads.queries + heads.keys, heads.size, c.inverse ? -1.0F : 1.0F});
}

void attention_forward(const kernel::Attention& c, const kernel::AttentionDetail& detail) {
  Attention call = attention_call(c);
  call.tiled &= !detail.probabilities;
  call.largest_scores = on_gpu(detail.largest_scores);
  call.entropies = on_gpu(detail.entropies);
  call.probabilities = on_gpu(detail.probabilities);
  append(call);
}

void attention_backward(const kernel::Attention& c, const kernel::AttentionGradients& g) {
  const Tensor dots = Tensor::empty(c.log_sums.shape());
  Attention call = attention_call(c);
  call.tiled &=
      suits_tiles(g.output) && is_aligned(g.queries.tensor) && is_aligned(g.keys_values.tensor);
  call.dout = on_gpu(g.output);
  call.dots = on_gpu(dots);
  call.dq = on_gpu(g.queries);
  call.dkv = on_gpu(g.keys_values);
  call.dbias = on_gpu(g.relative_bias);
  for (const auto pass : {Attention::kDots, Attention::kGradients, Attention::kBias}) {
    call.pass = pass;
    if (pass != Attention::kBias || g.relative_bias) append(call);
  }
}

}  // namespace tapeformer::cuda
