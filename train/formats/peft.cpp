#include "train/formats/peft.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "train/formats/hugging_face_files.h"

namespace tapeformer {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";

std::string layer_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

// Whether two names are the same, but for a first part that a bare model leaves out.
bool same_tensor(const std::string& a, const std::string& b) {
  return a == b || a == b.substr(b.find('.') + 1) || b == a.substr(a.find('.') + 1);
}

bool is_factor(const std::string& name) {
  return name.ends_with(".lora_A.weight") || name.ends_with(".lora_B.weight");
}

}  // namespace

bool PeftAdapter::is_at(const std::filesystem::path& folder) {
  return std::filesystem::exists(folder / "adapter_config.json") &&
         !std::filesystem::exists(folder / "model.safetensors");
}

PeftAdapter::PeftAdapter(const std::filesystem::path& folder, const NamePatterns& /*vouched*/)
    : folder_(folder) {
  const std::filesystem::path file = folder / "adapter_config.json";
  settings_ = parse_json(read_file(file, 1 << 20), file);
  if (member(settings_, "peft_type") != "LORA")
    refuse("{}: peft_type is not LORA, the only one supported", file.string());
  for (const char* key : {"use_dora", "lora_bias", "alpha_pattern", "layer_replication",
                          "target_parameters", "alora_invocation_tokens"}) {
    if (const Json& value = member(settings_, key); !value.empty() && value != false)
      refuse("{}: {} is not supported. Merge this adapter with PEFT's merge_and_unload",
             file.string(), key);
  }
  // These start from a base that they have changed.
  if (const std::string init = member(settings_, "init_lora_weights").dump();
      init.find("pissa") != std::string::npos || init == "\"olora\"" || init == "\"corda\"" ||
      init == "\"loftq\"")
    refuse("{}: init_lora_weights: {} is not supported. Merge this adapter with PEFT",
           file.string(), init);
  for (auto& [name, tensor] : list_safetensors(folder, "adapter_model"))
    tensors_[name.substr(name.starts_with(kPeftPrefix) ? kPeftPrefix.size() : 0)] = tensor;
}

std::string PeftAdapter::base() const {
  const Json& name = member(settings_, "base_model_name_or_path");
  if (!name.is_string() || name.get<std::string>().empty())
    refuse("{}: adapter_config.json names no base. Set its base_model_name_or_path",
           folder_.string());
  return name;
}

void PeftAdapter::adapt_config(Json& json) const {
  const Json& task = member(settings_, "task_type");
  const std::filesystem::path file = folder_ / kPeftNotes;
  const Json notes =
      std::filesystem::exists(file) ? parse_json(read_file(file, 16 << 20), file) : Json();
  if (notes.contains(kObjectiveKey))
    json.update({{kObjectiveKey, notes[kObjectiveKey]}, {kFormatKey, 2}});
  if (task != "SEQ_CLS" && task != "TOKEN_CLS") return;
  json["architectures"] = {task == "SEQ_CLS" ? "ForSequenceClassification"
                                             : "ForTokenClassification"};
  for (const char* output : {"classifier.weight", "classifier.out_proj.weight", "score.weight"}) {
    const auto found = tensors_.find(output);
    if (found == tensors_.end() || found->second.shape.rank() != 2 ||
        found->second.shape[0] > found->second.bytes)
      continue;
    if (found->second.shape[0] == static_cast<int64_t>(member(json, "id2label").size())) continue;
    json["id2label"] = Json::object();
    for (int64_t id = 0; id < found->second.shape[0]; ++id)
      json["id2label"][std::to_string(id)] = nullptr;
  }
  if (notes.contains("id2label")) json["id2label"] = notes["id2label"];
}

void PeftAdapter::adapt_tensors(std::map<std::string, StoredTensor>& tensors) const {
  for (const auto& [stored_name, tensor] : tensors_) {
    if (is_factor(stored_name)) continue;
    if (stored_name.find(".lora_") != std::string::npos)
      refuse("{}: {} is not of a linear layer. Merge this adapter with PEFT's merge_and_unload",
             folder_.string(), stored_name);
    std::string name = stored_name;
    if (const size_t at = name.find(".base_layer."); at != std::string::npos)
      name.erase(at, std::strlen(".base_layer"));
    std::erase_if(tensors, [&](const auto& entry) { return same_tensor(entry.first, name); });
    tensors[name] = tensor;
    tensors[name].name = name;
  }
}

void PeftAdapter::check_targets(const std::map<std::string, StoredTensor>& tensors) const {
  for (const auto& entry : tensors_) {
    const std::string weight = layer_of(layer_of(entry.first)) + ".weight";
    if (is_factor(entry.first) && std::ranges::none_of(tensors, [&](const auto& own) {
          return same_tensor(own.first, weight);
        }))
      refuse("{} adapts {}, which its base model does not store", folder_.string(), weight);
  }
}

const StoredTensor* PeftAdapter::find_factor(const std::string& weight, const char* which) const {
  const std::string name = fmt::format("{}.lora_{}.weight", layer_of(weight), which);
  const auto found = std::ranges::find_if(
      tensors_, [&](const auto& entry) { return same_tensor(entry.first, name); });
  return found != tensors_.end() && weight.ends_with(".weight") ? &found->second : nullptr;
}

Var PeftAdapter::update_of(const std::string& weight, const Shape& shape) const {
  const StoredTensor *a = find_factor(weight, "A"), *b = find_factor(weight, "B");
  if (a == nullptr && b == nullptr) return {};
  const int64_t rank = a != nullptr && a->shape.rank() == 2 ? a->shape[0] : 0;
  if (rank == 0 || b == nullptr || shape.rank() != 2 || a->shape[1] != shape[1] ||
      b->shape != Shape{shape[0], rank})
    refuse("{}: its adapter for {} does not fit that weight, which is {}", folder_.string(), weight,
           shape);
  const Json& alpha = member(settings_, "lora_alpha");
  const double divisor =
      member(settings_, "use_rslora") == true ? std::sqrt(rank) : static_cast<double>(rank);
  return matmul(Var(b->read()), Var(a->read())) *
         static_cast<float>((alpha.is_number() ? alpha.get<double>() : 8) / divisor);
}

// One adapter of ours serves a packed matrix, such as Q, K and V. Each of its parts gets the same
// A, and its own rows of B.
void write_peft(const std::filesystem::path& folder, const Match& match, const Transformer& model,
                const LoraConfig& lora, const std::string& base,
                std::map<std::string, std::string> files, NumberFormat format) {
  const ModelConfig& config = model.config();
  const Json json = Json::parse(files.at("config.json"));
  std::vector<LazyTensor> tensors;
  const auto add = [&](const std::string& name, const Tensor& values) {
    tensors.push_back(
        {std::string(kPeftPrefix) + name, values.shape(), [values] { return values; }});
  };
  std::set<std::string> targets, whole;
  bool transposed = false;
  for (const TensorLink& link : link_tensors(*match.architecture, model, json)) {
    const std::string& ours = link.parameter.spec().name;
    const std::string layer = layer_of(link.hugging_face);
    const Parameter a = model.parameters().find(layer_of(ours) + ".lora_a");
    if (!link.parameter.frozen()) {
      whole.insert(layer.starts_with("classifier.") ? "classifier" : layer);
      add(link.hugging_face, link.form.write(Var(link.values())).value());
    }
    if (!a || !ours.ends_with(".weight")) continue;
    if (!link.parameter.frozen())
      refuse("PEFT cannot hold both an adapter for {} and its own weights. Export it as hf", layer);
    const Tensor b = model.parameters().find(layer_of(ours) + ".lora_b").var().value();
    add(layer + ".lora_A.weight", a.var().value());
    add(layer + ".lora_B.weight",
        b.view(link.first_element / link.shape[1] * lora.rank, {link.shape[0], lora.rank}));
    targets.insert(layer);
    transposed |= link.form.shape({1, 2})[0] == 2;
  }
  write_safetensors(folder / "adapter_model.safetensors", tensors, format);

  Json task = config.family == Family::kEncoderDecoder ? "SEQ_2_SEQ_LM"
              : config.family == Family::kDecoder      ? Json("CAUSAL_LM")
                                                       : Json();
  if (config.is_embedder()) task = "FEATURE_EXTRACTION";
  if (!config.labels.empty()) task = config.pooling == Pooling::kNone ? "TOKEN_CLS" : "SEQ_CLS";
  const Json settings = {{"peft_type", "LORA"},
                         {"task_type", task},
                         {"base_model_name_or_path", base},
                         {"r", lora.rank},
                         {"lora_alpha", lora.scale() * static_cast<double>(lora.rank)},
                         {"target_modules", targets},
                         {"modules_to_save", whole.empty() ? Json() : Json(whole)},
                         {"fan_in_fan_out", transposed},
                         {"inference_mode", true}};
  files["adapter_config.json"] = settings.dump(2) + "\n";
  files[kPeftNotes] =
      Json({{"id2label", member(json, "id2label")}, {kObjectiveKey, json[kObjectiveKey]}}).dump(2) +
      "\n";
  files.erase("config.json");  // with which transformers would take the folder for a whole model
  write_files(folder, files);
}

}  // namespace tapeformer
