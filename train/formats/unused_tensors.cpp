#include "train/formats/unused_tensors.h"

#include <algorithm>
#include <cmath>

namespace tapeformer {
namespace {

// Buffers that older versions of transformers stored, and that it now ignores: counters, RoPE's
// frequencies, GPT's causal mask, and a bias that T5 never used.
bool is_stale_buffer(const std::string& name) {
  return matches_any(
      {"*.position_ids", "position_ids", "*embeddings.token_type_ids", "*.inv_freq", "*.attn.bias",
       "*.attn.masked_bias", "*.attention.bias", "*.attention.masked_bias", "*coder.version",
       "*.EncDecAttention.relative_attention_bias.weight"},
      name);
}

// For a tensor that transformers ties to another, our name for that other. Otherwise null.
const char* tied_to(const std::string& name) {
  if (matches_any({"lm_head.weight", "lm_head.decoder.weight", "cls.predictions.decoder.weight",
                   "vocab_projector.weight", "proj_out.weight", "decoder.weight",
                   "embed_out.weight", "*coder.embed_tokens.weight"},
                  name))
    return "embedding.weight";
  return matches_any({"lm_head.decoder.bias", "cls.predictions.decoder.bias"}, name) ? "head.bias"
                                                                                     : nullptr;
}

// The heads of transformers' classes, and TRL's value head. A file may hold several.
bool is_of_a_head(const std::string& name) {
  return matches_any(
      {"pooler.*", "*.pooler.*", "cls.*", "lm_head.*", "vocab_transform.*", "vocab_layer_norm.*",
       "vocab_projector.*", "classifier.*", "pre_classifier.*", "score.*", "qa_outputs.*",
       "multiple_choice_head.*", "v_head.*", "head.*", "decoder.bias"},
      name);
}

// Within the rounding of bf16, in which a table of sinusoids may be stored.
bool is_nearly(const StoredTensor& stored, const LazyTensor& computed) {
  if (stored.shape != computed.shape) return false;
  const Tensor a = stored.read(), b = computed.values();
  return std::ranges::equal(a.floats(), b.floats(),
                            [](float x, float y) { return std::abs(x - y) <= 0x1p-8F; });
}

}  // namespace

bool same_values(const StoredTensor& a, const StoredTensor& b) {
  if (a.shape != b.shape) return false;
  if (a.dtype == b.dtype && a.raw().bytes.view == b.raw().bytes.view) return true;
  const Tensor one = a.read(), other = b.read();
  return std::ranges::equal(one.floats(), other.floats());
}

std::vector<RawTensor> unused_tensors(const Architecture& architecture, const ModelConfig& model,
                                      const std::vector<TensorLink>& links,
                                      const std::vector<StoredTensor>& used,
                                      std::map<std::string, StoredTensor> all, bool lacks_head,
                                      const NamePatterns& vouched) {
  // For "bert.pooler.dense.bias": "bert.pooler.dense" and "bert".
  const auto layer = [](const std::string& name) { return name.substr(0, name.rfind('.')); };
  const auto top = [](const std::string& name) { return name.substr(0, name.find('.')); };
  std::map<std::string, const StoredTensor*> by_our_name;
  std::set<std::string> used_layers, body;
  for (size_t i = 0; i < links.size(); ++i) {
    const std::string& ours = links[i].parameter.spec().name;
    by_our_name[ours] = &used[i];
    used_layers.insert(layer(used[i].name));
    if (!ours.starts_with("head.")) body.insert(top(used[i].name));
    all.erase(used[i].name);
  }
  std::vector<LazyTensor> computed;
  if (architecture.fixed_tensors != nullptr) computed = architecture.fixed_tensors(model);

  std::vector<RawTensor> kept;
  std::vector<std::string> unknown;
  for (const auto& entry : all) {
    const std::string& name = entry.first;
    const StoredTensor& tensor = entry.second;
    const auto refuse_unless_vouched = [&](const std::string& other) {
      if (!matches_any(vouched, name))
        refuse("{}: the tensor {} differs from {}, which is not supported", tensor.file.string(),
               name, other);
    };
    const auto fixed = std::ranges::find_if(
        computed, [&](const LazyTensor& each) { return ("." + each.name).ends_with("." + name); });
    if (is_stale_buffer(name)) continue;
    if (const char* ours = tied_to(name)) {
      const auto original = by_our_name.find(ours);
      if (model.predicts_tokens() && original != by_our_name.end() &&
          !same_values(tensor, *original->second))
        refuse_unless_vouched(original->second->name);
    } else if (fixed != computed.end()) {
      if (!is_nearly(tensor, *fixed)) refuse_unless_vouched("the table that its config gives");
    } else if (!used_layers.contains(layer(name)) &&
               (is_of_a_head(name) || (lacks_head && !body.contains(top(name))))) {
      kept.push_back(tensor.raw());
    } else {
      unknown.push_back(name);
    }
  }
  refuse_unknown(used.at(0).file.parent_path().string(), "tensor", unknown, vouched);
  return kept;
}

}  // namespace tapeformer
