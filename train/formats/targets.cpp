#include "train/formats/targets.h"

#include <algorithm>
#include <cmath>

#include "nn/positions.h"

namespace tapeformer {
namespace {

using enum Activation;
using Names = std::vector<TensorName>;

const Fields::Names& plain_activations() {
  static const Fields::Names names = {{"relu", kRelu},
                                      {"gelu", kGelu},
                                      {"gelu_new", kGeluTanh},
                                      {"gelu_pytorch_tanh", kGeluTanh},
                                      {"relu2", kReluSquared}};
  return names;
}

// Lists the tensors of layers, by their names within one block.
class Listing {
 public:
  Listing& in(const std::string& ours, const std::string& theirs, const std::string& gguf = "") {
    prefix_ = {ours, theirs, gguf};
    return *this;
  }
  Listing& in_blocks(const std::string& stack, const std::string& theirs) {
    return in(stack + ".blocks.{}.", theirs + ".{}.", "blk.{}.");
  }
  // A layer's weight and its bias.
  Listing& add(const std::string& ours, const std::string& theirs, const std::string& gguf = "",
               int part = TensorName::kWhole, TensorName::Form form = TensorName::kPlain) {
    for (const std::string suffix : {".weight", ".bias"}) {
      names.push_back({fmt::format("{}{}{}", prefix_.ours, ours, suffix),
                       fmt::format("{}{}{}", prefix_.hugging_face, theirs, suffix),
                       fmt::format("{}{}{}", prefix_.gguf, gguf, suffix), part,
                       suffix == ".weight" ? form : TensorName::kPlain});
    }
    return *this;
  }
  // The parts of a packed projection.
  Listing& add_parts(const std::string& ours, const std::string& parent,
                     const std::vector<std::string>& theirs,
                     const std::vector<std::string>& gguf = {"", "", ""}) {
    for (int part = 0; part < std::ssize(theirs); ++part)
      add(ours, parent + theirs[part], gguf[part], part);
    return *this;
  }

  Names names;

 private:
  TensorName prefix_;
};

// ---- GPT-2 and GPT-1

void describe_gpt(Fields& f, ModelConfig& m) {
  f.size("n_layer", m.layers, 12);
  f.size("n_head", m.heads, 12);
  f.size("n_embd", m.width, 768);
  f.number("layer_norm_epsilon", m.norm_eps, 1e-5);
  f.flag("tie_word_embeddings", m.tie_embeddings, true);
  f.write_only({{"resid_pdrop", m.dropout}, {"embd_pdrop", m.dropout}, {"attn_pdrop", 0.0}});
}

void describe_gpt2(Fields& f, ModelConfig& m) {
  describe_gpt(f, m);
  f.size("n_positions", m.context, 1024);
  f.size("n_inner", m.ffn_width, 4 * m.width);
  f.activation("activation_function", m.activation, "gelu_new", plain_activations());
  f.constant("scale_attn_weights", true);
  f.constant("scale_attn_by_inverse_layer_idx", false);
  f.constant("add_cross_attention", false);
}

void describe_gpt1(Fields& f, ModelConfig& m) {
  m.norm_placement = NormPlacement::kPost;
  describe_gpt(f, m);
  f.size("n_positions", m.context, 512);
  f.activation("afn", m.activation, "gelu", {{"gelu", kGeluTanh}, {"relu", kRelu}});
}

Names gpt_tensors(const ModelConfig& m, const Json& /*json*/) {
  const bool first = m.normalises_stream();
  Listing list;
  list.add("head", "lm_head", "output").in("", "transformer.");
  list.add("embedding", first ? "tokens_embed" : "wte", "token_embd");
  list.add("decoder.positions", first ? "positions_embed" : "wpe", "position_embd");
  list.add("decoder.final_norm", "ln_f", "output_norm").in_blocks("decoder", "transformer.h");
  list.add("attention.norm", "ln_1", "attn_norm").add("ffn.norm", "ln_2", "ffn_norm");
  for (const auto& [ours, theirs, gguf] : {std::tuple("attention.qkv", "attn.c_attn", "attn_qkv"),
                                           {"attention.out", "attn.c_proj", "attn_output"},
                                           {"ffn.up", "mlp.c_fc", "ffn_up"},
                                           {"ffn.down", "mlp.c_proj", "ffn_down"}}) {
    list.add(ours, theirs, gguf, TensorName::kWhole, TensorName::kTransposed);
  }
  return list.names;
}

// ---- OPT, Marian and Pegasus, which share their block

void describe_sizes(Fields& f, ModelConfig& m) {
  f.size("num_hidden_layers", m.layers);
  f.size("num_attention_heads", m.heads);
  f.size("hidden_size", m.width);
  f.size("max_position_embeddings", m.context, 2048);
}

void describe_opt(Fields& f, ModelConfig& m) {
  describe_sizes(f, m);
  f.size("ffn_dim", m.ffn_width);
  bool pre = !m.normalises_stream();
  f.flag("do_layer_norm_before", pre, true);
  m.norm_placement = pre ? NormPlacement::kPre : NormPlacement::kPost;
  f.activation("activation_function", m.activation, "relu", plain_activations());
  f.flag("tie_word_embeddings", m.tie_embeddings, true);
  f.constant("word_embed_proj_dim", m.width);
  f.constant("enable_bias", true);
  f.constant("layer_norm_elementwise_affine", true);
  f.constant("_remove_final_layer_norm", false);
  f.write_only({{"dropout", m.dropout}});
}

void add_fairseq_stack(Listing& list, const std::string& stack) {
  list.in(stack + ".", "model." + stack + ".").add("final_norm", "layer_norm");
  list.in_blocks(stack, "model." + stack + ".layers");
  list.add_parts("attention.qkv", "self_attn.", {"q_proj", "k_proj", "v_proj"});
  list.add("attention.out", "self_attn.out_proj").add("attention.norm", "self_attn_layer_norm");
  list.add("cross_attention.query", "encoder_attn.q_proj");
  list.add_parts("cross_attention.key_value", "encoder_attn.", {"k_proj", "v_proj"});
  list.add("cross_attention.out", "encoder_attn.out_proj")
      .add("cross_attention.norm", "encoder_attn_layer_norm");
  list.add("ffn.up", "fc1").add("ffn.down", "fc2").add("ffn.norm", "final_layer_norm");
}

Names opt_tensors(const ModelConfig& /*model*/, const Json& /*json*/) {
  Listing list;
  add_fairseq_stack(list, "decoder");
  std::erase_if(list.names,
                [](const TensorName& name) { return name.ours.starts_with("decoder.final_norm"); });
  list.in("", "").add("head", "lm_head").in("", "model.decoder.").add("embedding", "embed_tokens");
  list.add("decoder.positions", "embed_positions", "", TensorName::kWhole,
           TensorName::kAfterTwoRows);
  return list.add("decoder.final_norm", "final_layer_norm").names;
}

void describe_pegasus(Fields& f, ModelConfig& m) {
  m.family = Family::kEncoderDecoder;
  m.positions = Positions::kSinusoidal;
  m.head_bias = true;
  f.size("d_model", m.width);
  f.size("decoder_layers", m.layers);
  f.size("encoder_layers", m.encoder_layers);
  f.size("decoder_attention_heads", m.heads);
  f.constant("encoder_attention_heads", m.heads);
  f.size("decoder_ffn_dim", m.ffn_width);
  f.constant("encoder_ffn_dim", *m.ffn_width);
  f.size("max_position_embeddings", m.context, 1024);
  f.activation("activation_function", m.activation, "gelu", plain_activations());
  bool scaled = m.embedding_scale != 1;
  f.flag("scale_embedding", scaled, false);
  m.embedding_scale = scaled ? std::sqrt(m.width) : 1;
  f.constant("tie_word_embeddings", true);
  f.write_only(
      {{"dropout", m.dropout}, {"forced_eos_token_id", nullptr}, {"is_encoder_decoder", true}});
}

void describe_marian(Fields& f, ModelConfig& m) {
  m.norm_placement = NormPlacement::kPost;
  describe_pegasus(f, m);
  f.constant("share_encoder_decoder_embeddings", true);
  f.constant("decoder_vocab_size", *m.vocab_size);
}

Names marian_tensors(const ModelConfig& /*model*/, const Json& /*json*/) {
  Listing list;
  list.add("embedding", "model.shared");
  list.names.push_back(
      {"head.bias", "final_logits_bias", "", TensorName::kWhole, TensorName::kOneRow});
  for (const char* stack : {"encoder", "decoder"}) add_fairseq_stack(list, stack);
  return list.names;
}

// ---- Llama and its descendants

void describe_llama_kind(Fields& f, ModelConfig& m, const char* activation_key,
                         const char* activation, double norm_eps, bool tied,
                         std::optional<int64_t> head_size) {
  m.norm = NormKind::kRmsNorm;
  m.positions = Positions::kRope;
  m.bias = false;
  describe_sizes(f, m);
  f.size("intermediate_size", m.ffn_width);
  f.size("num_key_value_heads", m.kv_heads, m.heads);
  f.size("head_dim", m.head_size, head_size.value_or(m.width / m.heads));
  f.number("rms_norm_eps", m.norm_eps, norm_eps);
  f.activation(activation_key, m.activation, activation,
               {{"silu", kSwiGlu}, {"gelu_pytorch_tanh", kGeGlu}, {"gelu_new", kGeGlu}});
  f.flag("tie_word_embeddings", m.tie_embeddings, tied);
  f.constant("rope_scaling", nullptr);
  f.constant("partial_rotary_factor", 1.0);
}

void describe_llama(Fields& f, ModelConfig& m) {
  bool bias = m.bias;
  describe_llama_kind(f, m, "hidden_act", "silu", 1e-6, false, {});
  f.number("rope_theta", m.rope_base[0], 10000);
  f.flag("attention_bias", bias, false);
  f.constant("mlp_bias", m.bias = bias, false);
}

void describe_qwen3(Fields& f, ModelConfig& m) {
  m.qk_norm = QueryKeyNorm::kHead;
  describe_llama_kind(f, m, "hidden_act", "silu", 1e-6, false, 128);
  f.number("rope_theta", m.rope_base[0], 10000);
  f.constant("attention_bias", false);
  f.constant("use_sliding_window", false);
}

void describe_olmo2(Fields& f, ModelConfig& m) {
  m.norm_placement = NormPlacement::kOutput;
  m.qk_norm = QueryKeyNorm::kFull;
  describe_llama_kind(f, m, "hidden_act", "silu", 1e-5, false, {});
  f.number("rope_theta", m.rope_base[0], 10000);
  f.constant("attention_bias", false);
}

// Each layer is local or global. There is one window, and one RoPE base for each kind.
void describe_gemma_layers(Fields& f, ModelConfig& m) {
  int64_t window = std::max<int64_t>(1, std::ranges::max(m.window));
  std::array<double, 2> bases = {m.rope_base[0], m.rope_base[0]};  // global, local
  Json types = Json::array();
  for (size_t layer = 0; layer < m.window.size(); ++layer) {
    bases[m.window[layer] > 0 ? 1 : 0] = m.rope_base[layer];
    types.push_back(m.window[layer] > 0 ? "sliding_attention" : "full_attention");
  }
  f.write_only({{"layer_types", types}});
  f.size("sliding_window", window, 4096);
  f.number("rope_theta", bases[0], 1e6);
  f.number("rope_local_base_freq", bases[1], 1e4);
  if (!f.reading()) return;
  int64_t period = 0;
  f.size("sliding_window_pattern", period, 6);
  types = member(f.json(), "layer_types");
  m.window.clear();
  m.rope_base.clear();
  for (int64_t layer = 0;
       layer < (types.is_array() ? std::ssize(types) : std::min(period, m.layers)); ++layer) {
    const bool local = types.is_array() ? types[layer] == "sliding_attention" : layer + 1 < period;
    m.window.push_back(local ? window : 0);
    m.rope_base.push_back(bases[local ? 1 : 0]);
  }
}

void describe_gemma3(Fields& f, ModelConfig& m) {
  m.norm_placement = NormPlacement::kSandwich;
  m.qk_norm = QueryKeyNorm::kHead;
  describe_llama_kind(f, m, "hidden_activation", "gelu_pytorch_tanh", 1e-6, true, 256);
  describe_gemma_layers(f, m);
  int64_t scalar = *m.head_size;
  f.size("query_pre_attn_scalar", scalar, 256);
  m.attention_scale = 1 / std::sqrt(scalar);
  m.embedding_scale = std::sqrt(m.width);
  f.constant("attention_bias", false);
  f.constant("final_logit_softcapping", nullptr);
  f.constant("attn_logit_softcapping", nullptr);
  f.constant("use_bidirectional_attention", false);
}

Names llama_tensors(const ModelConfig& m, const Json& /*json*/) {
  const bool gemma = m.norm_placement == NormPlacement::kSandwich;
  Listing list;
  const auto norm = [&](const char* ours, const char* theirs, const char* gguf) {
    list.add(ours, theirs, gguf, TensorName::kWhole,
             gemma ? TensorName::kLessOne : TensorName::kPlain);
  };
  list.add("head", "lm_head", "output").add("embedding", "model.embed_tokens", "token_embd");
  norm("decoder.final_norm", "model.norm", "output_norm");
  list.in_blocks("decoder", "model.layers");
  list.add_parts("attention.qkv", "self_attn.", {"q_proj", "k_proj", "v_proj"},
                 {"attn_q", "attn_k", "attn_v"});
  list.add("attention.out", "self_attn.o_proj", "attn_output");
  list.add_parts("ffn.up", "mlp.", {"gate_proj", "up_proj"}, {"ffn_gate", "ffn_up"});
  list.add("ffn.down", "mlp.down_proj", "ffn_down");
  norm("attention.query_norm", "self_attn.q_norm", "attn_q_norm");
  norm("attention.key_norm", "self_attn.k_norm", "attn_k_norm");
  norm("attention.norm", "input_layernorm", "attn_norm");
  // "post_attention_layernorm" names the FFN's input norm in Llama, and attention's output norm
  // here.
  norm("attention.output_norm", "post_attention_layernorm", "post_attention_norm");
  norm("ffn.norm", gemma ? "pre_feedforward_layernorm" : "post_attention_layernorm", "ffn_norm");
  norm("ffn.output_norm", "post_feedforward_layernorm", "post_ffw_norm");
  return list.names;
}

// ---- BERT

void describe_bert(Fields& f, ModelConfig& m) {
  m.family = Family::kEncoder;
  m.norm_placement = NormPlacement::kPost;
  m.embedding_norm = true;
  m.token_types = std::max<int64_t>(1, m.token_types);
  describe_sizes(f, m);
  f.size("intermediate_size", m.ffn_width);
  f.size("type_vocab_size", m.token_types, 2);
  f.number("layer_norm_eps", m.norm_eps, 1e-12);
  f.activation("hidden_act", m.activation, "gelu", plain_activations());
  f.constant("tie_word_embeddings", true);
  f.constant("position_embedding_type", "absolute");
  f.constant("is_decoder", false);
  f.write_only({{"hidden_dropout_prob", m.dropout}, {"attention_probs_dropout_prob", 0.0}});
}

Names bert_tensors(const ModelConfig& /*model*/, const Json& /*json*/) {
  Listing list;
  list.names.push_back({"head.bias", "cls.predictions.bias"});
  list.in("head.", "cls.predictions.transform.").add("transform", "dense").add("norm", "LayerNorm");
  list.in("", "bert.embeddings.")
      .add("embedding", "word_embeddings")
      .add("encoder.positions", "position_embeddings");
  list.add("encoder.types", "token_type_embeddings").add("encoder.embedding_norm", "LayerNorm");
  list.in_blocks("encoder", "bert.encoder.layer")
      .add_parts("attention.qkv", "attention.self.", {"query", "key", "value"});
  list.add("attention.out", "attention.output.dense")
      .add("attention.norm", "attention.output.LayerNorm");
  return list.add("ffn.up", "intermediate.dense")
      .add("ffn.down", "output.dense")
      .add("ffn.norm", "output.LayerNorm")
      .names;
}

// ---- T5

void describe_t5(Fields& f, ModelConfig& m) {
  m.family = Family::kEncoderDecoder;
  m.norm = NormKind::kRmsNorm;
  m.positions = Positions::kRelative;
  m.bias = false;
  m.attention_scale = 1;
  f.size("num_layers", m.encoder_layers, 6);
  f.size("num_decoder_layers", m.layers, m.encoder_layers);
  f.size("num_heads", m.heads, 8);
  f.size("d_model", m.width, 512);
  f.size("d_kv", m.head_size, 64);
  f.size("d_ff", m.ffn_width, 2048);
  f.size("n_positions", m.context, 512);
  f.number("layer_norm_epsilon", m.norm_eps, 1e-6);
  Fields::Names names = plain_activations();
  names.insert(names.end(), {{"gated-gelu", kGeGlu}, {"gated-silu", kSwiGlu}});
  f.activation("feed_forward_proj", m.activation, "relu", names);
  f.flag("tie_word_embeddings", m.tie_embeddings, true);
  f.constant("relative_attention_num_buckets", kRelativeBuckets);
  f.constant("relative_attention_max_distance", kFarthestBucketDistance);
  f.write_only({{"dropout_rate", m.dropout}, {"is_encoder_decoder", true}});
}

Names t5_tensors(const ModelConfig& m, const Json& json) {
  const bool scaled =
      json.value("scale_decoder_outputs", member(json, "tie_word_embeddings") != false);
  Listing list;
  list.add("head", "lm_head").add("embedding", "shared");
  for (const std::string stack : {"encoder", "decoder"}) {
    const std::string ffn = stack == "encoder" ? "layer.1." : "layer.2.";
    list.in(stack + ".", stack + ".")
        .add("relative_bias", "block.0.layer.0.SelfAttention.relative_attention_bias");
    list.add("final_norm", "final_layer_norm", "", TensorName::kWhole,
             scaled && stack == "decoder" ? TensorName::kTimesRootWidth : TensorName::kPlain);
    list.in_blocks(stack, stack + ".block")
        .add_parts("attention.qkv", "layer.0.SelfAttention.", {"q", "k", "v"});
    list.add("attention.out", "layer.0.SelfAttention.o")
        .add("attention.norm", "layer.0.layer_norm");
    list.add("cross_attention.query", "layer.1.EncDecAttention.q");
    list.add_parts("cross_attention.key_value", "layer.1.EncDecAttention.", {"k", "v"});
    list.add("cross_attention.out", "layer.1.EncDecAttention.o")
        .add("cross_attention.norm", "layer.1.layer_norm");
    list.add_parts("ffn.up", ffn + "DenseReluDense.",
                   is_gated(m.activation) ? std::vector<std::string>{"wi_0", "wi_1"}
                                          : std::vector<std::string>{"wi"});
    list.add("ffn.down", ffn + "DenseReluDense.wo").add("ffn.norm", ffn + "layer_norm");
  }
  return list.names;
}

}  // namespace

const std::vector<Target>& targets() {
  static const std::vector<Target> all = {
      {"gpt2", "GPT2LMHeadModel", "gpt2", describe_gpt2, gpt_tensors},
      {"opt", "OPTForCausalLM", nullptr, describe_opt, opt_tensors},
      {"openai-gpt", "OpenAIGPTLMHeadModel", nullptr, describe_gpt1, gpt_tensors},
      {"llama", "LlamaForCausalLM", "llama", describe_llama, llama_tensors},
      {"qwen3", "Qwen3ForCausalLM", "qwen3", describe_qwen3, llama_tensors},
      {"gemma3_text", "Gemma3ForCausalLM", "gemma3", describe_gemma3, llama_tensors},
      {"olmo2", "Olmo2ForCausalLM", "olmo2", describe_olmo2, llama_tensors},
      {"bert", "BertForMaskedLM", nullptr, describe_bert, bert_tensors},
      {"t5", "T5ForConditionalGeneration", nullptr, describe_t5, t5_tensors},
      {"marian", "MarianMTModel", nullptr, describe_marian, marian_tensors},
      {"pegasus", "PegasusForConditionalGeneration", nullptr, describe_pegasus, marian_tensors}};
  return all;
}

}  // namespace tapeformer
