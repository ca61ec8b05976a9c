#include "train/data/example_source.h"

#include <algorithm>

#include "core/check.h"

namespace tapeformer {

std::string fault_of(const Example& example, const ModelConfig& model, int64_t vocabulary) {
  const auto within = [](const Ids& ids, int64_t least, int64_t bound) {
    return std::ranges::all_of(ids, [&](int32_t id) { return id >= least && id < bound; });
  };
  const int64_t length = std::ssize(example.tokens);
  if (length == 0 || std::ssize(example.targets) != length)
    return "it needs tokens, and one target for each";
  if (length > model.context || std::ssize(example.source) > model.source_context())
    return fmt::format("it is longer than model.context ({})", model.context);
  if (example.source.empty() == (model.family == Family::kEncoderDecoder))
    return "it needs a source if the model is an encoder-decoder, and otherwise none";
  if (!within(example.tokens, 0, vocabulary) || !within(example.source, 0, vocabulary) ||
      !within(example.targets, kNoTarget, vocabulary))
    return fmt::format("it has an id outside the vocabulary of {}", vocabulary);
  for (const Ids* places : {&example.positions, &example.span_positions}) {
    if (std::ssize(*places) != (model.span_positions ? length : 0) ||
        !within(*places, 0, model.context))
      return "it needs both positions for each token under model.span_positions, and otherwise "
             "neither";
  }
  return example.prefix < 0 || example.prefix > length ? "its prefix is not within its tokens" : "";
}

ExampleSource::ExampleSource(std::vector<Example> examples, int64_t least_vocabulary)
    : examples_(std::move(examples)) {
  constexpr int64_t kLargestVocabulary = 1 << 24;
  stats_ = {.units = std::ssize(examples_), .id_bound = std::max<int64_t>(1, least_vocabulary)};
  for (const Example& example : examples_) {
    for (const Ids& ids : {example.tokens, example.targets, example.source, example.positions,
                           example.span_positions, Ids{example.prefix}}) {
      stats_.fingerprint = checksum(bytes_of(std::span(ids)),
                                    checksum(bytes_of_number(ids.size()), stats_.fingerprint));
    }
    for (const auto& [name, values] : example.values)
      stats_.fingerprint =
          checksum(bytes_of(std::span(values)), checksum(name, stats_.fingerprint));
    for (const Example& other : example.others) {
      const Ids ids = joined({other.tokens, other.targets, other.source});
      stats_.fingerprint = checksum(bytes_of(std::span(ids)), stats_.fingerprint);
    }
    for (const int64_t id : joined({example.tokens, example.targets, example.source})) {
      if (least_vocabulary == 0 && id < kLargestVocabulary)
        stats_.id_bound = std::max(stats_.id_bound, id + 1);
    }
  }
}

Tokenizer ExampleSource::learn_bpe(int64_t /*end*/, int64_t /*size*/,
                                   BpePattern /*pattern*/) const {
  refuse(
      "examples hold ids, and no text to learn a BPE from. Set data.tokenizer to the "
      "tokenizer.json "
      "that made them, or to char to work from ids");
}

std::unique_ptr<Dataset> ExampleSource::dataset(const std::string& name,
                                                const ModelConfig& model) const {
  for (size_t i = 0; i < examples_.size(); ++i) {
    std::string fault = fault_of(examples_[i], model, *model.vocab_size);
    for (const Example& other : examples_[i].others)
      fault = fault.empty() ? fault_of(other, model, *model.vocab_size) : fault;
    if (!fault.empty()) refuse("{}[{}]: {}", name, i, fault);
  }
  return list_dataset(examples_);
}

Corpus corpus_of(const std::vector<Example>& training, const std::vector<Example>& validation,
                 int64_t least_vocabulary) {
  const auto split = [&](const char* name, const std::vector<Example>& examples) {
    if (examples.empty()) refuse("{} is empty. Training needs examples of both kinds", name);
    return Split{name, std::make_shared<ExampleSource>(examples, least_vocabulary), 0,
                 std::ssize(examples)};
  };
  return {split("examples", training), split("validation_examples", validation)};
}

}  // namespace tapeformer
