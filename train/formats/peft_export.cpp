#include "train/formats/peft_export.h"

#include <set>

#include "train/formats/hugging_face_files.h"
#include "train/formats/peft.h"

namespace tapeformer {
namespace {

// It chooses the class that PEFT wraps the base in. None suits a masked LM or a model of speech.
Json task_type_of(const ModelConfig& config) {
  if (!config.labels.empty()) return config.pooling == Pooling::kNone ? "TOKEN_CLS" : "SEQ_CLS";
  if (config.is_embedder()) return "FEATURE_EXTRACTION";
  if (config.family == Family::kDecoder) return "CAUSAL_LM";
  if (config.family == Family::kEncoderDecoder && config.reads_text()) return "SEQ_2_SEQ_LM";
  return nullptr;
}

}  // namespace

// One adapter of ours serves a packed matrix, such as Q, K and V. Each of its parts gets the same
// A, and its own rows of B.
void write_peft(const std::filesystem::path& folder, const ArchitectureMatch& match,
                const Transformer& model, const LoraConfig& lora, const std::string& base,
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
    const Tensor rows =
        b.view(link.first_element / link.shape[1] * lora.rank, {link.shape[0], lora.rank});
    add(layer + ".lora_B.weight",
        link.form.reorders_outputs ? link.form.write(Var(rows)).value() : rows);
    targets.insert(layer);
    transposed |= link.form.shape({1, 2})[0] == 2;
  }
  write_safetensors(folder / "adapter_model.safetensors", tensors, format);

  Json settings = {{"peft_type", "LORA"},
                   {"task_type", task_type_of(config)},
                   {"base_model_name_or_path", base},
                   {"r", lora.rank},
                   {"lora_alpha", lora.scale() * static_cast<double>(lora.rank)},
                   {"target_modules", targets},
                   {"modules_to_save", whole.empty() ? Json() : Json(whole)},
                   {"fan_in_fan_out", transposed},
                   {"inference_mode", true}};
  // With no task type, AutoPeftModel needs the name of the base's class.
  if (settings["task_type"].is_null()) {
    settings["auto_mapping"] = {{"base_model_class", match.architecture->model_class},
                                {"parent_library", "transformers"}};
  }
  files[kPeftSettings] = settings.dump(2) + "\n";
  Json notes;
  for (const char* key : kPeftNoteKeys) notes[key] = member(json, key);
  files[kPeftNotes] = notes.dump(2) + "\n";
  files.erase("config.json");  // with which transformers would take the folder for a whole model
  write_files(folder, files);
}

}  // namespace tapeformer
