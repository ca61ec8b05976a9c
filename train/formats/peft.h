#pragma once

// LoRA adapters in the folders of the PEFT library.

#include "train/formats/conversion.h"
#include "train/formats/hugging_face_files.h"
#include "train/formats/known_keys.h"

namespace tapeformer {

constexpr const char* kPeftSettings = "adapter_config.json";
// The file that tells our adapters from others'. It holds these keys of config.json, as an adapter
// has no such file of its own.
constexpr const char* kPeftNotes = "tapeformer.json";
inline constexpr std::array kPeftNoteKeys = {"id2label", "problem_type", kObjectiveKey, kRolesKey};

// What PEFT puts before the name of each tensor of the base.
constexpr std::string_view kPeftPrefix = "base_model.model.";

// "a.b" for "a.b.weight".
std::string layer_of(const std::string& tensor);

// An adapter, to be merged into its base model as that is read.
class PeftAdapter {
 public:
  static bool is_at(const std::filesystem::path& folder);
  // Throws an InputError for a setting that we lack. The weights need not be there yet.
  PeftAdapter(const std::filesystem::path& folder, const NamePatterns& vouched);

  // A folder, or a name on the hub.
  std::string base() const;
  // Gives the base's config.json the head and the vocabulary that the adapter was trained with.
  void adapt_config(Json& json) const;
  // Puts the tensors that it holds whole, such as a classifier's, among the base's.
  void adapt_tensors(std::map<std::string, StoredTensor>& tensors) const;
  // Throws an InputError if any of its tensors is for none of those that `model` has `used`.
  void check_targets(const ModelConfig& model, const std::vector<StoredTensor>& used) const;
  // The base's tensor of that name, with the adapter merged in. A matrix is [outputs, inputs].
  Var adapted(const std::string& name, const Var& values) const;

 private:
  // One of the tensors that it adds to a layer, such as "lora_A.weight", or null.
  const StoredTensor* find_part(const std::string& layer, const char* part) const;
  // The first of its tensors for a layer with one of these last names, or null.
  const StoredTensor* find_in(const NamePatterns& layers) const;
  bool is_target(const std::string& layer) const;
  float scale_of(const StoredTensor& a) const;
  Var adapted_weight(const std::string& layer, const Var& weight) const;

  std::filesystem::path folder_;
  NamePatterns vouched_;
  Json settings_;
  std::map<std::string, StoredTensor> tensors_;  // by name, without kPeftPrefix
};

}  // namespace tapeformer
