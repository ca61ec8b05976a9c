#include "train/tasks/generation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/check.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

LogitFilter no_empty_span(const Ids& ends) {
  return [ends](std::span<float> logits, const Draft& draft) {
    if (!draft.answer.empty()) return;
    for (const int32_t id : ends) logits[id] = -INFINITY;
  };
}

// In each round, every text that is still too short gets one more span.
void continue_in_spans(const Prompting& task, const Transformer& model, std::span<const Ids> texts,
                       const GenerationOptions& given, const Hooks* hooks) {
  std::vector<Ids> all(texts.begin(), texts.end());
  const auto is_done = [&](int64_t i) {
    return std::ssize(all[i]) - std::ssize(texts[i]) >= given.max_tokens;
  };
  std::vector<int64_t> open(texts.size());  // the texts of this round
  std::iota(open.begin(), open.end(), 0);
  GenerationOptions options = given;
  options.filters.push_back(no_empty_span(given.ends));
  options.stop = [&](const Draft& draft) { return is_done(open[draft.prompt]); };
  options.on_token = [&](const Draft& draft) {
    const int64_t i = open[draft.prompt];
    all[i].push_back(draft.answer.back());
    given.on_token({i, all[i], std::span(all[i]).subspan(texts[i].size())});
  };
  for (std::erase_if(open, is_done); !open.empty(); std::erase_if(open, is_done)) {
    std::vector<Prompt> prompts;
    std::vector<Random> randoms;
    for (const int64_t i : open) {
      const int64_t kept = std::min<int64_t>(std::ssize(all[i]), model.config().context / 3);
      prompts.push_back(task.prompt({all[i].end() - kept, all[i].end()}));
      randoms.push_back(given.randoms[i]);
    }
    options.randoms = randoms;
    const std::vector<Continuation> spans = generate(model, prompts, options, hooks);
    for (size_t i = 0; i < open.size(); ++i) {
      if (spans[i].ids.empty()) refuse("model.context has no room to continue this text");
      given.randoms[open[i]] = randoms[i];
    }
  }
}

}  // namespace

void continue_texts(const Prompting& task, const Transformer& model, std::span<const Ids> texts,
                    GenerationOptions options, const Hooks* hooks) {
  const TextContinuation way = task.continuation();
  options.ends = way.ends;
  if (way.in_spans) return continue_in_spans(task, model, texts, options, hooks);
  if (options.on_token) {
    options.on_token = [&way, write = options.on_token](const Draft& draft) {
      if (std::ranges::count(way.unwritten, draft.answer.back()) == 0) write(draft);
    };
  }
  std::vector<Prompt> prompts;
  prompts.reserve(texts.size());
  for (const Ids& text : texts) prompts.push_back(task.prompt(text));
  generate(model, prompts, options, hooks);
}

Span likeliest_span(const Transformer& model, const Prompt& prompt, const Ids& ends) {
  constexpr int64_t kLongestSpan = 40;
  Span span;
  const auto weigh = [&, ban = no_empty_span(ends)](std::span<float> logits, const Draft& draft) {
    const std::vector<float> probabilities = probabilities_of(logits);
    ban(logits, draft);
    span.probability *= probabilities[greedy(logits)];
  };
  const GenerationOptions options{.max_tokens = kLongestSpan, .ends = ends, .filters = {weigh}};
  span.ids = generate(model, {&prompt, 1}, options).front().ids;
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
