// T5's objective: a sentinel token stands for each hidden span, and the decoder writes the spans.

#include <algorithm>

#include "core/check.h"
#include "train/tasks/text_task.h"

namespace tapeformer {
namespace {

constexpr int64_t kSentinels = 100;

class SpanCorruption : public SpanTask {
 public:
  using SpanTask::SpanTask;

  // The longest text whose source and target both fit the context.
  int64_t window() const override {
    const auto fits = [&](int64_t tokens) {
      const auto [noise, spans] = sizes_for(tokens);
      return std::max(tokens - noise, noise) + spans + 1 <=
             std::min(example_length(), config_.source_length());
    };
    int64_t tokens = 2;
    while (fits(tokens + 1)) ++tokens;
    return tokens;
  }

  // Clean and hidden runs alternate.
  Example from_text(const Ids& text, Random random) const override {
    const Sizes sizes = sizes_for(std::ssize(text));
    const auto clean = random_partition(std::ssize(text) - sizes.noise, sizes.spans, random);
    const auto hidden = random_partition(sizes.noise, sizes.spans, random);
    Ids source;
    Ids target;
    for (int64_t span = 0, done = 0; span < sizes.spans;
         done += clean[span] + hidden[span], ++span) {
      extend(source, text, done, clean[span]);
      source.push_back(special_.sentinels[span]);
      target.push_back(special_.sentinels[span]);
      extend(target, text, done + clean[span], hidden[span]);
    }
    return teacher_forced(source, target, special_);
  }

 private:
  struct Sizes {
    int64_t noise, spans;  // the hidden tokens, and the runs that they come in
  };

  Sizes sizes_for(int64_t tokens) const {
    const int64_t noise =
        std::clamp<int64_t>(share_of(tokens, key<double>("mask_rate")), 1, tokens - 1);
    return {noise, std::clamp<int64_t>(share_of(noise, 1 / key<double>("mean_span")), 1,
                                       std::min(kSentinels, tokens - noise))};
  }

  Prompt blank_prompt(const std::vector<Ids>& pieces,
                      const std::vector<Ids>& spans) const override {
    const Ids& sentinels = special_.sentinels;
    if (pieces.size() > sentinels.size()) {
      refuse("this model can fill {} blanks at once",
             std::max<int64_t>(0, std::ssize(sentinels) - 1));
    }
    Ids source = pieces.front();
    for (size_t i = 1; i < pieces.size(); ++i)
      source = joined({source, {sentinels[i - 1]}, pieces[i]});
    // Every text that T5 learnt from ended in a blank.
    if (!pieces.back().empty()) source.push_back(sentinels[pieces.size() - 1]);
    Ids written = {special_.start, sentinels[0]};
    for (size_t i = 0; i < spans.size(); ++i)
      written = joined({written, spans[i], {sentinels[i + 1]}});
    return {written, joined({source, {special_.end}})};
  }
};

// As in T5, the first sentinel has the last id.
std::vector<std::string> sentinel_names(const Config& /*config*/) {
  std::vector<std::string> names;
  for (int64_t i = kSentinels - 1; i >= 0; --i) names.push_back(SpecialTokens::sentinel_name(i));
  return names;
}

}  // namespace

TaskKind span_corruption_task() {
  return {.name = "span_corruption",
          .make = construct<SpanCorruption>,
          .families = {Family::kEncoderDecoder},
          .tokens = sentinel_names};
}

}  // namespace tapeformer
