#pragma once

#include "train/tasks/kinds.h"

namespace tapeformer {

// `model`, which `task` trains, as it was before step 1. Where only adapters learn, that is the
// same model without them. Otherwise the first call makes a copy from init_from or the seed, which
// the task keeps. Throws an InputError if init_from has changed since the run first made that copy.
ConstantModel initial_model(const Task& task, const Transformer& model);

// The examples as a batch for `task`, with these hooks.
Batch batch_for(const Task& task, const Transformer& model, std::span<const Example> examples,
                const Hooks* hooks);

// The first way in which another model's tokens are not the run's, or nothing.
std::string token_difference(const Tokenizer& own, const Tokenizer& other);

}  // namespace tapeformer
