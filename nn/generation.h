#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/random.h"
#include "nn/transformer.h"

namespace tapeformer {

struct SamplingOptions {
  double temperature = 1;  // 0 is greedy
  int64_t top_k = 0;       // keep the k likeliest tokens; 0 keeps all
  double top_p = 1;        // then keep the likeliest that together reach this probability
};

int32_t sample_token(std::span<const float> logits, const SamplingOptions& options, Random& random);

// Changes to the logits before each token is chosen, as a published model's generation_config.json
// asks. They work as transformers' logits processors do. By default they change nothing.
struct DecodingRules {
  double repetition_penalty = 1;  // divides the positive logit of a token that the sequence has
  int64_t no_repeat_ngram = 0;    // no run of this many tokens occurs twice
  std::vector<std::vector<int32_t>> banned;  // runs of tokens that are never completed
  std::vector<int32_t> banned_first;         // tokens that do not start an answer
  std::optional<int32_t> forced_second;      // the token after a lone start token
  // None of `ends` comes until the sequence, and the answer within it, have these lengths.
  int64_t min_length = 0, min_answer = 0;
  std::vector<int32_t> ends;

  // `tokens` are the prompt and then the `written` tokens of the answer so far.
  void apply(std::span<float> logits, std::span<const int32_t> tokens, int64_t written) const;
  bool operator==(const DecodingRules&) const = default;
};

// What a model continues.
struct Prompt {
  std::vector<int32_t> tokens;  // at least one
  std::vector<int32_t> source;  // for an encoder-decoder
  // For GLM: the index of the [MASK] to fill. The last of `tokens` is then the start-of-span token.
  std::optional<int64_t> blank;
  Tensor memory;  // for a Generator, in place of `source`: the encoder's output, [1, length, width]
};

// Feeds a model a token at a time through a KV cache. A prefix model sees the prompt as its prefix.
// Past the context it reads the last `context` tokens. Their positions then change at each step, so
// the cache cannot be reused and every token costs a full forward pass.
class Generator {
 public:
  // The model, and any hooks, must outlive the generator.
  Generator(const Transformer& model, Prompt prompt, const Hooks* hooks = nullptr);

  // The logits of the token after those so far, under the model's decoding rules.
  std::span<const float> logits();
  void append(int32_t token) { prompt_.tokens.push_back(token); }
  // Appends more of the prompt, such as a chat's next turn. A new answer starts after it.
  void extend_prompt(std::span<const int32_t> tokens);

 private:
  const Transformer& model_;
  const Hooks* hooks_;
  Prompt prompt_;
  int64_t prefix_, answer_start_;
  int64_t read_ = 0;  // the tokens that logits_ has taken in
  KvCache cache_;
  Tensor logits_;
};

struct BeamOptions {
  int64_t beams = 4;
  int32_t end_token = 0;
  int64_t max_tokens = 0;  // to write for each prompt; the context bounds it too
};

// For each prompt, the continuation with the best log-probability per token, without its end
// token. The prompts must all be of one length, in tokens and in source. So there is no padding,
// and no prompt's result depends on the others.
std::vector<std::vector<int32_t>> beam_search(const Transformer& model,
                                              std::span<const Prompt> prompts,
                                              const BeamOptions& options);

}  // namespace tapeformer
