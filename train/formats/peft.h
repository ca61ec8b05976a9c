#pragma once

// LoRA adapters in the folders of the PEFT library.

#include "train/formats/conversion.h"
#include "train/formats/known_keys.h"
#include "train/formats/model_source.h"

namespace tapeformer {

// An adapter, to be merged into its base model as that is read.
class PeftAdapter {
 public:
  static bool is_at(const std::filesystem::path& folder);
  PeftAdapter(const std::filesystem::path& folder, const NamePatterns& vouched);

  // A folder, or a name on the hub.
  std::string base() const;
  // Gives the base's config.json the head that the adapter was trained with.
  void adapt_config(Json& json) const;
  // Puts the tensors that it holds whole, such as a classifier's, among the base's.
  void adapt_tensors(std::map<std::string, StoredTensor>& tensors) const;
  // Throws an InputError if it adapts a layer that is not among `tensors`.
  void check_targets(const std::map<std::string, StoredTensor>& tensors) const;
  // scale B A, as [outputs, inputs], if it adapts the weight of that name. Otherwise undefined.
  Var update_of(const std::string& weight, const Shape& shape) const;

 private:
  const StoredTensor* find_factor(const std::string& weight, const char* which) const;

  std::filesystem::path folder_;
  Json settings_;
  std::map<std::string, StoredTensor> tensors_;  // without "base_model.model."
};

// Writes the adapters of `model`, and its head if that was trained. `files` are those that a whole
// export would have beside its weights.
void write_peft(const std::filesystem::path& folder, const Match& match, const Transformer& model,
                const LoraConfig& lora, const std::string& base,
                std::map<std::string, std::string> files, NumberFormat format);

// The name of the file that tells our adapters from others', and holds their labels.
constexpr const char* kPeftNotes = "tapeformer.json";

}  // namespace tapeformer
