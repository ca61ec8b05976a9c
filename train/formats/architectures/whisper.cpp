// Whisper: the Pre-Norm encoder-decoder, with speech as its source. The third name of each tensor
// is whisper.cpp's.

#include "autograd/ops.h"
#include "nn/audio_stem.h"
#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_whisper(ConfigFields& f, ModelConfig& m) {
  m.family = Family::kEncoderDecoder;
  m.mel_bins = std::max<int64_t>(1, m.mel_bins);
  m.encoder_context = m.source_context();
  f.size("num_mel_bins", m.mel_bins, 80);
  f.size("d_model", m.width);
  f.size("decoder_layers", m.layers);
  f.size("encoder_layers", m.encoder_layers);
  f.size("decoder_attention_heads", m.heads);
  f.constant("encoder_attention_heads", m.heads);
  describe_synonyms(f, m, "encoder_layers", "encoder_attention_heads", "d_model");
  f.synonym("num_key_value_heads", "encoder_attention_heads", m.heads);
  f.size("decoder_ffn_dim", m.ffn_width);
  f.constant("encoder_ffn_dim", m.inner_width());
  f.size("max_target_positions", m.context, 448);
  f.size("max_source_positions", m.encoder_context, 1500);
  f.activation("activation_function", m.activation, "gelu", plain_activations());
  f.constant("tie_word_embeddings", true);
  f.write_only({{"dropout", m.dropout}, {"is_encoder_decoder", true}});
}

// A convolution is stored as [outputs, channels, taps]. We keep the channels of each tap together.
StoredForm convolution_form() {
  constexpr int64_t kTaps = AudioStem::kTaps;
  return {[](const Shape& ours) {
            return Shape{ours[0], ours[1] / kTaps, kTaps};
          },
          [](const Var& ours) {
            return transpose(reshape(ours, {ours.shape()[0], kTaps, ours.shape()[1] / kTaps}));
          },
          [](const Var& stored) { return transpose(stored); }};
}

TensorNames whisper_tensors(const ModelConfig& /*model*/, const Json& /*json*/) {
  Listing list;
  list.add("embedding", "model.decoder.embed_tokens", "decoder.token_embedding");
  list.in("encoder.stem.", "model.encoder.", "encoder.");
  list.add("first", "conv1", "conv1", TensorName::kWhole, convolution_form());
  list.add("second", "conv2", "conv2", TensorName::kWhole, convolution_form());
  for (const std::string stack : {"encoder.", "decoder."}) {
    list.names.push_back({stack + "positions.weight", "model." + stack + "embed_positions.weight",
                          stack + "positional_embedding"});
    list.in(stack, "model." + stack, stack)
        .add("final_norm", "layer_norm", stack == "encoder." ? "ln_post" : "ln");
    list.in(stack + "blocks.{}.", "model." + stack + "layers.{}.", stack + "blocks.{}.");
    list.add_parts("attention.qkv", "self_attn.", {"q_proj", "k_proj", "v_proj"},
                   {"attn.query", "attn.key", "attn.value"});
    list.add("attention.out", "self_attn.out_proj", "attn.out");
    list.add("attention.norm", "self_attn_layer_norm", "attn_ln");
    list.add("cross_attention.query", "encoder_attn.q_proj", "cross_attn.query");
    list.add_parts("cross_attention.key_value", "encoder_attn.", {"k_proj", "v_proj"},
                   {"cross_attn.key", "cross_attn.value"});
    list.add("cross_attention.out", "encoder_attn.out_proj", "cross_attn.out");
    list.add("cross_attention.norm", "encoder_attn_layer_norm", "cross_attn_ln");
    list.add("ffn.up", "fc1", "mlp.0").add("ffn.down", "fc2", "mlp.2");
    list.add("ffn.norm", "final_layer_norm", "mlp_ln");
  }
  // A bias on the keys adds the same to each of a query's scores, so it changes nothing.
  for (TensorName& name : list.names) name.is_stored = !name.hugging_face.ends_with("k_proj.bias");
  return list.names;
}

}  // namespace

Architecture whisper_architecture() {
  return {"whisper", "WhisperForConditionalGeneration", describe_whisper, whisper_tensors};
}

}  // namespace tapeformer
