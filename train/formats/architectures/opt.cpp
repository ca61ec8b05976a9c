// OPT: a decoder under Pre-Norm or Post-Norm, with Pegasus's names for its tensors.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_opt(ConfigFields& f, ModelConfig& m) {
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

TensorNames opt_tensors(const ModelConfig& /*model*/, const Json& /*json*/) {
  Listing list;
  pegasus_list_stack(list, "decoder");
  std::erase_if(list.names,
                [](const TensorName& name) { return name.ours.starts_with("decoder.final_norm"); });
  list.in("", "").add("head", "lm_head").in("", "model.decoder.").add("embedding", "embed_tokens");
  list.add("decoder.positions", "embed_positions", "", TensorName::kWhole, after_two_rows());
  return list.add("decoder.final_norm", "final_layer_norm").names;
}

}  // namespace

Architecture opt_architecture() { return {"opt", "OPTForCausalLM", describe_opt, opt_tensors}; }

}  // namespace tapeformer
