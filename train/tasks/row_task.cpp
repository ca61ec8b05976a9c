#include "train/tasks/row_task.h"

#include <algorithm>
#include <charconv>
#include <numeric>

#include "autograd/tape.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

// Equal values share the mean of their ranks.
std::vector<double> ranks_of(std::span<const RowResult> outcomes, float RowResult::*field) {
  std::vector<float> sorted;
  for (const RowResult& outcome : outcomes)
    sorted.push_back(std::isnan(outcome.*field) ? 0 : outcome.*field);
  std::ranges::sort(sorted);
  std::vector<double> ranks;
  for (const RowResult& outcome : outcomes) {
    const auto [first, end] = std::equal_range(sorted.begin(), sorted.end(), outcome.*field);
    ranks.push_back(static_cast<double>((first - sorted.begin()) + (end - sorted.begin()) - 1) / 2);
  }
  return ranks;
}

Column column_of(const char* role, const char* key, const std::optional<std::string>& named,
                 std::vector<std::string> usual, Column::Need need) {
  return {role, key, named, std::move(usual), need};
}

}  // namespace

void RowTask::refuse_to_write() const {
  if (config_.model.mel_bins > 0) refuse("this model reads audio, and not text. Use transcribe");
  refuse("this model was trained with objective.kind: {}, and gives no tokens. Use {}",
         task_kind(config_).name, config_.model.is_embedder() ? "embed" : "predict");
}

std::string RowTask::main_metric(const Score& score) const {
  for (const char* name : {"spearman", "f1"}) {
    if (score.metrics.contains(name)) return name;
  }
  return "accuracy";
}

Example RowTask::input_of(Ids first, std::optional<Ids> second, int64_t& cropped) const {
  const int64_t frame = std::ssize(second ? tokenizer_.framed({}, {}).ids : tokenizer_.framed({}));
  const auto room = static_cast<size_t>(std::max<int64_t>(0, config_.model.context - frame));
  const auto rest = [&] { return second ? second->size() : 0; };
  cropped += first.size() + rest() > room ? 1 : 0;
  while (first.size() + rest() > room) (first.size() > rest() ? first : *second).pop_back();
  Example example;
  example.tokens = second ? tokenizer_.framed(first, *second).ids : tokenizer_.framed(first);
  if (second) example.types = tokenizer_.framed(first, *second).types;
  if (example.tokens.empty()) example.tokens = prompt({}).tokens;
  example.types.resize(config_.model.token_types > 1 ? example.tokens.size() : 0);
  example.targets.assign(example.tokens.size(), kNoTarget);
  return example;
}

void RowTask::note_cropped(int64_t cropped, const std::string& where) {
  if (cropped > 0)
    note(fmt::format("cropped {} in {} to model.context", counted(cropped, "text"), where));
}

Var RowTask::outputs_for(const Transformer& model, std::span<const Example> examples,
                         const Hooks* hooks) {
  const NoTape no_tape;
  ModelInput input = collate(examples).input;
  input.hooks = hooks;
  return model(input);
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
                 const std::function<void(size_t, std::span<const float>)>& visit) {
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

Column text_column(const DataConfig& data) {
  return column_of(
      "text", "data.text_field",
      data.text_field.empty() ? std::nullopt : std::optional(data.text_field[0]),
      {"text", "sentence", "sentence1", "text1", "premise", "query", "question", "anchor"},
      Column::kRequired);
}

Column pair_column(const DataConfig& data, Column::Need need) {
  return column_of(
      "pair", "data.pair_field", data.pair_field,
      {"text_pair", "pair", "sentence2", "text2", "hypothesis", "passage", "document", "positive"},
      need);
}

Column label_column(const DataConfig& data, Column::Need need) {
  return column_of("label", "data.label_field", data.label_field, {"label", "labels", "score"},
                   need);
}

std::string label_text(const Json& value) {
  if (value.is_structured())
    refuse("a label is one name or one number, and not a JSON {}", value.type_name());
  std::string text(without_trailing_space(
      without_leading_space(value.is_string() ? value.get<std::string>() : value.dump())));
  if (text.ends_with(".0") && number_in_text(text)) text.resize(text.size() - 2);
  return text;
}

std::optional<int32_t> label_index(const std::vector<std::string>& labels,
                                   const std::string& label) {
  if (const auto found = std::ranges::find(labels, label); found != labels.end())
    return static_cast<int32_t>(found - labels.begin());
  const double number = number_in_text(label).value_or(-1);
  const bool is_index =
      number >= 0 && number < static_cast<double>(labels.size()) && number == std::floor(number);
  return is_index && !number_in_text(labels[0]) ? std::optional(static_cast<int32_t>(number))
                                                : std::nullopt;
}

void choose_labels(Config& config, const std::set<std::string>& found, bool has_such_a_head) {
  std::vector<std::string>& labels = config.model.labels;
  if (config.origins.contains("model.labels") && !labels.empty()) return;
  // Numbers stand for a model's own labels only if there are as many.
  const auto is_known = [&](const std::string& label) {
    return std::ranges::count(labels, label) > 0 ||
           (found.size() == labels.size() && label_index(labels, label));
  };
  if (has_such_a_head && std::ranges::all_of(found, is_known)) return;
  labels.assign(found.begin(), found.end());
  std::ranges::stable_sort(labels, {}, [](const std::string& label) {
    return number_in_text(label).value_or(INFINITY);
  });
}

std::vector<std::string> padding_token(const Config& config) {
  if (config.model.family == Family::kEncoder) return {};
  return {SpecialTokens::kEnd};
}

double label_frequency_loss(const Dataset& training, const Dataset& validation, int64_t labels,
                            int64_t most) {
  std::vector<double> counts(labels);
  for (int64_t i = 0; i < training.size(); ++i) {
    for (const int32_t target : training.at(i).targets) {
      if (target != kNoTarget) ++counts[target];
    }
  }
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  Fraction loss;
  for (int64_t i = 0; i < std::min(most, validation.size()); ++i) {
    for (const int32_t target : validation.spread(i, most).targets) {
      if (target != kNoTarget) loss += {std::log(total / std::max(1.0, counts[target])), 1};
    }
  }
  return loss.value();
}

double spearman(std::span<const RowResult> outcomes) {
  const std::vector<double> a = ranks_of(outcomes, &RowResult::wanted),
                            b = ranks_of(outcomes, &RowResult::given);
  const double mean = static_cast<double>(outcomes.size() - 1) / 2;
  double ab = 0, aa = 0, bb = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    ab += (a[i] - mean) * (b[i] - mean);
    aa += (a[i] - mean) * (a[i] - mean);
    bb += (b[i] - mean) * (b[i] - mean);
  }
  return aa * bb > 0 ? ab / std::sqrt(aa * bb) : 0;
}

}  // namespace tapeformer
