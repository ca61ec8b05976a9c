#pragma once

#include "train/tasks/chat_format.h"

namespace tapeformer {

// Examples of up to `context` tokens, in which each token of each scored answer is a target once.
// A dialogue is one example if it fits, and its template never rewrites earlier turns. Otherwise
// later answers come in further examples, which lack the oldest turns and are marked as truncated.
// `end` closes an answer for which the template has no end token.
std::vector<Example> examples_of_dialogue(const ChatFormat& format, const Dialogue& dialogue,
                                          int64_t context, int32_t end);

}  // namespace tapeformer
