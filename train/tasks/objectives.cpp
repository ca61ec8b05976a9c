#include "train/tasks/objectives.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/check.h"

namespace tapeformer {
namespace {

// Halves round to even, as in the reference code of BERT and T5.
int64_t share_of(int64_t count, double rate) {
  return std::llrint(static_cast<double>(count) * rate);
}

void extend(Ids& ids, const Ids& text, int64_t begin, int64_t length) {
  ids.insert(ids.end(), text.begin() + begin, text.begin() + begin + length);
}

// `total` as a sum of `parts` positive numbers, each such sum being equally likely.
std::vector<int64_t> random_partition(int64_t total, int64_t parts, Random& random) {
  std::vector<char> cut_after(total - 1);
  std::fill_n(cut_after.begin(), parts - 1, 1);
  random.shuffle(std::span(cut_after));
  std::vector<int64_t> lengths = {1};
  for (const char cut : cut_after) {
    if (cut != 0) lengths.push_back(0);
    ++lengths.back();
  }
  return lengths;
}

int64_t positive_poisson(double mean, Random& random) {
  int64_t count = 0;
  while (count == 0) {
    for (double left = random.uniform(); left > std::exp(-mean); left *= random.uniform()) ++count;
  }
  return count;
}

// Each token predicts the next, from the last of the prefix onwards.
Example shifted(const Ids& text, int64_t prefix) {
  Example example{.tokens = {text.begin(), text.end() - 1},
                  .targets = {text.begin() + 1, text.end()},
                  .prefix = static_cast<int32_t>(prefix)};
  std::fill_n(example.targets.begin(), prefix - 1, kNoTarget);
  return example;
}

}  // namespace

SpanCorruptionSizes span_corruption_sizes(int64_t tokens, const ObjectiveConfig& config) {
  constexpr int64_t kMostSpans = 100;  // one for each sentinel
  const int64_t noise = std::clamp<int64_t>(share_of(tokens, config.mask_rate), 1, tokens - 1);
  const int64_t spans = std::clamp<int64_t>(share_of(noise, 1 / config.mean_span), 1,
                                            std::min(kMostSpans, tokens - noise));
  return {noise, spans, tokens - noise + spans + 1, noise + spans + 1};
}

Objective::Objective(const Config& config, const Tokenizer& tokenizer)
    : kind_(config.objective_kind()),
      config_(config.objective),
      two_stacks_(config.model.family == Family::kEncoderDecoder),
      context_(config.model.context),
      window_(context_ + 1),
      tokenizer_(tokenizer),
      special_(tokenizer) {
  check(with_tokens_for(config, tokenizer).size() == tokenizer.size(),
        "the tokenizer lacks the special tokens of the objective");
  if (kind_ == ObjectiveKind::kMasked) window_ = context_ - std::ssize(tokenizer.framed({}));
  if (kind_ == ObjectiveKind::kBlankInfilling) {
    // Each span adds a [MASK] and a start token. No span is empty, which raises their mean length.
    const double per_token =
        config_.mask_rate * (1 - std::exp(-config_.mean_span)) / config_.mean_span;
    const int64_t spans = share_of(context_, per_token / (1 + 2 * per_token)) + 1;
    window_ = context_ - 2 * std::min(spans, context_ / 4);
  }
  if (kind_ == ObjectiveKind::kSpanCorruption) {
    const auto fits_context = [&](int64_t tokens) {
      const SpanCorruptionSizes sizes = span_corruption_sizes(tokens, config_);
      return std::max(sizes.source, sizes.target) <= context_;
    };
    for (window_ = 2; fits_context(window_ + 1);) ++window_;
  }
}

int64_t Objective::draw_window(Random& random) const {
  constexpr double kShortShare = 0.25;
  const bool has_blanks = kind_ != ObjectiveKind::kNextToken && kind_ != ObjectiveKind::kPrefix;
  return has_blanks && random.uniform() < kShortShare ? 2 + random.below(window_ - 1) : window_;
}

Example Objective::from_text(const Ids& text, Random random) const {
  if (kind_ == ObjectiveKind::kMasked) return masked(text, random);
  if (kind_ == ObjectiveKind::kSpanCorruption) return span_corruption(text, random);
  if (kind_ == ObjectiveKind::kBlankInfilling) return blank_infilling(text, random);
  return shifted(text,
                 kind_ == ObjectiveKind::kPrefix ? 1 + random.below(std::ssize(text) - 1) : 1);
}

Example Objective::from_pair(const Ids& source, const Ids& target) const {
  if (two_stacks_) return teacher_forced(source, target);
  Ids text = source;
  text.push_back(special_.separator);
  extend(text, target, 0, std::ssize(target));
  text.push_back(special_.end);
  return shifted(text, std::ssize(source) + 1);
}

bool Objective::fits(const Example& example) const {
  return std::max(std::ssize(example.tokens), std::ssize(example.source)) <= context_;
}

// The decoder reads the target one place late.
Example Objective::teacher_forced(Ids source, Ids target) const {
  Example example{.tokens = {special_.start}};
  extend(example.tokens, target, 0, std::ssize(target));
  source.push_back(special_.end);
  target.push_back(special_.end);
  example.source = std::move(source);
  example.targets = std::move(target);
  return example;
}

// BERT: of the chosen tokens, 80% become [MASK], 10% a random token, and 10% stay.
Example Objective::masked(const Ids& text, Random& random) const {
  Example example{.tokens = tokenizer_.framed(text)};
  example.targets.assign(example.tokens.size(), kNoTarget);
  std::vector<size_t> places;
  for (size_t i = 0; i < example.tokens.size(); ++i) {
    if (!tokenizer_.is_special(example.tokens[i])) places.push_back(i);
  }
  random.shuffle(std::span(places));
  const int64_t wanted = std::max<int64_t>(1, share_of(std::ssize(places), config_.mask_rate));
  places.resize(std::min(wanted, std::ssize(places)));
  for (const size_t place : places) {
    int32_t& token = example.tokens[place];
    example.targets[place] = token;
    const double draw = random.uniform();
    if (draw < 0.8) token = special_.mask;
    if (draw < 0.9) continue;
    do {
      token = static_cast<int32_t>(random.below(tokenizer_.size()));
    } while (tokenizer_.is_special(token));
  }
  return example;
}

// T5: clean and hidden runs alternate. A sentinel marks each hidden one, in source and target.
Example Objective::span_corruption(const Ids& text, Random& random) const {
  const SpanCorruptionSizes sizes = span_corruption_sizes(std::ssize(text), config_);
  const auto clean = random_partition(std::ssize(text) - sizes.noise, sizes.spans, random);
  const auto hidden = random_partition(sizes.noise, sizes.spans, random);
  Ids source;
  Ids target;
  for (int64_t span = 0, done = 0; span < sizes.spans; done += clean[span] + hidden[span], ++span) {
    extend(source, text, done, clean[span]);
    source.push_back(special_.sentinels[span]);
    target.push_back(special_.sentinels[span]);
    extend(target, text, done + clean[span], hidden[span]);
  }
  return teacher_forced(source, target);
}

// GLM: the prefix is the text with a [MASK] for each span, and the spans follow in random order.
// A span's tokens take their [MASK]'s position, and count 1, 2, ... in the second table.
Example Objective::blank_infilling(const Ids& text, Random& random) const {
  constexpr int64_t kLongestSpan = 39;
  const int64_t size = std::ssize(text);
  std::vector<int64_t> lengths;
  int64_t hidden = 0;
  // The spans must fit the context, and leave a clean token between each two.
  const auto room = [&] { return size - hidden - std::ssize(lengths); };
  while (hidden < std::max<int64_t>(1, share_of(size, config_.mask_rate)) && room() > 0 &&
         size + 2 * (std::ssize(lengths) + 1) <= context_) {
    lengths.push_back(
        std::min({positive_poisson(config_.mean_span, random), kLongestSpan, room()}));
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

}  // namespace tapeformer
