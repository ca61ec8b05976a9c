#include "train/tasks/multi_label.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "train/data/records.h"
#include "train/io/progress.h"
#include "train/tasks/head_fit.h"
#include "train/tasks/labels.h"
#include "train/tasks/metrics.h"
#include "train/tasks/row_task.h"
#include "train/tasks/thresholds.h"

namespace tapeformer {
namespace {

Names labels_of_row(const Row& row) {
  Names names;
  for (const OrderedJson& item : member(row.values, "label")) {
    if (std::string name = item.is_null() ? "" : label_text(item); !name.empty())
      names.push_back(std::move(name));
  }
  return names;
}

// An example has the indices of its labels as the values "labels".
class MultiLabel : public SetTask {
 public:
  using SetTask::SetTask;

  double divisor(std::span<const Example> examples) const override {
    return static_cast<double>(examples.size());
  }

  // A row's loss is the mean over the labels, as in transformers.
  Loss loss(const Transformer& model, const Batch& batch) const override {
    key<double>("label_smoothing");  // which tasks/classify sets, and only a softmax uses
    return sum(mean(sigmoid_losses(model(batch.input), wanted_of(batch.examples)), 1));
  }

  // An outcome has a hash of the row's labels, and the label that the model got most wrong, or -1.
  Score score(const Transformer& model, const Batch& batch) const override {
    const Var logits = model(batch.input), wanted = wanted_of(batch.examples);
    const Tensor losses = sigmoid_losses(logits, wanted).value();
    Score score;
    for (size_t row = 0, at = 0; row < batch.examples.size(); ++row) {
      const std::vector<double>& own = batch.examples[row].values.at("labels");
      RowResult outcome{static_cast<float>(checksum(bytes_of(std::span(own))) >> 8), -1};
      float worst = -1;
      for (size_t label = 0; label < labels().size(); ++label, ++at) {
        const bool is_wanted = wanted.value().floats()[at] > 0,
                   is_given = logits.value().floats()[at] > 0;
        const float loss = losses.floats()[at];
        count_case(score.metrics, labels()[label], is_wanted, is_given);
        outcome.loss += loss / static_cast<float>(labels().size());
        if (is_wanted == is_given || loss <= worst) continue;
        worst = loss;
        outcome.given = static_cast<float>(label);
      }
      score.metrics["accuracy"] += {outcome.given < 0 ? 1.0 : 0.0, 1};
      score.loss += {outcome.loss, 1};
      score.outcomes.push_back(outcome);
    }
    return score;
  }

  // Each label is guessed by how often it comes in training.
  std::optional<double> baseline_loss(const Dataset& training, const Dataset& validation,
                                      const Score& score) const override {
    std::vector<double> counts(labels().size());
    for (int64_t i = 0; i < training.size(); ++i) {
      const Example example = training.at(i);
      for (const double label : example.values.at("labels")) ++counts[static_cast<size_t>(label)];
    }
    const auto share = [&](double count) {
      return (count + 0.5) / static_cast<double>(training.size() + 1);
    };
    double with_none = 0;
    for (const double count : counts) with_none -= std::log(1 - share(count));
    RunningMean loss;
    for (int64_t i = 0; i < std::min(score.examples, validation.size()); ++i) {
      const Example example = validation.spread(i, score.examples);
      loss += {with_none, static_cast<double>(counts.size())};
      for (const double label : example.values.at("labels")) {
        const double p = share(counts[static_cast<size_t>(label)]);
        loss.total += std::log((1 - p) / p);
      }
    }
    return loss.value();
  }

  Json error_report(const Score& score, const Dataset& data, const Split& split) const override {
    return {{"mistakes",
             worst_mistakes(
                 score, data, split, [&](const RowResult& outcome, const Example& example) -> Json {
                   if (outcome.given < 0) return nullptr;
                   const bool is_missed =
                       std::ranges::count(example.values.at("labels"), outcome.given) > 0;
                   return {{"label", names_of(example)},
                           {"predicted", (is_missed ? "not " : "also ") +
                                             labels()[static_cast<size_t>(outcome.given)]}};
                 })}};
  }

  void fit_head(const Transformer& model, const Dataset& training) const override {
    const std::vector<Example> examples = every_example(training);
    fit_label_head(model, examples, HeadLoss::kSigmoid, wanted_of(examples).value());
  }

  // They go into the head's bias, so every reader of the model has them.
  bool has_thresholds() const override { return config_.model.has_pooler(); }

  void choose_thresholds(const Transformer& model, const Dataset& validation) const override {
    const Parameter bias = model.parameters().find("head.output.bias");
    if (!bias || bias.frozen() || config_.model.logit_cap > 0) return;
    const std::vector<Example> examples = every_example(validation);
    std::vector<std::vector<Judged>> by_label(labels().size());
    for_outputs(model, examples, [&](size_t index, std::span<const float> logits) {
      for (size_t label = 0; label < logits.size(); ++label)
        by_label[label].push_back({logits[label]});
      for (const double label : examples[index].values.at("labels"))
        by_label[static_cast<size_t>(label)].back().is_wanted = true;
    });
    const std::vector<float> thresholds = best_thresholds(by_label);
    for (size_t label = 0; label < thresholds.size(); ++label)
      bias.var().value().mutable_floats()[label] -= thresholds[label];
  }

  std::string show(const Example& example) const override {
    return fmt::format("{} → ⟦{}⟧", tokenizer_.decode(example.tokens), names_of(example));
  }

  Columns input_columns(const DataConfig& data) const override {
    return {text_column(data), pair_column(data, Column::kAsTrained)};
  }

  // The labels come with the likeliest first, as from transformers' pipeline.
  std::vector<OrderedJson> predict(const Transformer& model, std::span<const Row> rows,
                                   int64_t /*tokens*/) const override {
    return classify_rows(model, rows, [&](std::span<const float> logits) -> OrderedJson {
      std::multimap<float, std::string, std::greater<>> given;
      OrderedJson::object_t scores;  // appended to, as an insertion would search all the labels
      scores.reserve(logits.size());
      for (size_t i = 0; i < logits.size(); ++i) {
        scores.emplace_back(labels()[i], 1 / (1 + std::exp(-logits[i])));
        if (logits[i] > 0) given.emplace(logits[i], labels()[i]);
      }
      OrderedJson names = OrderedJson::array();
      for (const auto& [logit, name] : given) names.push_back(name);
      return {{"labels", std::move(names)}, {"scores", std::move(scores)}};
    });
  }

 private:
  const Names& labels() const { return config_.model.labels; }

  std::string names_of(const Example& example) const {
    Names names;
    for (const double label : example.values.at("labels"))
      names.push_back(labels()[static_cast<size_t>(label)]);
    return fmt::format("{}", fmt::join(names, ", "));
  }

  // [examples, labels], of 0 and 1.
  Var wanted_of(std::span<const Example> examples) const {
    std::vector<float> wanted(examples.size() * labels().size());
    for (size_t row = 0; row < examples.size(); ++row) {
      for (const double label : examples[row].values.at("labels"))
        wanted[row * labels().size() + static_cast<size_t>(label)] = 1;
    }
    return Var(Tensor::from_floats({std::ssize(examples), std::ssize(labels())}, wanted));
  }

  std::unique_ptr<Dataset> examples_of(const Split& split, Need /*need*/) const override {
    const Tokenizer::Encode encode = tokenizer_.encoder();
    const LabelIndex index(config_);
    std::vector<Example> examples;
    for_rows(split, [&](const Row& row, int64_t number) {
      std::set<double> own;
      for (const std::string& label : labels_of_row(row)) {
        if (index.find(label) || !may_mean_no_label(label)) own.insert(index.at(label));
      }
      Example& example = examples.emplace_back(input_of_row(example_length(), row, encode));
      example.row = number;
      example.values["labels"].assign(own.begin(), own.end());
    });
    note_truncated(examples, split);
    const auto has_none = [](const Example& example) {
      return example.values.at("labels").empty();
    };
    if (const int64_t count = std::ranges::count_if(examples, has_none); count > 0) {
      note(fmt::format("{} of the {} in {} {} no label, which counts as none of them applying",
                       with_commas(count), counted(std::ssize(examples), "row"), split.name,
                       count == 1 ? "has" : "have"));
    }
    return dataset_of_rows(split, std::move(examples));
  }
};

}  // namespace

std::shared_ptr<const Task> make_multi_label(const TaskSetup& setup) {
  return construct<MultiLabel>(setup);
}

void choose_several_labels(Request& config, const Corpus& corpus, bool has_such_a_head) {
  const Names columns = config.data.roles.at("label");
  LabelColumn column(columns.front());
  for (const Split& split : {corpus.training, corpus.validation}) {
    for_rows(split, [&](const Row& row, int64_t /*number*/) {
      for (const std::string& label : labels_of_row(row)) column.add(label, row.place);
    });
  }
  if (columns.size() > 1) {
    for (const std::string& name : columns) column.add(name, corpus.training.name);
  }
  config.objective.loss = LabelLoss::kMultiLabel;
  column.choose_classes(config, has_such_a_head);
  const Names& labels = config.model.labels;
  if (labels.size() < 2) {
    refuse("objective.loss: multi_label needs at least two labels, and the column {} has {}",
           list_of_names(columns), labels.empty() ? "none" : "only " + list_of_names(labels));
  }
  note(fmt::format("{}, of which a row may have any number: {}",
                   counted(std::ssize(labels), "label"), first_few(labels)));
}

}  // namespace tapeformer
