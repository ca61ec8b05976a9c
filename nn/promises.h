#pragma once

// Tests of what every block promises, ours and a user's alike. Each runs the model as it is on a
// few random tokens, in f32 and with no tape, so it changes nothing. A broken promise is an
// InputError that names the block.

#include <cstdint>

#include "nn/transformer.h"

namespace tapeformer {

// In a decoder, and after the prefix of a prefix model, later tokens move no earlier output.
void check_causal(const Transformer& model, uint64_t seed);

// A row's outputs are the same alone as beside another.
void check_rows_stay_apart(const Transformer& model, uint64_t seed);

// These two are tested on a copy, which is narrow if the block allows. Making it twice, with the
// same weights, gives the same outputs. Activation checkpointing gives the same gradient.
void check_weights_are_all_its_state(const Transformer& model);
void check_recompute(const Transformer& model);

// A row's outputs are the same alone as with padding after it. A decoder's tokens cannot see what
// follows them anyway, so it is tested only if `rows_are_padded`.
void check_padding_is_hidden(const Transformer& model, bool rows_are_padded, uint64_t seed);

// The last two come before a model's first token. So a large model is spared them if a narrow one
// with the same blocks passes.

// Reading tokens a few at a time, through a cache, gives what one pass over all of them does.
void check_cache(const Transformer& model);

// Whether a cached row's outputs are the same alone as with padding before it.
bool left_padding_is_hidden(const Transformer& model);

// A model of a few thousand weights, in which the same keys are off their defaults.
ModelConfig miniature(ModelConfig model);

}  // namespace tapeformer
