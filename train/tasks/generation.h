#pragma once

// What the tasks share in generating text.

#include "train/tasks/standard_task.h"

namespace tapeformer {

struct SpanLimits {
  Ids ends;           // any of these ends the span, and is not part of it
  int64_t least = 0;  // until it has this many tokens, none of those can be chosen
  int64_t most = 0;
  const Hooks* hooks = nullptr;
};

struct Span {
  Ids ids;
  double probability = 1;  // worked out only if there is no `on_token`
};

// Continues a prompt.
Span write_span(const Transformer& model, Prompt prompt, const SpanLimits& limits,
                const Prompting::Choose& choose, const Prompting::OnToken& on_token = {});

// The likeliest continuation of each prompt, up to one of `ends` or `most` tokens. One beam is
// greedy. It shows its progress, and can be stopped.
std::vector<Continuation> continue_prompts(const Transformer& model,
                                           std::span<const Prompt> prompts, const Ids& ends,
                                           int64_t most, int64_t beams = 1);

int32_t greedy(std::span<const float> logits);
std::vector<float> probabilities_of(std::span<const float> logits);

// The text before, between and after the [MASK]s, as ids.
std::vector<Ids> pieces_around_blanks(const Tokenizer& tokenizer, std::string_view text);
// The same, for a text that must have one.
std::vector<Ids> pieces_to_fill(const Tokenizer& tokenizer, std::string_view text);

}  // namespace tapeformer
