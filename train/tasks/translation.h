#pragma once

#include "train/tasks/standard_task.h"

namespace tapeformer {

struct Translation {
  std::string text;
  bool truncated = false;  // it had not ended at the limit
};

// The answer of a model of pairs to each row's "source", by beam search. A source that is too long
// for the model is answered sentence by sentence, in up to `most` tokens each.
std::vector<Translation> translate_rows(const Task& task, const Transformer& model,
                                        std::span<const Row> rows, int64_t beams, int64_t most);

}  // namespace tapeformer
