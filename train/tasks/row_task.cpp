#include "train/tasks/row_task.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "autograd/tape.h"
#include "nn/inputs.h"
#include "train/io/progress.h"
#include "train/tasks/labels.h"
#include "train/tasks/metrics.h"

namespace tapeformer {

void RowTask::refuse_to_write() const {
  check_reads_text(config_.model);
  refuse("this model was trained with objective.kind: {}, and gives no tokens. Use {}",
         task_kind(config_).name, config_.model.is_embedder() ? "embed" : "predict");
}

void RowTask::finalize_metrics(Score& score) const {
  finalize_classes(score.metrics);
  for (const char* name : {"accuracy", "f1", "spearman", "wer"}) {
    if (score.metrics.contains(name)) score.main_metric = name;
  }
}

void SetTask::finalize_metrics(Score& score) const {
  add_micro_means(score.metrics);
  RowTask::finalize_metrics(score);
}

Example RowTask::input_of(int64_t limit, Ids first, std::optional<Ids> second) const {
  const int64_t frame = std::ssize(second ? tokenizer_.framed({}, {}).ids : tokenizer_.framed({}));
  Example example{.truncated = tokenizer_.crop(first, second ? &*second : nullptr, limit - frame)};
  example.tokens = second ? tokenizer_.framed(first, *second).ids : tokenizer_.framed(first);
  if (second) example.types = tokenizer_.framed(first, *second).types;
  if (example.tokens.empty()) example.tokens = prompt({}).tokens;
  example.types.resize(config_.model.token_types > 1 ? example.tokens.size() : 0);
  example.targets.assign(example.tokens.size(), kNoTarget);
  return example;
}

Example RowTask::input_of_row(int64_t limit, const Row& row,
                              const Tokenizer::Encode& encode) const {
  return input_to_classify(
      limit, encode(row.text("text")),
      row.values.contains("pair") ? std::optional(encode(row.text("pair"))) : std::nullopt);
}

Example RowTask::input_to_classify(int64_t limit, Ids first, std::optional<Ids> second) const {
  Example example = input_of(limit, std::move(first), std::move(second));
  // A published decoder's classifier reads the last token that is not its padding.
  const auto padding = tokenizer_.roles().find("classifier_pad");
  if (config_.model.pooling != Pooling::kLast || padding == tokenizer_.roles().end())
    return example;
  while (example.tokens.size() > 1 &&
         std::ranges::count(padding->second, example.tokens.back()) > 0) {
    example.tokens.pop_back();
    example.targets.pop_back();
  }
  return example;
}

std::vector<OrderedJson> RowTask::classify_rows(
    const Transformer& model, std::span<const Row> rows,
    const std::function<OrderedJson(std::span<const float>)>& result_of) const {
  const Tokenizer::Encode encode = tokenizer_.encoder();
  std::vector<Example> examples;
  for_rows(rows, [&](const Row& row, int64_t /*number*/) {
    examples.push_back(input_of_row(config_.row_limit(), row, encode));
  });
  std::vector<OrderedJson> results(rows.size());
  for_outputs(model, examples, [&](size_t index, std::span<const float> logits) {
    results[index] = result_of(logits);
    mark_if_truncated(results[index], examples[index].truncated);
  });
  return results;
}

void RowTask::note_truncated(std::span<const Example> examples, const Split& split) {
  if (const int64_t count = std::ranges::count(examples, true, &Example::truncated); count > 0)
    note(fmt::format("cropped {} in {} to model.context", counted(count, "row"), split.name));
}

int32_t RowTask::likeliest_label(std::span<const float> logits, int32_t wanted) {
  int32_t best = wanted;
  for (int32_t i = 0; i < std::ssize(logits); ++i) {
    if (i != wanted && (best == wanted ? !(logits[i] < logits[best]) : logits[i] > logits[best]))
      best = i;
  }
  return best;
}

void for_rows(std::span<const Row> rows, const std::function<void(const Row&, int64_t)>& visit) {
  for (const Row& row : rows) {
    check_for_stop();
    try {
      visit(row, &row - rows.data());
    } catch (const InputError& error) {
      if (std::string_view(error.what()).starts_with(row.place)) throw;
      row.reject(error.what());
    }
  }
}

std::unique_ptr<Dataset> dataset_of_rows(const Split& split, std::vector<Example> examples,
                                         bool keep_order) {
  if (examples.empty()) {
    refuse(
        "{} has {}, and none to learn from. Add rows, raise model.context, or change "
        "data.validation_fraction",
        split.name, counted(split.end - split.begin, "row"));
  }
  return list_dataset(std::move(examples), keep_order);
}

void for_outputs(const Transformer& model, const std::vector<Example>& examples,
                 const VisitOutputs& visit) {
  for_outputs([&](const ModelInput& input) { return model(input); }, examples, visit);
}

void for_outputs(const std::function<Var(const ModelInput&)>& model,
                 const std::vector<Example>& examples, const VisitOutputs& visit) {
  constexpr size_t kTokensPerBatch = 1024;
  const NoTape no_tape;
  std::vector<size_t> order(examples.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) { return examples[i].tokens.size(); });
  std::vector<Example> batch;
  for (size_t done = 0; done < order.size();) {
    const size_t length = batch.emplace_back(examples[order[done++]]).tokens.size();
    if (done < order.size() && batch.size() * length < kTokensPerBatch) continue;
    const Tensor outputs = model(collate(batch).input).value();
    const size_t each = outputs.floats().size() / batch.size();
    for (size_t i = 0; i < batch.size(); ++i)
      visit(order[done - batch.size() + i], outputs.floats().subspan(i * each, each));
    batch.clear();
    check_for_stop();
    show_status(fmt::format("read {}/{}", done, order.size()));
  }
}

std::vector<Example> every_example(const Dataset& data) {
  std::vector<Example> examples;
  examples.reserve(data.size());
  for (int64_t i = 0; i < data.size(); ++i) examples.push_back(data.at(i));
  return examples;
}

Var sigmoid_losses(const Var& logits, const Var& wanted) {
  return softplus(logits) - wanted * logits;
}

Json worst_mistakes(const Score& score, const Dataset& data, const Split& split,
                    const std::function<Json(const RowResult&, const Example&)>& describe) {
  constexpr size_t kMostMistakes = 25;
  std::multimap<float, int64_t, std::greater<>> worst;
  for (int64_t i = 0; i < std::ssize(score.outcomes); ++i) worst.emplace(score.outcomes[i].loss, i);
  Json mistakes = Json::array();
  for (const auto& [loss, i] : worst) {
    if (mistakes.size() == kMostMistakes) break;
    const Example example = data.spread(i, std::ssize(score.outcomes));
    Json mistake = describe(score.outcomes[i], example);
    if (mistake.is_null()) continue;
    const Row& row = RowSource::of(split)[example.row];
    mistake.update({{"place", valid_utf8(std::filesystem::path(row.place).filename().string())},
                    {"text", row.text("text")},
                    {"pair", row.text("pair")},
                    {"loss", loss}});
    mistakes.push_back(std::move(mistake));
  }
  return mistakes;
}

// Beside a query, "text" is the second text.
Column text_column(const DataConfig& data) {
  return {.role = "text",
          .key = "data.text_field",
          .named = data.text_field,
          .usual = {{"query", "sentence1", "text1", "text_a", "sentence_a", "question1", "premise",
                     "question", "anchor", "claim", "prompt", "first text"},
                    {"text", "sentence"}}};
}

Column pair_column(const DataConfig& data, Column::Need need) {
  return {.role = "pair",
          .key = "data.pair_field",
          .named = names_in(data.pair_field),
          .usual = {{"text_pair", "pair", "sentence2", "text2", "text_b", "sentence_b", "question2",
                     "hypothesis", "passage", "document", "positive", "second text"}},
          .need = need,
          .after_question = {"text", "sentence", "answer", "response", "context", "doc", "evidence",
                             "candidate", "paragraph"}};
}

Column label_column(const DataConfig& data, Column::Need need) {
  return {.role = "label",
          .key = "data.label_field",
          .named = data.label_field,
          .usual = {{"label", "labels", "score"},
                    {"similarity", "similarity_score", "relatedness_score", "relevance",
                     "gold_label", "is_duplicate"}},
          .need = need,
          .repeats = true};
}

void adopt_roles(Config& config, const Corpus& corpus) {
  Roles roles = corpus.training.source->roles();
  roles.insert(config.data.roles.extract(kClassNameRole));  // which describes the model's classes
  config.data.roles = std::move(roles);
}

std::vector<std::string> padding_token(const Config& config) {
  if (config.model.family == Family::kEncoder) return {};
  return {SpecialTokens::kEnd};
}

double label_baseline_loss(const Dataset& training, const Dataset& validation, int64_t labels,
                           int64_t most) {
  std::vector<double> counts(labels);
  for (int64_t i = 0; i < training.size(); ++i) {
    for (const int32_t target : training.at(i).targets) {
      if (target != kNoTarget) ++counts[target];
    }
  }
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  RunningMean loss;
  for (int64_t i = 0; i < std::min(most, validation.size()); ++i) {
    for (const int32_t target : validation.spread(i, most).targets) {
      if (target != kNoTarget) loss += {std::log(total / std::max(1.0, counts[target])), 1};
    }
  }
  return loss.value();
}

double hash_of_text(const std::string& text) {
  return static_cast<double>(std::hash<std::string>()(comparable(text)) >> 11);
}

std::vector<double> first_values(const Dataset& data, const std::string& name) {
  std::vector<double> values;
  values.reserve(data.size());
  for (int64_t i = 0; i < data.size(); ++i) values.push_back(data.at(i).value(name));
  return values;
}

}  // namespace tapeformer
