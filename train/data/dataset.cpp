#include "train/data/dataset.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "train/data/text.h"
#include "train/progress.h"

namespace tapeformer {
namespace {

// Where the tokenizer refuses an item, this says in which line of the split, or in which pair.
Ids encode_item(const Texts& texts, size_t index, const Tokenizer& tokenizer, bool pairs) {
  try {
    return tokenizer.encode(texts.items[index]);
  } catch (const InputError& error) {
    if (pairs) refuse("{}, pair {}: {}", texts.name, index / 2 + 1, error.what());
    int64_t number = 0;
    for (const std::string& line : split_lines(texts.items[index])) {
      try {
        ++number;
        tokenizer.encode(line);
      } catch (const InputError&) {
        break;
      }
    }
    refuse("{}, {}line {}: {}", texts.name,
           texts.items.size() > 1 ? fmt::format("file {}, ", index + 1) : "", number, error.what());
  }
}

// Running text. Training draws windows from anywhere in it.
class TextDataset : public Dataset {
 public:
  TextDataset(const Texts& texts, Objective objective, const Tokenizer& tokenizer, Need need)
      : objective_(std::move(objective)) {
    const int32_t end = SpecialTokens(tokenizer).end;
    for (size_t i = 0; i < texts.items.size(); ++i) {
      if (!tokens_.empty() && end != SpecialTokens::kAbsent) tokens_.push_back(end);
      const Ids ids = encode_item(texts, i, tokenizer, false);
      tokens_.insert(tokens_.end(), ids.begin(), ids.end());
    }
    const int64_t needed = need == Need::kFullWindow ? objective_.window() : 2;
    if (std::ssize(tokens_) < needed) {
      refuse("{} has {} tokens, and needs at least {}. Add text{}", texts.name, tokens_.size(),
             needed,
             need == Need::kFullWindow ? ", lower model.context, or change data.validation_fraction"
                                       : "");
    }
  }

  // The last window may be short, but has two tokens at least.
  int64_t size() const override { return (std::ssize(tokens_) - 2) / objective_.stride() + 1; }

  Example at(int64_t index) const override {
    return window_at(index * objective_.stride(), objective_.window(),
                     Random(0).fork("evaluation").fork(index));
  }

  std::vector<Example> draw(uint64_t seed, int64_t step, int64_t batch_size) const override {
    std::vector<Example> examples;
    for (int64_t row = 0; row < batch_size; ++row) {
      Random random = Random(seed).fork("batch").fork(step).fork(row);
      const int64_t length = objective_.draw_window(random);
      const int64_t first = random.below(std::ssize(tokens_) - length + 1);
      examples.push_back(window_at(first, length, random));
    }
    return examples;
  }

 private:
  Example window_at(int64_t first, int64_t length, Random random) const {
    const int64_t end = std::min(std::ssize(tokens_), first + length);
    return objective_.from_text({tokens_.begin() + first, tokens_.begin() + end}, random);
  }

  Objective objective_;
  Ids tokens_;
};

// Pairs. Training passes over them in epochs, in batches of like length, so little is padding.
class PairDataset : public Dataset {
 public:
  PairDataset(const Texts& texts, const Objective& objective, const Tokenizer& tokenizer) {
    const size_t pairs = texts.items.size() / 2;
    for (size_t i = 0; i < pairs; ++i) {
      Example example = objective.from_pair(encode_item(texts, 2 * i, tokenizer, true),
                                            encode_item(texts, 2 * i + 1, tokenizer, true));
      if (objective.fits(example)) examples_.push_back(std::move(example));
    }
    if (examples_.empty()) {
      refuse(
          "{} has {} pairs, and needs at least 1 that fits model.context. Add pairs, raise "
          "model.context, or change data.validation_fraction",
          texts.name, pairs);
    }
    if (examples_.size() < pairs) {
      note(fmt::format("left out {} of the {} pairs in {}, as longer than model.context",
                       pairs - examples_.size(), pairs, texts.name));
    }
    std::ranges::stable_sort(examples_, {}, length_of);
  }

  int64_t size() const override { return std::ssize(examples_); }
  Example at(int64_t index) const override { return examples_[index]; }

  std::vector<Example> draw(uint64_t seed, int64_t step, int64_t batch_size) const override {
    const int64_t batches = (size() + batch_size - 1) / batch_size;
    const std::tuple epoch(seed, (step - 1) / batches, batch_size);
    if (epoch != planned_ || order_.empty()) {
      planned_ = epoch;
      plan(Random(seed).fork("epoch").fork((step - 1) / batches), batches, batch_size);
    }
    std::vector<Example> examples;
    const int64_t first = batch_order_[(step - 1) % batches] * batch_size;
    for (int64_t row = 0; row < batch_size; ++row) examples.push_back(at(order_[first + row]));
    return examples;
  }

 private:
  static size_t length_of(const Example& example) {
    return std::max(example.tokens.size(), example.source.size());
  }

  // A few pairs come twice, to fill the last batch.
  void plan(Random random, int64_t batches, int64_t batch_size) const {
    order_.resize(size());
    std::iota(order_.begin(), order_.end(), 0);
    random.shuffle(std::span(order_));
    for (int64_t i = 0; std::ssize(order_) < batches * batch_size; ++i) order_.push_back(order_[i]);
    std::ranges::stable_sort(order_, {}, [&](int64_t i) { return length_of(examples_[i]); });
    batch_order_.resize(batches);
    std::iota(batch_order_.begin(), batch_order_.end(), 0);
    random.shuffle(std::span(batch_order_));
  }

  std::vector<Example> examples_;
  // The order of the epoch that was last drawn from.
  mutable std::tuple<uint64_t, int64_t, int64_t> planned_;
  mutable std::vector<int64_t> order_, batch_order_;
};

}  // namespace

std::unique_ptr<Dataset> make_dataset(const Texts& texts, const Config& config,
                                      const Tokenizer& tokenizer, Need need) {
  const Objective objective(config, tokenizer);
  if (config.objective_kind() == ObjectiveKind::kPairs) {
    return std::make_unique<PairDataset>(texts, objective, tokenizer);
  }
  return std::make_unique<TextDataset>(texts, objective, tokenizer, need);
}

}  // namespace tapeformer
