#include "train/tasks/generation.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "train/io/progress.h"

namespace tapeformer {

Span write_span(const Transformer& model, Prompt prompt, const SpanLimits& limits,
                const Prompting::Choose& choose, const Prompting::OnToken& on_token) {
  int64_t most = limits.most;
  if (prompt.blank || !prompt.source.empty()) {
    most = std::min(most, model.config().context - std::ssize(prompt.tokens) + 1);
  }
  Generator generator(model, std::move(prompt), limits.hooks);
  Span span;
  while (std::ssize(span.ids) < most) {
    const std::span<const float> all = generator.logits();
    std::vector<float> logits(all.begin(), all.end());
    for (const int32_t id : limits.ends) {
      if (std::ssize(span.ids) < limits.least) logits[id] = -INFINITY;
    }
    const int32_t token = choose(logits);
    if (!on_token) span.probability *= probabilities_of(all)[token];
    if (std::ranges::count(limits.ends, token) > 0) break;
    if (on_token) on_token(token);
    span.ids.push_back(token);
    generator.append(token);
  }
  return span;
}

std::vector<Continuation> continue_prompts(const Transformer& model,
                                           std::span<const Prompt> prompts, const Ids& ends,
                                           int64_t most, int64_t beams) {
  const auto show = [&](int64_t done) {
    show_status(fmt::format("answered {}/{}", done, prompts.size()));
  };
  return generate(model, prompts,
                  {.max_tokens = most,
                   .ends = ends,
                   .filters = {[](std::span<float>, const Draft&) { check_for_stop(); }},
                   .beams = beams,
                   .on_batch = show});
}

std::vector<float> probabilities_of(std::span<const float> logits) {
  const Tensor row = Tensor::from_floats({std::ssize(logits)}, {logits.begin(), logits.end()});
  return softmax(Var(row)).value().to_vector();
}

int32_t greedy(std::span<const float> logits) {
  Random unused(0);
  return sample_token(logits, {.temperature = 0}, unused);
}

// A token of BPE or SentencePiece holds the space before its word, so a blank does too.
std::vector<Ids> pieces_around_blanks(const Tokenizer& tokenizer, std::string_view text) {
  constexpr std::string_view kBlank = SpecialTokens::kMask;
  const bool tokens_hold_spaces =
      tokenizer.is_foreign() || !tokenizer.tables().merges.pairs().empty();
  std::vector<Ids> pieces;
  for (size_t blank = text.find(kBlank); blank != std::string::npos; blank = text.find(kBlank)) {
    const bool drop_space = tokens_hold_spaces && text.substr(0, blank).ends_with(' ');
    pieces.push_back(tokenizer.encode(text.substr(0, blank - (drop_space ? 1 : 0))));
    text.remove_prefix(blank + kBlank.size());
  }
  pieces.push_back(tokenizer.encode(text));
  return pieces;
}

std::vector<Ids> pieces_to_fill(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<Ids> pieces = pieces_around_blanks(tokenizer, text);
  if (pieces.size() == 1) refuse("the prompt has no {} to fill", SpecialTokens::kMask);
  return pieces;
}

}  // namespace tapeformer
