#pragma once

// A model's other files and unused tensors, such as its chat template. They are read on import,
// kept in every checkpoint, and written again on export.

#include <map>

#include "core/shape.h"
#include "train/io/files.h"
#include "train/io/json.h"
#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

struct RawTensor {
  std::string name, dtype;  // the type as safetensors names it
  Shape shape;
  SharedBytes bytes;
};

struct ModelMetadata {
  // The files of its Hugging Face folder by name, such as generation_config.json, without the
  // weights. tokenizer.json is among them only if we cannot read it.
  std::map<std::string, std::string> files;
  std::vector<RawTensor> unused_tensors;  // such as BERT's pooler
  // While a model trains on shorter windows than it can read: its true context, and the rows of its
  // position tables past the window, as f32 under our names for those tables.
  int64_t context = 0;
  std::vector<RawTensor> later_positions;

  // One of the files. An empty object if it is missing.
  Json json(const std::string& file) const;
  // generation_config.json or else config.json, where older models keep those settings.
  Json generation_config() const;
  // The default one, or nothing.
  std::string chat_template() const;
  int64_t bytes() const;
  // Makes generation_config.json name these as the tokens that end a text.
  void declare_ends(const Ids& ids);
};

// The class that a config.json names, such as "BertForMaskedLM", or nothing.
std::string model_class_in(const Json& config);

// The names of the files that describe a tokenizer, or a whole model.
const std::vector<std::string>& tokenizer_files();
const std::vector<std::string>& model_files();
// Those of the latter that belong to sentence-transformers.
const std::vector<std::string>& embedder_files();

// Those of these files that the folder has.
ModelMetadata read_metadata(const std::filesystem::path& folder,
                            const std::vector<std::string>& names);

// `tokenizer`, with the roles that the metadata gives its tokens: "eos" (every token that ends a
// text), "bos", "pad", "mask" and "decoder_start"; "classifier_pad"; and, for speech, the banned
// tokens as "suppress" and "begin_suppress". It also gets the chat template and the default prompt.
Tokenizer with_declared_roles(const Tokenizer& tokenizer, const ModelMetadata& metadata);

}  // namespace tapeformer
