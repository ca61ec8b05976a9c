#include "train/data/batch.h"

#include <algorithm>

#include "autograd/ops.h"
#include "core/check.h"
#include "core/random.h"
#include "train/data/audio.h"

namespace tapeformer {
namespace {

// [examples, longest]
Ids padded_ids(std::span<const Example> examples, Ids Example::*field, int32_t filler) {
  size_t longest = 0;
  for (const Example& example : examples) longest = std::max(longest, (example.*field).size());
  Ids ids;
  for (const Example& example : examples) {
    ids.insert(ids.end(), (example.*field).begin(), (example.*field).end());
    ids.insert(ids.end(), longest - (example.*field).size(), filler);
  }
  return ids;
}

// The same as a tensor, which is undefined if every row is empty.
Tensor padded(std::span<const Example> examples, Ids Example::*field, int32_t filler) {
  const Ids ids = padded_ids(examples, field, filler);
  if (ids.empty()) return {};
  return Tensor::from_ints({std::ssize(examples), std::ssize(ids) / std::ssize(examples)}, ids);
}

template <typename Measure>
Tensor each(std::span<const Example> examples, const Measure& measure) {
  Ids values;
  for (const Example& example : examples) values.push_back(static_cast<int32_t>(measure(example)));
  return Tensor::from_ints({std::ssize(examples)}, values);
}

}  // namespace

// Any id will do as padding: the lengths hide it from every other token, and it is not scored.
Batch collate(std::span<const Example> examples) {
  Batch batch;
  Sequences& tokens = batch.input.tokens;
  tokens.ids = padded(examples, &Example::tokens, 0);
  tokens.lengths = each(examples, [](const Example& example) { return example.tokens.size(); });
  tokens.prefix_lengths = each(examples, [](const Example& example) { return example.prefix; });
  tokens.positions = padded(examples, &Example::positions, 0);
  tokens.span_positions = padded(examples, &Example::span_positions, 0);
  tokens.types = padded(examples, &Example::types, 0);
  batch.examples = examples;
  batch.input.source.ids = padded(examples, &Example::source, 0);
  batch.input.source.lengths = each(examples, source_length);
  std::vector<Var> features;
  for (const Example& example : examples) {
    // A clip that is too long has no features, and its task scores it apart.
    if (example.clip && !example.truncated) features.emplace_back(example.clip->features());
  }
  if (!features.empty()) batch.input.source.features = concat(features, 0).value();
  batch.targets = padded_ids(examples, &Example::targets, kNoTarget);
  return batch;
}

Batch Batch::other(size_t index) const {
  const auto others = std::make_shared<std::vector<Example>>();
  for (const Example& example : examples) {
    if (index >= example.others.size())
      refuse("a row has {} other examples, so none has the index {}", example.others.size(), index);
    others->push_back(example.others[index]);
  }
  const Batch padded = collate(*others);
  Batch batch = *this;
  batch.input.tokens = padded.input.tokens;
  batch.input.source = padded.input.source;
  batch.input.dropout_keys =
      dropout_keys_of_pass(input.dropout_keys, static_cast<int64_t>(index) + 1);
  batch.targets = padded.targets;
  batch.examples = *others;
  batch.storage = others;
  return batch;
}

Tensor dropout_keys_of_pass(const Tensor& keys, int64_t pass) {
  if (!keys || pass == 0) return keys;
  Ids changed;
  for (const int32_t key : keys.ints())
    changed.push_back(static_cast<int32_t>(Random(static_cast<uint32_t>(key)).fork(pass).bits()));
  return Tensor::from_ints(keys.shape(), changed);
}

int64_t row_length(const Example& example) {
  int64_t length = std::ssize(example.tokens) + source_length(example);
  for (const Example& other : example.others)
    length += std::ssize(other.tokens) + source_length(other);
  return length;
}

int64_t source_length(const Example& example) {
  return example.clip ? example.clip->positions : std::ssize(example.source);
}

Ids joined(std::initializer_list<Ids> parts) {
  Ids all;
  for (const Ids& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

int64_t count_targets(std::span<const Example> examples) {
  int64_t count = 0;
  for (const Example& example : examples) {
    count += std::ssize(example.targets) - std::ranges::count(example.targets, kNoTarget);
  }
  return count;
}

}  // namespace tapeformer
