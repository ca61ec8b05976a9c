// GPT-NeoX, as in Pythia: attention and the FFN side by side, and RoPE on a part of each head.

#include <algorithm>
#include <numeric>

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_gpt_neox(ConfigFields& f, ModelConfig& m) {
  m.positions = Positions::kRope;
  describe_sizes(f, m);
  f.size("intermediate_size", m.ffn_width, 24576);
  f.number("layer_norm_eps", m.norm_eps, 1e-5);
  ConfigFields::Names names = plain_activations();
  names.emplace_back("gelu_fast", Activation::kGeluTanh);
  f.activation("hidden_act", m.activation, "gelu", names);
  f.flag("use_parallel_residual", m.parallel_residual, true);
  f.flag("tie_word_embeddings", m.tie_embeddings, false);
  f.constant("attention_bias", true);
  f.number("rotary_pct", m.rope_fraction, 0.25);
  describe_rope(f, m.rope_base[0], 10'000,
                {.base_key = "rotary_emb_base", .fraction = &m.rope_fraction});
  if (f.reading()) {
    f.keys().only("rope_theta", {m.rope_base[0]}, "It is another name for rotary_emb_base");
    f.keys().only("partial_rotary_factor", {m.rope_fraction}, "It is another name for rotary_pct");
  }
  f.synonym("head_dim", "hidden_size / num_attention_heads", m.width / m.heads);
  f.write_only({{"hidden_dropout", m.dropout}});
}

// For each row of our [Q | K | V], the row of theirs. They store each head's Q, K and V together.
// RoPE turns their first 2n columns of Q and K in the pairs (i, i + n), and ours in the pairs
// (i, i + size / 2). The same order in both leaves each q.k as it is.
std::vector<int32_t> rows_of_fused_qkv(const ModelConfig& model) {
  const auto size = static_cast<int32_t>(model.head_layout().size);
  const auto pairs = static_cast<int32_t>(model.rope_options(0).turning_pairs());
  std::vector<int32_t> columns(size);
  std::iota(columns.begin(), columns.end(), 0);
  std::vector<int32_t> turned = columns;
  std::rotate(turned.begin() + pairs, turned.begin() + pairs + pairs,
              turned.begin() + pairs + size / 2);
  std::vector<int32_t> rows;
  for (int32_t part = 0; part < 3; ++part) {
    for (int32_t head = 0; head < model.heads; ++head) {
      for (const int32_t column : part < 2 ? turned : columns)
        rows.push_back((3 * head + part) * size + column);
    }
  }
  return rows;
}

// Makes row i of a matrix, or element i of a vector, from its rows[i].
std::function<Var(const Var&)> taking_rows(const std::vector<int32_t>& rows) {
  return [rows](const Var& x) {
    const int64_t count = std::ssize(rows);
    const Var table = reshape(x, {count, x.shape().elements() / count});
    return reshape(embedding(table, Tensor::from_ints({count}, rows)), x.shape());
  };
}

TensorNames gpt_neox_tensors(const ModelConfig& model, const Json& /*json*/) {
  const std::vector<int32_t> theirs = rows_of_fused_qkv(model);
  std::vector<int32_t> ours(theirs.size());
  for (int32_t row = 0; row < std::ssize(theirs); ++row) ours[theirs[row]] = row;
  Listing list;
  list.add("head", "embed_out").add("head.output", "score").in("", "gpt_neox.");
  list.add("embedding", "embed_in").add("decoder.final_norm", "final_layer_norm");
  list.in_blocks("decoder", "gpt_neox.layers").add("attention.norm", "input_layernorm");
  list.add("attention.qkv", "attention.query_key_value", "", TensorName::kWhole,
           {.write = taking_rows(ours), .read = taking_rows(theirs), .reorders_outputs = true});
  list.add("attention.out", "attention.dense").add("ffn.norm", "post_attention_layernorm");
  return list.add("ffn.up", "mlp.dense_h_to_4h").add("ffn.down", "mlp.dense_4h_to_h").names;
}

}  // namespace

Architecture gpt_neox_architecture() {
  Architecture result = {"gpt_neox", "GPTNeoXForCausalLM", describe_gpt_neox, gpt_neox_tensors};
  result.heads_divide_width = true;
  result.class_stem = "GPTNeoX";
  return result;
}

}  // namespace tapeformer
