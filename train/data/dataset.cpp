#include "train/data/dataset.h"

#include <algorithm>
#include <functional>

#include "core/check.h"
#include "train/data/epoch_order.h"
#include "train/data/tokens.h"

namespace tapeformer {
namespace {

// Running text. Training draws windows from anywhere in it.
class TextDataset : public Dataset {
 public:
  TextDataset(std::string name, Tokens tokens, int64_t vocabulary, Windows windows, Need need)
      : name_(std::move(name)),
        tokens_(std::move(tokens)),
        vocabulary_(vocabulary),
        windows_(std::move(windows)) {
    const int64_t needed = need == Need::kFullWindow ? windows_.length : 2;
    if (tokens_.size() < needed) {
      refuse("{} has {} tokens, and needs at least {}. Add text{}", name_, tokens_.size(), needed,
             need == Need::kFullWindow ? ", lower model.context, or change data.validation_fraction"
                                       : "");
    }
  }

  // The last window may be short, but has two tokens at least.
  int64_t size() const override { return (tokens_.size() - 2) / windows_.stride + 1; }
  int64_t tokens() const override { return tokens_.size(); }
  double passes(double examples) const override {
    return examples * static_cast<double>(windows_.stride) / static_cast<double>(tokens_.size());
  }

  Example at(int64_t index) const override {
    return drawn(index, Random(0).fork("evaluation").fork(index));
  }
  Example drawn(int64_t index, Random random) const override {
    return window_at(index * windows_.stride, windows_.length, random);
  }

  std::vector<Example> draw(uint64_t seed, int64_t step, int64_t batch_size) const override {
    std::vector<Example> examples;
    for (int64_t row = 0; row < batch_size; ++row) {
      Random random = Random(seed).fork("batch").fork(step).fork(row);
      const int64_t length = windows_.draw_length ? windows_.draw_length(random) : windows_.length;
      const int64_t first = random.below(tokens_.size() - length + 1);
      examples.push_back(window_at(first, length, random));
    }
    return examples;
  }

 private:
  Example window_at(int64_t first, int64_t length, Random random) const {
    const Ids ids = tokens_.read(first, std::min(tokens_.size(), first + length));
    for (const int32_t id : ids) {
      if (id >= 0 && id < vocabulary_) continue;
      refuse(
          "the cached tokens of {} are damaged. Delete the token cache (data.cache_folder, by "
          "default ~/.cache/tapeformer)",
          name_);
    }
    return windows_.example(ids, random);
  }

  std::string name_;
  Tokens tokens_;
  int64_t vocabulary_;
  Windows windows_;
};

using ExampleIndices = EpochOrder::Indices;

// Cuts `examples` into consecutive batches, and shuffles those.
std::vector<ExampleIndices> shuffled_batches(const ExampleIndices& examples, Random& random,
                                             int64_t batch_size) {
  const int64_t size = std::ssize(examples);
  ExampleIndices starts;
  for (int64_t first = 0; first < size; first += batch_size) starts.push_back(first);
  random.shuffle(std::span(starts));
  std::vector<ExampleIndices> batches;
  batches.reserve(starts.size());
  for (const int64_t first : starts) {
    batches.emplace_back(examples.begin() + first,
                         examples.begin() + std::min(size, first + batch_size));
  }
  return batches;
}

// Each batch holds examples of like length, so little of it is padding.
class ListDataset : public Dataset {
 public:
  ListDataset(std::vector<Example> examples, bool keep_order)
      : examples_(std::move(examples)),
        order_(std::ssize(examples_), std::bind_front(&ListDataset::deal, this)) {
    if (!keep_order) std::ranges::stable_sort(examples_, {}, length_of);
  }

  int64_t size() const override { return std::ssize(examples_); }
  Example at(int64_t index) const override { return examples_[index]; }
  int64_t length(int64_t index) const override {
    return static_cast<int64_t>(length_of(examples_[index]));
  }

  std::vector<Example> draw(uint64_t seed, int64_t step, int64_t batch_size) const override {
    std::vector<Example> examples;
    examples.reserve(batch_size);
    for (const int64_t index : order_.batch(seed, step, batch_size)) examples.push_back(at(index));
    return examples;
  }
  EpochOrder* epoch_order() override { return &order_; }

 private:
  static size_t length_of(const Example& example) {
    size_t longest = std::max(example.tokens.size(), example.source.size());
    for (const Example& other : example.others)
      longest = std::max({longest, other.tokens.size(), other.source.size()});
    return longest;
  }

  // A few examples come twice, to fill the last batch.
  std::vector<ExampleIndices> deal(ExampleIndices order, Random random, int64_t batch_size) const {
    random.shuffle(std::span(order));
    for (int64_t i = 0; std::ssize(order) % batch_size != 0; ++i) order.push_back(order[i]);
    std::ranges::stable_sort(order, {}, [&](int64_t i) { return length_of(examples_[i]); });
    return shuffled_batches(order, random, batch_size);
  }

  std::vector<Example> examples_;
  mutable EpochOrder order_;
};

class Epochs : public Dataset {
 public:
  explicit Epochs(std::unique_ptr<Dataset> data)
      : data_(std::move(data)), order_(data_->size(), std::bind_front(&Epochs::deal, this)) {}

  int64_t size() const override { return data_->size(); }
  Example at(int64_t index) const override { return data_->at(index); }
  int64_t length(int64_t index) const override { return data_->length(index); }
  int64_t tokens() const override { return data_->tokens(); }

  std::vector<Example> draw(uint64_t seed, int64_t step, int64_t batch_size) const override {
    const Random random = order_.random(seed, step, batch_size);
    std::vector<Example> examples;
    for (const int64_t index : order_.batch(seed, step, batch_size))
      examples.push_back(data_->drawn(index, random.fork(index)));
    return examples;
  }
  EpochOrder* epoch_order() override { return &order_; }

 private:
  // Sorting by length saves padding. It is done within runs of batches, so that which examples meet
  // still changes from epoch to epoch.
  std::vector<ExampleIndices> deal(ExampleIndices order, Random random, int64_t batch_size) const {
    const int64_t run =
        std::clamp<int64_t>(order_.steps_per_epoch(batch_size) / 4, 1, 50) * batch_size;
    const int64_t count = std::ssize(order);
    random.shuffle(std::span(order));
    for (int64_t first = 0; first < count; first += run) {
      std::ranges::stable_sort(std::span(order).subspan(first, std::min(run, count - first)), {},
                               [&](int64_t index) { return length(index); });
    }
    return shuffled_batches(order, random, batch_size);
  }

  std::unique_ptr<Dataset> data_;
  mutable EpochOrder order_;
};

}  // namespace

int64_t Dataset::tokens() const {
  int64_t total = 0;
  for (int64_t i = 0; i < size(); ++i) {
    const Example example = at(i);
    total += std::ssize(example.tokens) + std::ssize(example.source);
    for (const Example& other : example.others)
      total += std::ssize(other.tokens) + std::ssize(other.source);
  }
  return total;
}

Example Dataset::spread(int64_t index, int64_t most) const {
  const double spacing = static_cast<double>(size()) / static_cast<double>(std::min(most, size()));
  return at(static_cast<int64_t>(static_cast<double>(index) * spacing));
}

std::unique_ptr<Dataset> text_dataset(const std::string& name, Tokens tokens, int64_t vocabulary,
                                      Windows windows, Need need) {
  return std::make_unique<TextDataset>(name, std::move(tokens), vocabulary, std::move(windows),
                                       need);
}

std::unique_ptr<Dataset> list_dataset(std::vector<Example> examples, bool keep_order) {
  return std::make_unique<ListDataset>(std::move(examples), keep_order);
}

std::unique_ptr<Dataset> in_epochs(std::unique_ptr<Dataset> data) {
  return std::make_unique<Epochs>(std::move(data));
}

}  // namespace tapeformer
