#pragma once

#include "train/tasks/task.h"

namespace tapeformer {

// For a new model of rows whose config leaves model.context unset: sets that to a power of two with
// room for the longest row, and a quarter more for those to come.
void fit_context(Config& config, const Corpus& corpus, const Tokenizer& tokenizer);

}  // namespace tapeformer
