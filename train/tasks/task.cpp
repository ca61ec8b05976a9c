#include "train/tasks/task.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "train/data/example_source.h"
#include "train/data/mixture.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/tasks/own_rows.h"
#include "train/tasks/row_task.h"
#include "train/tokenizers/bare_ids.h"

namespace tapeformer {
namespace {

// A prompt gets the tokens that its tokenizer puts around a text, such as Llama's start token, so
// training must show them too.
Ids between_documents(const TaskSetup& setup, bool windows_are_framed) {
  Ids end = setup.special.end != SpecialTokens::kAbsent ? Ids{setup.special.end} : Ids();
  if (windows_are_framed || setup.config.data.format_1_tokens) return end;
  const TokenizerTables& tables = setup.tokenizer.tables();
  return joined({tables.after, tables.after == end ? Ids() : end,
                 tables.before == end ? Ids() : tables.before});
}

// Refuses an example that the model cannot read.
void check_example(const TaskSetup& setup, const Example& example) {
  const auto check_one = [&](const Example& sequence) {
    const std::string fault = fault_of(sequence, setup.config.model, setup.tokenizer.size());
    if (!fault.empty())
      refuse("objective.kind: {} made an example that is wrong: {}", setup.kind->name, fault);
  };
  check_one(example);
  std::ranges::for_each(example.others, check_one);
}

// Calls use(batch) on a batch that is a whole step.
template <typename Use>
auto as_a_step(const Task& task, const Transformer& model, const Batch& batch, const Use& use) {
  const NoTape no_tape;
  Step step{.examples = {batch.examples.begin(), batch.examples.end()}};
  const auto whole = [&] {
    Batch own = collate(step.examples);
    own.input.hooks = batch.input.hooks;
    own.initial = batch.initial;
    own.model_of = batch.model_of;
    own.step = &step;
    return own;
  };
  step.gather = [&](const std::function<Tensor(const Batch&)>& part) { return part(whole()); };
  task.prepare_step(model, step);
  return use(whole());
}

}  // namespace

Task::Task(const TaskSetup& setup) : setup_(std::make_shared<TaskSetup>(setup)) {
  if (setup.kind->base.empty()) return;
  TaskSetup of_base = setup;
  of_base.kind = find_task_kind(setup.kind->base);
  base_ = of_base.kind->make(of_base);
}

const Task& Task::base() const {
  check(base_ != nullptr, "objective.kind: {} needs a base, for what it does not override",
        setup_->kind->name);
  return *base_;
}

int64_t Task::example_length() const { return setup_->config.example_length(); }

const ModelConfig& Task::model_config() const { return setup_->config.model; }
const std::string& Task::base_name() const { return setup_->kind->base; }
const Tokenizer& Task::tokenizer() const { return setup_->tokenizer; }
const SpecialTokens& Task::special() const { return setup_->special; }

const OwnKeys& Task::keys_with(const std::string& name) const {
  const std::lock_guard lock(setup_->shared->mutex);
  setup_->shared->keys_read.insert(name);
  return setup_->shared->keys;
}

const std::string& Task::choice(const std::string& name,
                                const std::vector<std::string>& choices) const {
  const auto& value = key<std::string>(name);
  if (std::ranges::count(choices, value) > 0) return value;
  setup_->config.refuse_keys(
      {"objective." + name},
      fmt::format("objective.{}: expected one of {}, but found '{}'.{}", name,
                  fmt::join(choices, ", "), printable(value), suggestion(value, choices)));
}

void Task::require(const std::string& name, bool is_valid, const std::string& rule) const {
  if (!is_valid)
    setup_->config.refuse_keys({"objective." + name}, fmt::format("objective.{} {}", name, rule));
}

LossOptions Task::loss_options() const {
  return {static_cast<float>(key<double>("label_smoothing")),
          static_cast<float>(key<double>("z_loss"))};
}

// ---- Examples

Ids Task::encode(const std::string& text) const { return tokenizer().encode(text); }

Ids Task::framed(const Ids& text) const {
  const bool has_two_stacks = model_config().family == Family::kEncoderDecoder;
  return has_two_stacks ? joined({special().opening, text, {special().end}})
                        : tokenizer().framed(text);
}

Example Task::answer(const Field& prompt, const Field& text) const {
  return answer(RowFields{{"prompt", prompt}}, text);
}

Example Task::answer(const RowFields& row, const Field& text) const {
  Row whole = prompt_row(row);
  whole.values["completion"] = value_of_field(text);
  return dynamic_cast<const StandardTask&>(base()).lay_out_answer(whole);
}

Example Task::question(const RowFields& row) const {
  if (!row.contains("prompt")) refuse("a question needs a row with a prompt");
  const Prompt prompt = dynamic_cast<const StandardTask&>(base()).lay_out_question(prompt_row(row));
  return {.tokens = prompt.tokens,
          .targets = Ids(prompt.tokens.size(), kNoTarget),
          .source = prompt.source,
          .prefix = static_cast<int32_t>(prompt.tokens.size()),
          .fields = std::make_shared<RowFields>(row)};
}

std::unique_ptr<Dataset> Task::dataset(const Split& split, Need need) const {
  const Config& config = setup_->config;
  if (const auto* own = dynamic_cast<const ExampleSource*>(split.source.get()))
    return own->dataset(split.name, config.model);
  if (with_tokens_for(config, tokenizer()).size() != tokenizer().size())
    refuse("this model's tokenizer lacks the special tokens of objective.kind: {}",
           setup_->kind->name);
  if (split.parts.empty()) return examples_of(split, need);
  std::vector<Mixture::Part> parts;
  for (const auto& [name, share, begin, end] : split.parts) {
    const Split own{fmt::format("the part of {} that is from {}", split.name, name), split.source,
                    begin, end};
    parts.push_back({name, share, examples_of(own, share > 0 ? need : Need::kAnyTarget)});
  }
  return std::make_unique<Mixture>(std::move(parts));
}

std::unique_ptr<Dataset> Task::examples_of(const Split& split, Need need) const {
  check(!setup_->kind->has_columns(),
        "objective.kind: {} has columns, so it must override examples_of", setup_->kind->name);
  return base().examples_of(split, need);
}

std::unique_ptr<Dataset> Task::windows_of(const Split& split, Need need, Windows windows) const {
  const auto* text = dynamic_cast<const RunningText*>(split.source.get());
  check(text != nullptr, "objective.kind: {} reads rows, and so has no windows",
        setup_->kind->name);
  check(windows.length >= 2 && windows.stride >= 1 && windows.example,
        "windows need a length of 2 or more, a stride, and a function that makes their examples");
  windows.example = [self = shared_from_this(), make = windows.example](const Ids& ids,
                                                                        Random random) {
    Example example = make(ids, random);
    check_example(self->setup(), example);
    return example;
  };
  const Ids between = between_documents(*setup_, windows.are_framed);
  return text_dataset(split.name, text->tokens(split, tokenizer(), between), tokenizer().size(),
                      std::move(windows), need);
}

std::unique_ptr<Dataset> Task::rows_of(
    const Split& split,
    const std::function<std::optional<Example>(const RowFields&)>& example) const {
  check(setup_->kind->has_columns(), "objective.kind: {} must name its columns to read rows",
        setup_->kind->name);
  const auto is_too_long = [&](const Example& sequence) {
    return std::ssize(sequence.tokens) > example_length() ||
           std::ssize(sequence.source) > setup_->config.source_length();
  };
  std::vector<Example> examples;
  int64_t too_long = 0, skipped = 0;
  for_rows(split, [&](const Row& row, int64_t number) {
    std::optional<Example> made = example(fields_of(row));
    if (!made) {
      ++skipped;
    } else if (is_too_long(*made) || std::ranges::any_of(made->others, is_too_long)) {
      ++too_long;
    } else {
      check_example(*setup_, *made);
      examples.emplace_back(*std::move(made)).row = number;
    }
  });
  if (skipped > 0)
    note(fmt::format("the objective skipped {} of {}", counted(skipped, "row"), split.name));
  if (too_long > 0) {
    note(fmt::format("left out {} of {} that did not fit model.context ({})",
                     counted(too_long, "row"), split.name, example_length()));
  }
  return dataset_of_rows(split, std::move(examples));
}

std::string Task::show(const Example& example) const {
  std::string text = base().show(example);
  if (!setup_->kind->has_columns()) return text;  // the base has made any others, and shows them
  for (const Example& other : example.others) text += " | " + base().show(other);
  return text;
}

// ---- The loss

void Task::prepare_step(const Transformer& model, Step& step) const {
  base().prepare_step(model, step);
}

double Task::divisor(std::span<const Example> examples) const { return base().divisor(examples); }

// It computes nothing yet, so `score` learns for free that the loss is not overridden.
Loss Task::loss(const Transformer& model, const Batch& batch) const {
  Loss loss(Loss::Deferred([this, &model, batch](std::optional<float> weight, Means& metrics) {
    return base().loss(model, batch).finish_(weight, metrics);
  }));
  loss.is_of_base_ = true;
  return loss;
}

void Task::stop_run(const std::string& reason, int64_t steps_in_a_row) const {
  if (is_blank(reason) || steps_in_a_row < 1)
    refuse("to stop a run, give a reason, and 1 or more steps in a row");
  const std::lock_guard lock(setup_->shared->mutex);
  setup_->shared->stop = {printable(reason), steps_in_a_row};
}

bool Task::is_in_a_run() const { return setup_->shared->is_in_a_run; }

void refuse_unread_keys(const Task& task, const Transformer& model, const Batch& batch) {
  // A key may also name a model, which is better refused before the run has a folder.
  const auto is_path = [](const OwnKey& key) {
    return std::holds_alternative<std::filesystem::path>(key.default_value);
  };
  if (unread_keys(task).empty() && std::ranges::none_of(task.setup().kind->keys, is_path)) return;
  as_a_step(task, model, batch, [&](const Batch& whole) { task.loss(model, whole).value(); });
  const std::vector<std::string> unread = unread_keys(task);
  if (unread.empty()) return;
  task.setup().config.refuse_keys(
      unread, fmt::format("objective.kind: {} never reads {}, which would have no effect. Remove "
                          "the setting, or read it in the objective",
                          task.setup().kind->name, fmt::join(unread, " or ")));
}

// ---- Metrics

Score Task::score(const Transformer& model, const Batch& batch) const {
  Score score = base().score(model, batch);
  score.loss_of = setup_->kind->base;
  as_a_step(*this, model, batch, [&](const Batch& whole) {
    const Loss own = loss(model, whole);
    if (own.is_of_base_) return;
    const Loss::Result result = own.value();
    for (const Means& means : {whole.step->metrics, result.metrics}) {
      for (const auto& [name, mean] : means) score.metrics[name] = mean;
    }
    score.metrics[kObjectiveMetric] = {result.sum.item(), divisor(whole.examples)};
  });
  return score;
}

Score Task::score_own_loss(const Transformer& model, const Batch& batch) const {
  return as_a_step(*this, model, batch, [&](const Batch& whole) {
    const Loss::Result result = loss(model, whole).value();
    Score score{.loss = {result.sum.item(), divisor(whole.examples)}, .metrics = result.metrics};
    score.metrics.insert(whole.step->metrics.begin(), whole.step->metrics.end());
    return score;
  });
}

Score Task::score_tokens(const Transformer& model, const Batch& batch, const TokenLoss& own) const {
  const TokenPredictions predicted = predict_tokens(model, batch, own);
  Score score{.loss = {predicted.nats, static_cast<double>(count_targets(batch.examples))},
              .loss_of = setup_->kind->base};
  const bool has_text = !has_bare_ids(tokenizer());
  auto guess = predicted.likeliest.begin();
  for (const Example& example : batch.examples) {
    RunningMean right;
    for (const int32_t target : example.targets) {
      if (target == kNoTarget) continue;
      right += {*guess++ == target ? 1.0 : 0.0, 1};
      if (has_text && !tokenizer().is_special(target))
        score.bytes += static_cast<double>(tokenizer().bytes_of(target).size());
    }
    score.metrics["accuracy"] += right;
    // If every token is the likeliest after the right ones before it, greedy decoding gives them
    // all.
    const bool is_exact = right.total == right.count && !example.truncated;
    if (prompting().answers()) score.metrics["exact_match"] += {is_exact ? 1.0 : 0.0, 1};
  }
  for (const auto& [name, mean] : predicted.metrics) score.metrics[name] = mean;
  return score;
}

void Task::finalize_metrics(Score& score) const {
  if (score.loss_of == setup_->kind->base) base().finalize_metrics(score);
}

std::optional<double> Task::baseline_loss(const Dataset& training, const Dataset& validation,
                                          const Score& score) const {
  if (score.loss_of != setup_->kind->base) return std::nullopt;
  return base().baseline_loss(training, validation, score);
}

}  // namespace tapeformer
