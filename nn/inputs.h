#pragma once

// What a model can read. To add a kind of input, give it an InputKind and a row in inputs.cpp, and
// write the objective that reads its files. Other code asks ModelConfig::reads_text, or asks here.

#include "nn/transformer.h"

namespace tapeformer {

// The token embedding, as an input layer.
InputLayer token_input_layer(const ModelConfig& config, const Embedding& tokens);
// The layer that the config's kind of input needs. It declares its parameters under `root`.
InputLayer make_input_layer(const Module& root, const ModelConfig& config, const Embedding& tokens);

// As in "this model reads audio".
std::string_view name_of(InputKind kind);
// Throws an InputError, which names the command to use, unless the model reads text.
void check_reads_text(const ModelConfig& config);

// One made-up row for the first stack, on which to test a model or compare two copies of it. Text
// has up to `most_tokens`, and audio fills the window.
Sequences made_up_input(const ModelConfig& config, int64_t most_tokens);

}  // namespace tapeformer
