#include "train/formats/peft.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "train/tokenizers/splitter.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMergeIt = "Merge this adapter with PEFT's merge_and_unload";

// What the architectures call their table of token embeddings.
const NamePatterns& token_tables() {
  static const NamePatterns names = {"embed_tokens",    "wte",    "tokens_embed",
                                     "word_embeddings", "shared", "tok_embeddings",
                                     "embed_in"};
  return names;
}

// Whether two names are the same, but for a first part that a bare model leaves out.
bool same_tensor(const std::string& a, const std::string& b) {
  return a == b || a == b.substr(b.find('.') + 1) || b == a.substr(a.find('.') + 1);
}

// Whether it is LoRA's own, as opposed to a new value for a whole tensor of the base.
bool is_lora_part(const std::string& name) { return name.find(".lora_") != std::string::npos; }

// The base's tensor that one of an adapter's changes. Empty if we do not know that kind.
std::string tensor_changed_by(std::string name) {
  if (const size_t at = name.find(".base_layer."); at != std::string::npos)
    return name.erase(at, std::strlen(".base_layer"));
  if (!is_lora_part(name)) return name;
  const size_t at = name.find(".lora_");
  const std::string layer = name.substr(0, at), part = name.substr(at + 1);
  if (part == "lora_B.bias") return layer + ".bias";
  return matches_any({"lora_[AB].weight", "lora_embedding_[AB]", "lora_magnitude_vector"}, part)
             ? layer + ".weight"
             : "";
}

bool has_last_name(const std::string& layer, const NamePatterns& names) {
  return matches_any(names, layer.substr(layer.rfind('.') + 1));
}

bool matches_whole(const std::string& pattern, const std::string& layer) {
  bool found = false;
  Splitter("^(?:" + pattern + ")$", Splitter::kDropGaps).split(layer, [&](std::string_view) {
    found = true;
  });
  return found;
}

// PEFT names layers by one regular expression, or by a list of how their names end.
bool names_layer(const Json& modules, const std::string& layer) {
  if (modules.is_string()) return matches_whole(modules, layer);
  return std::ranges::any_of(modules, [&](const Json& end) {
    return end.is_string() && ("." + layer).ends_with("." + end.get<std::string>());
  });
}

Json checked_settings(const fs::path& folder, const NamePatterns& vouched) {
  const fs::path file = folder / kPeftSettings;
  KnownKeys keys(parse_json(read_file(file, 1 << 20), file), file, vouched);
  if (keys.use("peft_type") != "LORA")
    refuse("{}: peft_type is not LORA, the only one supported", file.string());
  for (const char* key : {"lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_bias",
                          "target_modules", "exclude_modules", "layers_to_transform"})
    keys.use(key);
  // The tensors show all that these decided.
  keys.harmless({"r", "rank_pattern", "bias", "modules_to_save", "fan_in_fan_out", "layers_pattern",
                 "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"});
  // These are for training, for a start that is refused below, or for other libraries.
  keys.harmless({"lora_dropout", "inference_mode", "peft_version", "auto_mapping", "runtime_config",
                 "megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config",
                 "astra_config", "lora_ga_config", "velora_config", "merge_weights", "unsloth_*",
                 "lorap_lr_ratio", "lorap_emb_lr", "lora_dtype"});
  keys.only("task_type",
            {"CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION"});
  // The other starts, such as PiSSA's, change the base as well.
  keys.only("init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"}, kMergeIt);
  keys.only("use_qalora", {false}, kMergeIt);
  for (const char* key : {"layer_replication", "target_parameters", "trainable_token_indices",
                          "alora_invocation_tokens", "megatron_config", "arrow_config",
                          "use_bdlora", "kasa_config", "monteclora_config", "enable_lora"}) {
    if (const Json& value = keys.use(key); !value.empty() && value != false)
      keys.unsupported(key, kMergeIt);
  }
  const Json& base = keys.use("base_model_name_or_path");
  if (base.is_string() && fs::is_directory(base.get<std::string>()))
    keys.harmless({"revision"});
  else
    keys.only("revision", {"main"},
              "Download that revision, and give its folder as base_model_name_or_path");
  return keys.refuse_others();
}

// DoRA gives each row of a weight a length that it has learnt.
Var with_row_lengths(const Var& weight, const Tensor& lengths) {
  Tensor result = Tensor::from_floats(weight.shape(), weight.value().to_vector());
  const int64_t columns = weight.shape()[1];
  for (int64_t index = 0; index < weight.shape()[0]; ++index) {
    const std::span<float> row = result.mutable_floats().subspan(index * columns, columns);
    double squares = 0;
    for (const double value : row) squares += value * value;
    const auto factor = static_cast<float>(lengths.floats()[index] / std::sqrt(squares));
    for (float& value : row) value *= factor;
  }
  return Var(result);
}

}  // namespace

std::string layer_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

bool PeftAdapter::is_at(const fs::path& folder) {
  return fs::exists(folder / kPeftSettings) &&
         (!fs::exists(folder / "config.json") || fs::exists(folder / "adapter_model.safetensors") ||
          fs::exists(folder / "adapter_model.bin"));
}

PeftAdapter::PeftAdapter(const fs::path& folder, const NamePatterns& vouched)
    : folder_(folder), vouched_(vouched), settings_(checked_settings(folder, vouched)) {
  if (!fs::exists(folder / "adapter_model.safetensors")) return;
  const std::map<std::string, StoredTensor> stored = list_safetensors(folder, "adapter_model");
  for (const auto& [stored_name, tensor] : stored) {
    std::string name =
        stored_name.substr(stored_name.starts_with(kPeftPrefix) ? kPeftPrefix.size() : 0);
    if (name.ends_with(".lora_magnitude_vector.weight")) name = layer_of(name);  // an older name
    // With a longer vocabulary, it saves a trained table under a second name, and the untrained
    // one.
    if (matches_any({"*.modules_to_save.*", "*.original_module.*"}, name) &&
        stored.contains(layer_of(layer_of(stored_name)) + ".weight"))
      continue;
    // PEFT passes over the adapter of a layer that its settings leave out.
    if (is_lora_part(name) && !is_target(name.substr(0, name.find(".lora_")))) continue;
    tensors_[name] = tensor;
    tensors_[name].name = name;
  }
}

bool PeftAdapter::is_target(const std::string& layer) const {
  const Json& targets = member(settings_, "target_modules");
  if (names_layer(member(settings_, "exclude_modules"), layer)) return false;
  if (targets.is_null() || targets == "all-linear") return true;
  if (member(settings_, "ensure_weight_tying") == true &&
      (layer == "lm_head" || has_last_name(layer, token_tables())))
    return true;
  const Json& numbers = member(settings_, "layers_to_transform");
  const auto has_number = [&](const Json& number) {
    return layer.find("." + number.dump() + ".") != std::string::npos;
  };
  return names_layer(targets, layer) &&
         (numbers.empty() || std::ranges::any_of(numbers, has_number) ||
          std::find(targets.begin(), targets.end(), layer) != targets.end());
}

std::string PeftAdapter::base() const {
  // transformers puts an adapter that lies beside a whole model on that model.
  if (fs::exists(folder_ / "model.safetensors") ||
      fs::exists(folder_ / "model.safetensors.index.json"))
    return folder_;
  const Json& name = member(settings_, "base_model_name_or_path");
  if (!name.is_string() || name.get<std::string>().empty())
    refuse("{}: adapter_config.json names no base. Set its base_model_name_or_path",
           folder_.string());
  return name;
}

const StoredTensor* PeftAdapter::find_in(const NamePatterns& layers) const {
  const auto found = std::ranges::find_if(tensors_, [&](const auto& entry) {
    return has_last_name(layer_of(tensor_changed_by(entry.first)), layers);
  });
  return found != tensors_.end() ? &found->second : nullptr;
}

void PeftAdapter::adapt_config(Json& json) const {
  const auto rows_of = [](const StoredTensor* tensor) {
    const bool is_matrix = tensor != nullptr && !is_lora_part(tensor->name) &&
                           tensor->shape.rank() == 2 && tensor->shape[0] <= tensor->bytes;
    return is_matrix ? tensor->shape[0] : 0;
  };
  // An adapter for a model that was given more tokens holds the whole longer table.
  if (const int64_t tokens = rows_of(find_in(token_tables()))) json["vocab_size"] = tokens;
  // PEFT changes a table and the head that is tied to it apart from each other.
  const std::string base_class = member(json, "architectures").dump();
  if (matches_any({"*ForCausalLM*", "*LMHeadModel*"}, base_class) &&
      (find_in(token_tables()) != nullptr || find_in({"lm_head"}) != nullptr))
    json["tie_word_embeddings"] = false;

  if (const Json& task = member(settings_, "task_type"); task == "SEQ_CLS" || task == "TOKEN_CLS") {
    json["architectures"] = {task == "SEQ_CLS" ? "ForSequenceClassification"
                                               : "ForTokenClassification"};
    for (const char* output : {"classifier.weight", "classifier.out_proj.weight", "score.weight"}) {
      const int64_t labels = rows_of(tensors_.contains(output) ? &tensors_.at(output) : nullptr);
      if (labels == 0 || labels == std::ssize(member(json, "id2label"))) continue;
      json["id2label"] = Json::object();
      for (int64_t id = 0; id < labels; ++id) json["id2label"][std::to_string(id)] = nullptr;
    }
  }
  const fs::path file = folder_ / kPeftNotes;
  if (!fs::exists(file)) return;
  const Json notes = parse_json(read_file(file, 16 << 20), file);
  for (const char* key : kPeftNoteKeys) {
    if (notes.contains(key)) json.erase(key);
    if (!member(notes, key).is_null()) json[key] = notes[key];
  }
  json[kFormatKey] = 2;
}

void PeftAdapter::adapt_tensors(std::map<std::string, StoredTensor>& tensors) const {
  const auto put = [&](const std::string& name, StoredTensor tensor) {
    std::erase_if(tensors, [&](const auto& entry) { return same_tensor(entry.first, name); });
    tensor.name = name;
    tensors[name] = std::move(tensor);
  };
  // A head that was tied goes on as a copy of the table.
  const auto table = std::ranges::find_if(tensors, [](const auto& entry) {
    return has_last_name(layer_of(entry.first), token_tables());
  });
  if (table != tensors.end() && !tensors.contains("lm_head.weight") &&
      !tensors.contains("embed_out.weight") &&
      (find_in(token_tables()) != nullptr || find_in({"lm_head"}) != nullptr)) {
    const StoredTensor* saved = find_part(layer_of(table->first), "base_layer.weight");
    put("lm_head.weight", saved != nullptr ? *saved : table->second);
  }
  for (const auto& [name, tensor] : tensors_) {
    if (!is_lora_part(name)) put(tensor_changed_by(name), tensor);
  }
}

void PeftAdapter::check_targets(const ModelConfig& model,
                                const std::vector<StoredTensor>& used) const {
  if (const StoredTensor* table = find_in(token_tables());
      table != nullptr && model.predicts_tokens() &&
      (model.tie_embeddings || model.family == Family::kEncoderDecoder)) {
    refuse("{}: {} changes a table that several layers share. {}", folder_.string(), table->name,
           kMergeIt);
  }
  std::vector<std::string> unknown;
  for (const auto& entry : tensors_) {
    const std::string changed = tensor_changed_by(entry.first);
    const bool is_used = std::ranges::any_of(
        used, [&](const StoredTensor& tensor) { return same_tensor(tensor.name, changed); });
    const bool is_idle = matches_any({"*pooler.dense.*"}, changed) ||
                         (changed == "lm_head.weight" && !model.predicts_tokens());
    if (!is_used && !is_idle) unknown.push_back(entry.first);
  }
  refuse_unknown(folder_ / "adapter_model.safetensors", "tensor", unknown, vouched_);
}

const StoredTensor* PeftAdapter::find_part(const std::string& layer, const char* part) const {
  const std::string name = layer + "." + part;
  const auto found = std::ranges::find_if(
      tensors_, [&](const auto& entry) { return same_tensor(entry.first, name); });
  return found != tensors_.end() ? &found->second : nullptr;
}

// alpha / rank, from the factor A, which is [rank, inputs].
float PeftAdapter::scale_of(const StoredTensor& a) const {
  const std::string layer = a.name.substr(0, a.name.find(".lora_"));
  Json alpha = member(settings_, "lora_alpha");
  for (const auto& entry : member(settings_, "alpha_pattern").items()) {
    if (!matches_whole(R"((.*\.)?()" + entry.key() + ")", layer)) continue;
    alpha = entry.value();
    break;
  }
  if (!alpha.is_null() && !alpha.is_number())
    refuse("{}: lora_alpha and alpha_pattern take numbers, not {}", folder_.string(), alpha.dump());
  const auto rank = static_cast<double>(a.shape[0]);
  return static_cast<float>((alpha.is_null() ? 8 : alpha.get<double>()) /
                            (member(settings_, "use_rslora") == true ? std::sqrt(rank) : rank));
}

Var PeftAdapter::adapted_weight(const std::string& layer, const Var& weight) const {
  const bool is_table = find_part(layer, "lora_embedding_A") != nullptr;
  const StoredTensor* a = find_part(layer, is_table ? "lora_embedding_A" : "lora_A.weight");
  const StoredTensor* b = find_part(layer, is_table ? "lora_embedding_B" : "lora_B.weight");
  if (a == nullptr && b == nullptr) return weight;
  const Shape& shape = weight.shape();
  const int64_t rank = a != nullptr && a->shape.rank() == 2 ? a->shape[0] : 0;
  const int inputs = is_table ? 0 : 1;  // a table has a row for each of its inputs
  if (rank == 0 || b == nullptr || shape.rank() != 2 || a->shape[1] != shape[inputs] ||
      b->shape != Shape{shape[1 - inputs], rank})
    refuse("{}: its adapter for {} does not fit that weight, which is {}", folder_.string(), layer,
           shape);
  const Var update = matmul(Var(b->read()), Var(a->read())) * scale_of(*a);
  Var merged = weight + (is_table ? transpose(update) : update);
  if (member(settings_, "use_dora") != true) return merged;
  const StoredTensor* lengths = find_part(layer, "lora_magnitude_vector");
  if (is_table || lengths == nullptr || lengths->shape != Shape{shape[0]} ||
      member(settings_, "lora_bias") == true)
    refuse("{}: use_dora is not supported as it is used in {}. {}", folder_.string(), layer,
           kMergeIt);
  return with_row_lengths(merged, lengths->read());
}

Var PeftAdapter::adapted(const std::string& name, const Var& values) const {
  const std::string layer = layer_of(name);
  if (name.ends_with(".weight")) return adapted_weight(layer, values);
  const StoredTensor *a = find_part(layer, "lora_A.weight"),
                     *bias = find_part(layer, "lora_B.bias");
  if (bias == nullptr || member(settings_, "lora_bias") != true) return values;
  if (a == nullptr || a->shape.rank() != 2 || bias->shape != values.shape())
    refuse("{}: its lora_bias for {} does not fit that layer", folder_.string(), layer);
  return values + Var(bias->read()) * scale_of(*a);
}

}  // namespace tapeformer
