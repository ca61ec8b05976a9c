#pragma once

// The tokenizer's files in an export. A task does more to a text than encode it: it frames it,
// crops it, or puts a prompt before it. These files make other tools do the same.

#include "train/formats/stored_model.h"

namespace tapeformer {

// Whether it gives a label for each word.
bool is_tagger(const ModelConfig& model);

// The most tokens of one input that the model is given, with those that frame it.
int64_t input_limit(const StoredModel& source);

// tokenizer.json for a Hugging Face folder, where other files hold some of the settings.
std::string tokenizer_for_folder(const StoredModel& source);
// tokenizer.json for a reader that has no other file, as beside an ONNX graph. Empty if the model
// has none.
std::string standalone_tokenizer(const StoredModel& source);

// tokenizer_config.json, less its chat template. A model that `keeps_its_type` keeps its class of
// tokenizer too, if that gives our ids. Any other gets the class that takes tokenizer.json as it
// is.
Json tokenizer_settings(const StoredModel& source, bool keeps_its_type);

// llama.cpp's name for the way that a BPE splits its text, such as "gpt-2". Null if it has none.
const char* splitting_name(const TokenizerTables& tables);

// Whether it normalises and splits text as Qwen2's does. transformers 5 treats the tokenizer of
// every model of the type qwen2 in that way, whatever its files say.
bool reads_text_as_qwen2(const Tokenizer& tokenizer);

}  // namespace tapeformer
