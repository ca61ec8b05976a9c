#pragma once

#include "train/tasks/standard_task.h"

namespace tapeformer {

// For a new model of rows whose config leaves model.context unset: sets that to a power of two with
// room for the longest row, and a quarter more for those to come.
void fit_context(Config& config, const Corpus& corpus, const Tokenizer& tokenizer);

// For a new model of speech whose config leaves model.encoder_context unset: sets that to
// model.context, or to the longest clip if that is more, up to 30 seconds.
void fit_audio_window(Config& config, const Corpus& corpus);

}  // namespace tapeformer
