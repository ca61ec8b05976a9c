#pragma once

#include "train/formats/model_source.h"
#include "train/formats/number_formats.h"

namespace tapeformer {

struct Match;

// Our own key in config.json: a decoder of prompts and answers would otherwise come back as a GPT.
constexpr const char* kObjectiveKey = "tapeformer_objective";

// Reads config.json, tokenizer.json and the tensors' names and shapes. Rows of the embedding that
// only pad it past the tokenizer are dropped.
ModelSource open_hugging_face(const std::filesystem::path& folder);

// `model` has the config `match.native`. The folder exists, and is empty.
void write_hugging_face(const std::filesystem::path& folder, const Match& match,
                        const Transformer& model, const ModelSource& source, NumberFormat format);

}  // namespace tapeformer
