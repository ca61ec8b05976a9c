#include "train/data/dataset.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"

namespace tapeformer {
namespace {

// Running text. Training draws windows from anywhere in it.
class TextDataset : public Dataset {
 public:
  TextDataset(std::string name, Tokens tokens, Windows windows, Need need)
      : name_(std::move(name)), tokens_(std::move(tokens)), windows_(std::move(windows)) {
    const int64_t needed = need == Need::kFullWindow ? windows_.length : 2;
    if (tokens_.size() < needed) {
      refuse("{} has {} tokens, and needs at least {}. Add text{}", name_, tokens_.size(), needed,
             need == Need::kFullWindow ? ", lower model.context, or change data.validation_fraction"
                                       : "");
    }
  }

  // The last window may be short, but has two tokens at least.
  int64_t size() const override { return (tokens_.size() - 2) / windows_.stride + 1; }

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
      const int64_t length = windows_.draw_length(random);
      const int64_t first = random.below(tokens_.size() - length + 1);
      examples.push_back(window_at(first, length, random));
    }
    return examples;
  }

 private:
  Example window_at(int64_t first, int64_t length, Random random) const {
    const Ids ids = tokens_.read(first, std::min(tokens_.size(), first + length));
    for (const int32_t id : ids) {
      if (id >= 0 && id < windows_.vocabulary) continue;
      refuse(
          "the cached tokens of {} are damaged. Delete the token cache (data.cache_folder, by "
          "default ~/.cache/tapeformer)",
          name_);
    }
    return windows_.example(ids, random);
  }

  std::string name_;
  Tokens tokens_;
  Windows windows_;
};

// Each batch holds examples of like length, so little of it is padding.
class ListDataset : public Dataset {
 public:
  ListDataset(std::vector<Example> examples, bool keep_order) : examples_(std::move(examples)) {
    if (!keep_order) std::ranges::stable_sort(examples_, {}, length_of);
  }

  int64_t size() const override { return std::ssize(examples_); }
  Example at(int64_t index) const override { return examples_[index]; }
  int64_t length(int64_t index) const override {
    return static_cast<int64_t>(length_of(examples_[index]));
  }

  std::vector<Example> draw(uint64_t seed, int64_t step, int64_t batch_size) const override {
    const int64_t batches = (size() + batch_size - 1) / batch_size;
    const std::tuple epoch(seed, (step - 1) / batches, batch_size);
    if (epoch != planned_ || order_.empty()) {
      planned_ = epoch;
      plan(Random(seed).fork("epoch").fork((step - 1) / batches), batches, batch_size);
    }
    std::vector<Example> examples;
    examples.reserve(batch_size);
    const int64_t first = batch_order_[(step - 1) % batches] * batch_size;
    for (int64_t row = 0; row < batch_size; ++row) examples.push_back(at(order_[first + row]));
    return examples;
  }

 private:
  static size_t length_of(const Example& example) {
    size_t longest = std::max(example.tokens.size(), example.source.size());
    for (const Ids& other : example.others) longest = std::max(longest, other.size());
    return longest;
  }

  // A few examples come twice, to fill the last batch.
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

class Epochs : public Dataset {
 public:
  explicit Epochs(std::unique_ptr<Dataset> data) : data_(std::move(data)) {}

  int64_t size() const override { return data_->size(); }
  Example at(int64_t index) const override { return data_->at(index); }
  int64_t length(int64_t index) const override { return data_->length(index); }

  std::vector<Example> draw(uint64_t seed, int64_t step, int64_t batch_size) const override {
    const int64_t batches = steps_per_epoch(*this, batch_size);
    const int64_t epoch = (step - 1) / batches;
    const Random random = Random(seed).fork("epoch").fork(epoch);
    if (planned_ != std::tuple(seed, epoch, batch_size)) plan(random, batches, batch_size);
    planned_ = {seed, epoch, batch_size};
    const int64_t first = batch_order_[(step - 1) % batches] * batch_size;
    std::vector<Example> examples;
    for (int64_t i = first; i < std::min(size(), first + batch_size); ++i)
      examples.push_back(data_->drawn(order_[i], random.fork(order_[i])));
    return examples;
  }

 private:
  // Sorting by length saves padding. It is done within runs of batches, so that which examples meet
  // still changes from epoch to epoch.
  void plan(Random random, int64_t batches, int64_t batch_size) const {
    const int64_t run = std::clamp<int64_t>(batches / 4, 1, 50) * batch_size;
    order_.resize(size());
    std::iota(order_.begin(), order_.end(), 0);
    random.shuffle(std::span(order_));
    for (int64_t first = 0; first < size(); first += run) {
      std::ranges::stable_sort(std::span(order_).subspan(first, std::min(run, size() - first)), {},
                               [&](int64_t index) { return length(index); });
    }
    batch_order_.resize(batches);
    std::iota(batch_order_.begin(), batch_order_.end(), 0);
    random.shuffle(std::span(batch_order_));
  }

  std::unique_ptr<Dataset> data_;
  mutable std::tuple<uint64_t, int64_t, int64_t> planned_;  // the seed, epoch and batch size
  mutable std::vector<int64_t> order_, batch_order_;
};

}  // namespace

Example Dataset::spread(int64_t index, int64_t most) const {
  const double spacing = static_cast<double>(size()) / static_cast<double>(std::min(most, size()));
  return at(static_cast<int64_t>(static_cast<double>(index) * spacing));
}

std::unique_ptr<Dataset> text_dataset(const std::string& name, Tokens tokens, Windows windows,
                                      Need need) {
  return std::make_unique<TextDataset>(name, std::move(tokens), std::move(windows), need);
}

std::unique_ptr<Dataset> list_dataset(std::vector<Example> examples, bool keep_order) {
  return std::make_unique<ListDataset>(std::move(examples), keep_order);
}

std::unique_ptr<Dataset> in_epochs(std::unique_ptr<Dataset> data) {
  return std::make_unique<Epochs>(std::move(data));
}

}  // namespace tapeformer
