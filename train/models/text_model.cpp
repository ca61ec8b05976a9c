#include "train/models/text_model.h"

#include <algorithm>
#include <cmath>

#include "autograd/tape.h"
#include "core/check.h"
#include "train/data/batch.h"
#include "train/io/progress.h"
#include "train/io/text.h"

namespace tapeformer {
namespace {

// Where two logits are nearly equal, bf16's rounding can choose the other token, and all the text
// after it would then differ from other tools'.
DType writing_precision(const Config& config) {
  const DType fastest = prepare_device(config);
  return config.train.precision == PrecisionChoice::kAuto ? DType::kF32 : fastest;
}

}  // namespace

TextModel::TextModel(const StoredModel& stored)
    : config_(stored.config()),
      task_(stored.task()),
      model_(stored.load()),
      precision_(writing_precision(config_)) {}

void TextModel::sample(const std::string& prompt, int64_t tokens, const SamplingOptions& options,
                       Random random, const std::function<void(const std::string&)>& write) const {
  const Precision precision(precision_);
  const Tokenizer& tokenizer = task_->tokenizer();
  const Ids ids = tokenizer.encode(prompt);
  TextStream stream(tokenizer, task_->answers() ? Ids() : ids);
  task_->write(
      *model_, ids, tokens,
      [&](std::span<const float> logits) { return sample_token(logits, options, random); },
      [&](int32_t token) { write(stream.feed(token)); });
  write(stream.finish());
}

std::vector<std::vector<Candidate>> TextModel::fill(const std::string& prompt,
                                                    int64_t count) const {
  const Precision precision(precision_);
  return task_->fill(*model_, prompt, count);
}

Ids TextModel::encode_line(const std::vector<std::string>& lines, size_t index,
                           int64_t room) const {
  Ids ids;
  try {
    ids = task_->tokenizer().encode(lines[index]);
  } catch (const InputError& error) {
    refuse("line {}: {}", index + 1, error.what());
  }
  if (std::ssize(ids) > room) {
    note(fmt::format("line {} has {} tokens, and is cropped to the {} that model.context allows",
                     index + 1, ids.size(), room));
    ids.resize(room);
  }
  return ids;
}

std::vector<std::string> TextModel::translate(const std::vector<std::string>& lines,
                                              int64_t beams) const {
  if (!task_->answers()) {
    refuse("translate needs a model trained with objective.kind: pairs, and this one has {}",
           task_kind(config_).name);
  }
  const Precision precision(precision_);
  // In one stack the answer shares the context with its prompt.
  const int64_t context = config_.model.context;
  const Prompt frame = task_->prompt({});
  const int64_t room =
      context - (frame.source.empty() ? std::ssize(frame.tokens) + 1 : std::ssize(frame.source));
  std::map<size_t, std::vector<std::pair<size_t, Prompt>>> by_length;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].find_first_not_of(" \t") == std::string::npos) continue;
    const Ids ids = encode_line(lines, i, room);
    by_length[ids.size()].emplace_back(i, task_->prompt(ids));
  }
  const size_t batch_size = std::max<int64_t>(1, 128 / beams);
  std::vector<std::string> results(lines.size());
  size_t done = 0;
  for (const auto& [length, group] : by_length) {
    for (size_t first = 0; first < group.size(); first += batch_size) {
      std::vector<Prompt> prompts;
      for (size_t i = first; i < std::min(group.size(), first + batch_size); ++i) {
        prompts.push_back(group[i].second);
      }
      const std::vector<Ids> answers =
          beam_search(*model_, prompts, {beams, task_->special().end, context});
      for (size_t i = 0; i < answers.size(); ++i) {
        std::string& line = results[group[first + i].first] = task_->tokenizer().decode(answers[i]);
        std::ranges::replace_if(
            line, [](char c) { return c == '\n' || c == '\r'; }, ' ');
      }
      show_status(fmt::format("translated {}/{} lines", done += answers.size(), lines.size()));
    }
  }
  return results;
}

Tensor TextModel::embed(const std::vector<std::string>& lines) const {
  const Precision precision(precision_);
  const int64_t width = config_.model.width;
  const int64_t room = config_.model.context - std::ssize(task_->framed({}));
  Tensor vectors = Tensor::zeros({std::ssize(lines), width});
  for (size_t i = 0; i < lines.size(); ++i) {
    const Ids ids = encode_line(lines, i, room);
    if (ids.empty()) continue;
    Example example{.tokens = task_->framed(ids)};
    example.prefix = static_cast<int32_t>(example.tokens.size());
    const Var pooled = mean(model_->encode(collate(std::span(&example, 1)).input.tokens), 1);
    std::ranges::copy(pooled.value().floats(), vectors.mutable_floats().subspan(i * width).begin());
    show_status(fmt::format("embedded {}/{} lines", i + 1, lines.size()));
  }
  return vectors;
}

}  // namespace tapeformer
