// ModernBERT: a Pre-Norm encoder with RoPE and GEGLU, most of whose layers attend locally.

#include <algorithm>
#include <array>

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

// transformers 4 reads only this: n, if just the layers 0, n, 2n and so on are global. Null makes
// it fail where there is no such number.
Json period_of_global_layers(const std::vector<bool>& local) {
  const int64_t period = std::find(local.begin() + 1, local.end(), false) - local.begin();
  for (int64_t layer = 0; layer < std::ssize(local); ++layer) {
    if (local[layer] != (layer % period != 0)) return nullptr;
  }
  return period;
}

std::vector<bool> read_local_layers(ConfigFields& f, int64_t layers) {
  int64_t period = 0;
  f.size("global_attn_every_n_layers", period, 3);
  std::vector<bool> local;
  for (const Json& type : f.keys().use("layer_types")) {
    if (type != "sliding_attention" && type != "full_attention")
      f.keys().unsupported("layer_types");
    local.push_back(type == "sliding_attention");
  }
  if (!local.empty()) return local;
  local.assign(std::min(period, layers), true);
  local[0] = false;
  return local;
}

// Each layer is local or global. There is one window, and one RoPE base for each kind.
void describe_modernbert_layers(ConfigFields& f, ModelConfig& m) {
  std::array<double, 2> bases = {m.rope_base[0], m.rope_base[0]};  // global, local
  const int64_t widest = std::ranges::max(m.window);
  std::vector<bool> local;
  Json types = Json::array();
  for (size_t layer = 0; layer < m.window.size(); ++layer) {
    // In a context that the window covers, only its base tells a local layer.
    local.push_back(widest > 0 ? m.window[layer] > 0 : m.rope_base[layer] != m.rope_base[0]);
    bases[local.back() ? 1 : 0] = m.rope_base[layer];
    types.push_back(local.back() ? "sliding_attention" : "full_attention");
  }
  f.write_only(
      {{"layer_types", types}, {"global_attn_every_n_layers", period_of_global_layers(local)}});
  // A token sees half this many on each side.
  int64_t span = 2 * std::max<int64_t>(1, (widest > 0 ? widest : m.context) - 1);
  f.size("local_attention", span, 128);
  f.synonym("sliding_window", "half of local_attention", span / 2);
  describe_rope(f, bases[0], 160'000, {"global_rope_theta", RopeLayers::kGlobal});
  describe_rope(f, bases[1], 10'000, {"local_rope_theta", RopeLayers::kLocal});
  if (!f.reading()) return;
  m.window.clear();
  m.rope_base.clear();
  for (const bool is_local : read_local_layers(f, m.layers)) {
    m.window.push_back(is_local ? span / 2 + 1 : 0);
    m.rope_base.push_back(bases[is_local ? 1 : 0]);
  }
}

void describe_modernbert_heads(ConfigFields& f, ModelConfig& m) {
  m.pooler = PoolerActivation::kTransform;
  f.constant("classifier_activation",
             m.activation == Activation::kGeGlu ? "gelu_pytorch_tanh" : "gelu", "gelu");
  bool biased = m.has_head_bias();
  f.flag("decoder_bias", biased, true);
  m.head_bias = biased;
  f.flag("tie_word_embeddings", m.tie_embeddings, true);
  if (f.reading()) f.keys().only("classifier_pooling", {"cls", "mean"});
  if (!m.has_pooler()) return;
  f.write_only({{"classifier_pooling", m.pooling == Pooling::kMean ? "mean" : "cls"}});
  if (f.reading() && f.keys().use("classifier_pooling") == "mean") m.pooling = Pooling::kMean;
}

void describe_modernbert(ConfigFields& f, ModelConfig& m) {
  m.family = Family::kEncoder;
  m.positions = Positions::kRope;
  m.embedding_norm = true;
  m.first_norm = false;
  describe_sizes(f, m, 8192);
  f.size("intermediate_size", m.ffn_width, 1152);
  f.number("norm_eps", m.norm_eps, 1e-5);
  f.activation("hidden_activation", m.activation, "gelu",
               {{"gelu", Activation::kGeGluExact},
                {"gelu_pytorch_tanh", Activation::kGeGlu},
                {"gelu_new", Activation::kGeGlu}});
  f.flag("attention_bias", m.bias, false);
  for (const char* key : {"mlp_bias", "norm_bias", "classifier_bias"})
    f.constant(key, m.bias, false);
  describe_modernbert_layers(f, m);
  describe_modernbert_heads(f, m);
  f.write_only({{"embedding_dropout", m.dropout}, {"mlp_dropout", m.dropout}});
  if (f.reading()) {
    f.keys().harmless({"deterministic_flash_attn", "reference_compile", "sparse_prediction",
                       "sparse_pred_ignore_index", "repad_logits_with_grad"});
  }
}

TensorNames modernbert_tensors(const ModelConfig& /*model*/, const Json& /*json*/) {
  Listing list;
  list.add("head", "decoder").add("head.output", "classifier");
  list.in("head.", "head.").add("transform", "dense").add("norm", "norm");
  list.in("", "model.").add("embedding", "embeddings.tok_embeddings");
  list.add("encoder.embedding_norm", "embeddings.norm").add("encoder.final_norm", "final_norm");
  list.in_blocks("encoder", "model.layers").add("attention.norm", "attn_norm");
  list.add("attention.qkv", "attn.Wqkv").add("attention.out", "attn.Wo");
  return list.add("ffn.norm", "mlp_norm").add("ffn.up", "mlp.Wi").add("ffn.down", "mlp.Wo").names;
}

}  // namespace

Architecture modernbert_architecture() {
  Architecture result = {"modernbert", "ModernBertForMaskedLM", describe_modernbert,
                         modernbert_tensors};
  result.heads_divide_width = true;
  result.class_stem = "ModernBert";
  return result;
}

}  // namespace tapeformer
