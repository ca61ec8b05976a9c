#pragma once

#include "train/formats/model_source.h"
#include "train/formats/number_formats.h"

namespace tapeformer {

struct Match;

// Reads all but the weights. Rows of the embedding that only pad it past the tokenizer are left
// out.
ModelSource open_hugging_face(const std::filesystem::path& folder);

// `model` has the config `match.native`. The folder exists, and is empty.
void write_hugging_face(const std::filesystem::path& folder, const Match& match,
                        const Transformer& model, const ModelSource& source,
                        std::optional<NumberFormat> format);

}  // namespace tapeformer
