#pragma once

// How the tasks use the generation loop of nn/generation.h.

#include "train/tasks/standard_task.h"

namespace tapeformer {

// Continues each text in the way that its task says, which sets `options.ends`. The tokens go
// to `options.on_token`, and `options.randoms` has one for each text.
void continue_texts(const Prompting& task, const Transformer& model, std::span<const Ids> texts,
                    GenerationOptions options, const Hooks* hooks);

struct Span {
  Ids ids;
  double probability = 1;
};

// What greedy decoding puts in a blank: at least one token, and up to one of `ends`.
Span likeliest_span(const Transformer& model, const Prompt& prompt, const Ids& ends);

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
