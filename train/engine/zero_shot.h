#pragma once

// Zero-shot scores, by the rules of EleutherAI's lm-evaluation-harness.

#include <span>

#include "train/engine/zero_shot_rows.h"
#include "train/models/model.h"

namespace tapeformer {

// Throws an InputError unless the model is a decoder that predicts tokens, and has a tokenizer.
void check_takes_zero_shot(const StoredModel& source);

// What `tapeformer eval --task` prints: `rows` and `accuracy`, with `perplexity` for continuations
// and `accuracy_normalised` for choices. There is at least one row, and all are of one kind.
OrderedJson evaluate_zero_shot(const Model& model, std::span<const ZeroShotRow> rows);

}  // namespace tapeformer
