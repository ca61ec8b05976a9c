#pragma once

#include "train/formats/known_keys.h"
#include "train/formats/model_source.h"
#include "train/formats/number_formats.h"

namespace tapeformer {

struct Match;

// Reads all but the weights. Rows of the embedding that only pad it past the tokenizer are left
// out. `vouched` is the user's init_ignore.
ModelSource open_hugging_face(const std::filesystem::path& folder, const NamePatterns& vouched = {},
                              const std::filesystem::path& adapter_folder = {});

// `model` has the config `match.native`. The folder exists, and is empty.
void write_hugging_face(const std::filesystem::path& folder, const Match& match,
                        const Transformer& model, const ModelSource& source,
                        std::optional<NumberFormat> format);

// For a model that is given another head. Fills those of its parameters that the description holds
// as unused tensors, such as BERT's pooler, and returns their names. The rest belong to the old
// head, and are dropped.
std::vector<std::string> take_unused_tensors(Description& description, const Transformer& model);

}  // namespace tapeformer
