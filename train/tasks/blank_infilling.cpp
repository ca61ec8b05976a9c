// GLM's objective: the prefix is the text with a [MASK] for each hidden span, and the spans follow.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "train/tasks/text_task.h"

namespace tapeformer {
namespace {

int64_t positive_poisson(double mean, Random& random) {
  int64_t count = 0;
  while (count == 0) {
    for (double left = random.uniform(); left > std::exp(-mean); left *= random.uniform()) ++count;
  }
  return count;
}

class BlankInfilling : public SpanTask {
 public:
  using SpanTask::SpanTask;

  // Each span adds a [MASK] and a start token. No span is empty, which raises their mean length.
  int64_t window() const override {
    const int64_t context = example_length();
    const double per_token = key<double>("mask_rate") * (1 - std::exp(-key<double>("mean_span"))) /
                             key<double>("mean_span");
    const int64_t spans = share_of(context, per_token / (1 + 2 * per_token)) + 1;
    return context - 2 * std::min(spans, context / 4);
  }

  // The spans come in random order. A span's tokens take their [MASK]'s position, and count
  // 1, 2, ... in the second position table.
  Example from_text(const Ids& text, Random random) const override {
    constexpr int64_t kLongestSpan = 39;
    const int64_t size = std::ssize(text);
    std::vector<int64_t> lengths;
    int64_t hidden = 0;
    // The spans must fit the context, and leave a clean token between each two.
    const auto room = [&] { return size - hidden - std::ssize(lengths); };
    while (hidden < std::max<int64_t>(1, share_of(size, key<double>("mask_rate"))) && room() > 0 &&
           size + 2 * (std::ssize(lengths) + 1) <= example_length()) {
      lengths.push_back(
          std::min({positive_poisson(key<double>("mean_span"), random), kLongestSpan, room()}));
      hidden += lengths.back();
    }
    random.shuffle(std::span(lengths));
    // Two spare units let the first and the last gap be empty.
    auto gaps = random_partition(size - hidden + 2, std::ssize(lengths) + 1, random);
    --gaps.front();
    --gaps.back();

    struct Blank {
      int64_t begin, length;
      int32_t position;
    };
    Example example;
    std::vector<Blank> blanks;
    for (int64_t span = 0, done = 0;; done += lengths[span++]) {
      extend(example.tokens, text, done, gaps[span]);
      done += gaps[span];
      if (span == std::ssize(lengths)) break;
      blanks.push_back({done, lengths[span], static_cast<int32_t>(example.tokens.size())});
      example.tokens.push_back(special_.mask);
    }
    example.prefix = static_cast<int32_t>(example.tokens.size());
    example.targets.assign(example.prefix, kNoTarget);
    example.span_positions.assign(example.prefix, 0);
    example.positions.resize(example.prefix);
    std::iota(example.positions.begin(), example.positions.end(), 0);
    random.shuffle(std::span(blanks));
    for (const Blank& blank : blanks) {
      example.tokens.push_back(special_.span_start);
      extend(example.tokens, text, blank.begin, blank.length);
      extend(example.targets, text, blank.begin, blank.length);
      example.targets.push_back(special_.span_end);
      example.positions.insert(example.positions.end(), blank.length + 1, blank.position);
      for (int32_t i = 0; i <= blank.length; ++i) example.span_positions.push_back(i + 1);
    }
    return example;
  }

 private:
  bool targets_are_answers() const override { return true; }

  // The earlier spans are read as text.
  Prompt blank_prompt(const std::vector<Ids>& pieces,
                      const std::vector<Ids>& spans) const override {
    Prompt prompt{pieces.front()};
    for (size_t blank = 0; blank + 1 < pieces.size(); ++blank) {
      if (blank == spans.size()) prompt.blank = std::ssize(prompt.tokens);
      extend(prompt.tokens, blank < spans.size() ? spans[blank] : Ids{special_.mask});
      extend(prompt.tokens, pieces[blank + 1]);
    }
    prompt.tokens.push_back(special_.span_start);
    return prompt;
  }
};

std::vector<std::string> span_token_names(const Config& /*config*/) {
  return {SpecialTokens::kMask, SpecialTokens::kSpanStart, SpecialTokens::kSpanEnd};
}

}  // namespace

TaskKind blank_infilling_task() {
  return {.name = "blank_infilling",
          .make = construct<BlankInfilling>,
          .families = {Family::kPrefix},
          .tokens = span_token_names,
          .span_positions = true};
}

}  // namespace tapeformer
