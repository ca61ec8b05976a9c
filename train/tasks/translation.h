#pragma once

#include "train/tasks/standard_task.h"

namespace tapeformer {

struct Translation {
  std::string text;
  bool truncated = false;      // its source, or it, did not fit the model
  bool out_of_tokens = false;  // it had not ended after the most tokens that were allowed
};

// The answer of a model of pairs to each row's "source", by beam search. A source that is too long
// for the model is answered sentence by sentence, in up to `most` tokens each.
std::vector<Translation> translate_rows(const Task& task, const Transformer& model,
                                        std::span<const Row> rows, int64_t beams, int64_t most);

}  // namespace tapeformer
