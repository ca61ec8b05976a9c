// T5: a Pre-Norm encoder-decoder with RMSNorm and relative position biases.

#include <algorithm>
#include <cmath>

#include "nn/positions.h"
#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

float root_width(const Var& gain) { return std::sqrt(static_cast<float>(gain.shape()[0])); }

// transformers derives these two from feed_forward_proj, unless the file gives them.
void read_parts(ConfigFields& f, ModelConfig& m) {
  using enum Activation;
  const ConfigFields::Names gated = {
      {"gelu_new", kGeGlu}, {"gelu_pytorch_tanh", kGeGlu}, {"silu", kSwiGlu}};
  const ConfigFields::Names& before = is_gated(m.activation) ? gated : plain_activations();
  const std::string name =
      std::ranges::find(before, m.activation, &ConfigFields::Names::value_type::second)->first;
  bool gates = false;
  f.flag("is_gated_act", gates, is_gated(m.activation));
  f.activation("dense_act_fn", m.activation, name.c_str(), gates ? gated : plain_activations());
}

void describe_t5(ConfigFields& f, ModelConfig& m) {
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
  describe_synonyms(f, m, "num_layers", "num_heads", "d_model");
  f.synonym("head_dim", "d_kv", *m.head_size);
  f.size("d_ff", m.ffn_width, 2048);
  f.size("n_positions", m.context, 512);
  f.number("layer_norm_epsilon", m.norm_eps, 1e-6);
  ConfigFields::Names names = plain_activations();
  names.insert(names.end(),
               {{"gated-gelu", Activation::kGeGlu}, {"gated-silu", Activation::kSwiGlu}});
  f.activation("feed_forward_proj", m.activation, "relu", names);
  if (f.reading()) {
    read_parts(f, m);
    f.keys().only("scale_decoder_outputs", {true, false});  // which t5_tensors reads
  }
  f.flag("tie_word_embeddings", m.tie_embeddings, true);
  f.constant("relative_attention_num_buckets", kRelativeBuckets);
  f.constant("relative_attention_max_distance", kFarthestBucketDistance);
  f.write_only({{"dropout_rate", m.dropout}, {"is_encoder_decoder", true}});
}

TensorNames t5_tensors(const ModelConfig& m, const Json& json) {
  const Json& given = member(json, "scale_decoder_outputs");
  const bool scaled = (given.is_boolean() ? given : member(json, "tie_word_embeddings")) != false;
  // It divides by sqrt(width) before a tied head, which we fold into the last norm's gain.
  const StoredForm times_root_width{
      .write = [](const Var& gain) { return gain * root_width(gain); },
      .read = [](const Var& gain) { return gain / root_width(gain); }};
  Listing list;
  list.add("head", "lm_head").add("embedding", "shared");
  for (const std::string stack : {"encoder", "decoder"}) {
    const std::string ffn = stack == "encoder" ? "layer.1." : "layer.2.";
    list.in(stack + ".", stack + ".")
        .add("relative_bias", "block.0.layer.0.SelfAttention.relative_attention_bias");
    list.add("final_norm", "final_layer_norm", "", TensorName::kWhole,
             scaled && stack == "decoder" ? times_root_width : StoredForm());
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

Architecture t5_architecture() {
  return {"t5", "T5ForConditionalGeneration", describe_t5, t5_tensors};
}

}  // namespace tapeformer
