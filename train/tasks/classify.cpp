// One label of many, or one score, for a text or for a pair of texts. A reranker scores pairs.

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "train/data/records.h"
#include "train/io/progress.h"
#include "train/tasks/generation.h"
#include "train/tasks/head_fit.h"
#include "train/tasks/label_sets.h"
#include "train/tasks/labels.h"
#include "train/tasks/metrics.h"
#include "train/tasks/multi_label.h"
#include "train/tasks/reranking.h"
#include "train/tasks/row_task.h"

namespace tapeformer {
namespace {

std::string label_of(const Row& row) { return label_text(member(row.values, "label")); }

class Classify : public RowTask {
 public:
  using RowTask::RowTask;

  double divisor(std::span<const Example> examples) const override {
    return static_cast<double>(examples.size());
  }

  Loss loss(const Transformer& model, const Batch& batch) const override {
    return sum(losses(model(batch.input), batch.examples,
                      static_cast<float>(key<double>("label_smoothing"))));
  }

  Score score(const Transformer& model, const Batch& batch) const override {
    const std::span<const Example> examples = batch.examples;
    Score score;
    const Var logits = model(batch.input);
    const Tensor each = losses(logits, examples, 0).value();
    for (size_t i = 0; i < examples.size(); ++i) {
      const std::span<const float> row =
          logits.value().floats().subspan(i * labels().size(), labels().size());
      RowResult outcome{wanted_of(examples[i]), row[0], each.floats()[i]};
      if (!gives_score()) {
        outcome.given = static_cast<float>(likeliest_label(row, examples[i].targets[0]));
        score.metrics["accuracy"] += {outcome.wanted == outcome.given ? 1.0 : 0.0, 1};
        const std::string& given = labels()[static_cast<size_t>(outcome.given)];
        count_case(score.metrics, labels()[examples[i].targets[0]], true,
                   outcome.wanted == outcome.given);
        if (outcome.wanted != outcome.given) count_case(score.metrics, given, false, true);
      } else {
        score.metrics["mae"] += {std::abs(outcome.wanted - as_score(outcome.given)), 1};
      }
      score.loss += {outcome.loss, 1};
      score.outcomes.push_back(outcome);
    }
    return score;
  }

  void finalize_metrics(Score& score) const override {
    if (gives_score()) {
      std::vector<RowResult> scores = score.outcomes;
      for (RowResult& outcome : scores) outcome.given = as_score(outcome.given);
      score.metrics["pearson"] = {pearson(scores), 1};
      score.metrics["spearman"] = {spearman(score.outcomes), 1};
    }
    RowTask::finalize_metrics(score);
  }

  void score_together(const Transformer& model, const Dataset& data, Score& score) const override {
    if (!data.at(0).values.contains("hashes") || std::ssize(score.outcomes) != data.size()) return;
    add_judged_rankings(score.metrics, JudgedPairs(data), score.outcomes);
    if (!setup().shared->is_scored_often) add_slow_metrics(model, data, {}, score.metrics);
  }

  void add_slow_metrics(const Transformer& model, const Dataset& data,
                        std::optional<int64_t> affordable, Means& metrics) const override {
    if (!data.at(0).values.contains("text_ids")) return;
    const JudgedPairs pairs(data);
    if (!pairs.is_a_search() && !is_binary()) return;
    const auto ids = [&](int64_t index, const char* name) {
      const std::vector<double> values = data.at(index).values.at(name);
      return Ids(values.begin(), values.end());
    };
    const int64_t usual = usual_ranked_queries(std::ssize(pairs.passages()), affordable);
    add_reranking(metrics, model, pairs, config_.train.ranked_queries.value_or(usual),
                  [&](int64_t query, int64_t passage) {
                    return input_to_classify(example_length(), ids(query, "text_ids"),
                                             ids(passage, "pair_ids"));
                  });
  }

  // A score is guessed to be the mean of those in training.
  std::optional<double> baseline_loss(const Dataset& training, const Dataset& validation,
                                      const Score& score) const override {
    const int64_t most = score.examples;
    if (!gives_score())
      return label_baseline_loss(training, validation, std::ssize(labels()), most);
    RunningMean mean, loss;
    for (int64_t i = 0; i < training.size(); ++i) mean += {wanted_of(training.at(i)), 1};
    const double p = std::clamp(mean.value(), 1e-9, 1 - 1e-9);
    for (int64_t i = 0; i < std::min(most, validation.size()); ++i) {
      const double y = wanted_of(validation.spread(i, most));
      loss += {is_binary() ? -y * std::log(p) - (1 - y) * std::log(1 - p)
                           : std::pow(y - mean.value(), 2),
               1};
    }
    return loss.value();
  }

  // How often each label was taken for each, and the rows with the highest loss.
  Json error_report(const Score& score, const Dataset& data, const Split& split) const override {
    const auto shown = [&](float value) {
      return gives_score() ? fmt::format("{:.3g}", value) : labels()[static_cast<size_t>(value)];
    };
    std::map<std::pair<std::string, std::string>, int64_t> counts;
    for (const RowResult& outcome : score.outcomes) {
      if (!gives_score()) ++counts[{shown(outcome.wanted), shown(outcome.given)}];
    }
    Json confusion = Json::array();
    for (const auto& [pair, count] : counts)
      confusion.push_back(Json::array({pair.first, pair.second, count}));
    const auto describe = [&](const RowResult& outcome, const Example& /*example*/) -> Json {
      if (outcome.wanted == outcome.given) return nullptr;
      return {{"label", shown(outcome.wanted)},
              {"predicted", shown(gives_score() ? as_score(outcome.given) : outcome.given)}};
    };
    return {{"confusion", confusion}, {"mistakes", worst_mistakes(score, data, split, describe)}};
  }

  void fit_head(const Transformer& model, const Dataset& training) const override {
    const std::vector<Example> examples = every_example(training);
    std::vector<float> wanted(examples.size() * labels().size());
    for (size_t i = 0; i < examples.size(); ++i) {
      wanted[i * labels().size() + (gives_score() ? 0 : examples[i].targets[0])] =
          gives_score() ? wanted_of(examples[i]) : 1;
    }
    const HeadLoss of_a_score = is_binary() ? HeadLoss::kSigmoid : HeadLoss::kSquaredError;
    fit_label_head(model, examples, gives_score() ? of_a_score : HeadLoss::kSoftmax,
                   Tensor::from_floats({std::ssize(examples), std::ssize(labels())}, wanted),
                   names_as_examples());
  }

  std::string show(const Example& example) const override {
    return fmt::format(
        "{} → ⟦{}⟧", tokenizer_.decode(example.tokens),
        gives_score() ? fmt::format("{}", wanted_of(example)) : labels()[example.targets[0]]);
  }

  Columns input_columns(const DataConfig& data) const override {
    return {text_column(data), pair_column(data, Column::kAsTrained)};
  }

  std::vector<OrderedJson> predict(const Transformer& model, std::span<const Row> rows,
                                   int64_t /*tokens*/) const override {
    return classify_rows(model, rows,
                         [&](std::span<const float> logits) { return result_of(logits); });
  }

 private:
  const std::vector<std::string>& labels() const { return config_.model.labels; }
  bool gives_score() const { return labels().size() == 1; }
  bool is_binary() const { return key<std::string>("loss") == "binary"; }
  // An output, on the scale of the data's scores.
  float as_score(float output) const { return is_binary() ? 1 / (1 + std::exp(-output)) : output; }
  // Its score, or the index of its class.
  float wanted_of(const Example& example) const {
    return static_cast<float>(gives_score() ? example.value("score") : example.targets[0]);
  }

  // None if a name is no text like the rows', or the tokenizer lacks one of its words or letters.
  std::vector<Example> names_as_examples() const try {
    if (gives_score() || config_.data.roles.contains("pair")) return {};
    const Tokenizer::Encode encode = tokenizer_.encoder();
    std::vector<Example> names;
    for (const std::string& label : labels()) {
      const std::string words = fmt::format("{}", fmt::join(words_of_name(label), " "));
      names.push_back(input_of_row(example_length(), {.values = {{"text", words}}}, encode));
    }
    return names;
  } catch (const InputError&) {
    return {};
  }

  // [examples], from logits of [examples, labels].
  Var losses(const Var& logits, std::span<const Example> examples, float smoothing) const {
    const Shape shape = {std::ssize(examples)};
    Ids targets;
    std::vector<float> scores;
    for (const Example& example : examples) {
      targets.push_back(gives_score() ? 0 : example.targets[0]);
      scores.push_back(wanted_of(example));
    }
    const bool by_sigmoid = is_binary();
    if (!gives_score())
      return cross_entropy(logits, Tensor::from_ints(shape, targets), {smoothing});
    const Var z = reshape(logits, shape), y(Tensor::from_floats(shape, scores));
    if (!by_sigmoid) return (z - y) * (z - y);
    // -y log(p) - (1 - y) log(1 - p), with p = sigmoid(z), is log(1 + e^z) - y z.
    const Var against_zero = concat({Var(Tensor::zeros(logits.shape())), logits}, 1);
    return cross_entropy(against_zero, Tensor::from_ints(shape, targets)) - y * z;
  }

  OrderedJson result_of(std::span<const float> logits) const {
    if (gives_score()) return {{"score", logits[0]}};
    // An imported model may give each label a number of its own, or its own yes or no.
    const std::vector<float> shares = config_.objective.loss == LabelLoss::kSquaredError
                                          ? std::vector(logits.begin(), logits.end())
                                          : probabilities_of(logits);
    OrderedJson::object_t scores;  // appended to, as an insertion would search all the labels
    scores.reserve(shares.size());
    for (size_t i = 0; i < shares.size(); ++i)
      scores.emplace_back(labels()[i], is_binary() ? 1 / (1 + std::exp(-logits[i])) : shares[i]);
    return {{"label", labels()[greedy(logits)]}, {"scores", std::move(scores)}};
  }

  float score_of(const std::string& label) const {
    const std::optional<double> score = score_in(label);
    if (!score)
      refuse(
          "the label \"{}\" is not a number, and this model gives a score. To train on classes, "
          "set objective.loss to cross_entropy",
          label);
    if (is_binary() && (*score < 0 || *score > 1))
      refuse(
          "the score {} is not from 0 to 1, as objective.loss: binary needs. Divide the scores by "
          "the "
          "highest, which suits a reranker. Or train with objective.loss=squared_error",
          label);
    return static_cast<float>(*score);
  }

  // Rows to score, as opposed to those of training, keep their texts to be paired with others.
  static void add_texts_of_pair(const Row& row, const Tokenizer::Encode& encode, Need need,
                                Example& example) {
    for (const char* role : {"text", "pair"}) {
      example.values["hashes"].push_back(hash_of_text(row.text(role)));
      if (need != Need::kAnyTarget) continue;
      const Ids ids = encode(row.text(role));
      example.values[fmt::format("{}_ids", role)].assign(ids.begin(), ids.end());
    }
  }

  // A class is the target of the example's first token, and a score is its value "score".
  std::unique_ptr<Dataset> examples_of(const Split& split, Need need) const override {
    const Tokenizer::Encode encode = tokenizer_.encoder();
    const LabelIndex index(config_);
    std::vector<Example> examples;
    std::set<std::string> marks;
    for_rows(split, [&](const Row& row, int64_t number) {
      const std::string label = label_of(row);
      const bool has_value =
          gives_score() ? score_in(label).has_value() : index.find(label).has_value();
      if (!has_value && may_mean_no_label(label)) {
        marks.insert(label);
        return;
      }
      Example& example = examples.emplace_back(input_of_row(example_length(), row, encode));
      example.row = number;
      if (gives_score()) {
        example.values["score"] = {score_of(label)};
        if (row.values.contains("pair")) add_texts_of_pair(row, encode, need, example);
      } else {
        example.targets[0] = index.at(label);
      }
    });
    note_truncated(examples, split);
    if (!marks.empty()) {
      note(fmt::format("left out {} of {} with no label: {}",
                       counted(split.end - split.begin - std::ssize(examples), "row"), split.name,
                       fmt::join(marks, ", ")));
    }
    return dataset_of_rows(split, std::move(examples));
  }
};

// Whether rows have one label or several is decided from them all, before any is left out.
std::shared_ptr<Source> open_labelled(const Paths& /*paths*/, const Paths& paths,
                                      const DataConfig& config) {
  Columns columns = {text_column(config), pair_column(config, Column::kAsTrained),
                     label_column(config, Column::kRequiredOrLast)};
  columns[2].takes_flags = true;
  const DataFiles files = identify_rows(paths, config);
  std::vector<ColumnChoice> choices;
  std::vector<std::vector<Row>> rows;
  for (const DataFile& file : files) {
    const RowStream stream = stream_rows(file, config, columns);
    choices.push_back(stream.columns);
    rows.emplace_back();
    while (std::optional<Row> row = stream.next()) rows.back().push_back(*std::move(row));
  }
  RowRules rules{.ignored_in_copies = {"label"}, .keeps_queries_whole = true};
  rules.class_of = [](const Row& row) {
    return member(row.values, "label").is_structured() ? member(row.values, "label").dump()
                                                       : class_key(label_of(row));
  };
  if (const std::optional<std::string> mark = read_label_sets(rows, config)) {
    rules.class_of = rarest_label_among(rows);
    rules.more_roles[kLabelSetRole] = {*mark};
  }
  const auto read = [&](const DataFile& file) -> RowStream {
    const size_t number = &file - files.data();
    return {choices[number], stream_rows(std::move(rows[number])).next};
  };
  return std::make_shared<RowSource>(files, config, read, rules);
}

// Ids, or texts of their own, give nearly as many classes as rows. Only a validation file that has
// them too shows that they are meant.
void refuse_a_label_for_each_row(const Config& config, const Corpus& corpus) {
  constexpr int64_t kFewRows = 20;
  std::set<std::string> trained;
  for (const Row& row : RowSource::of(corpus.training)) trained.insert(class_key(label_of(row)));
  const std::span<const Row> held_out = RowSource::of(corpus.validation);
  const int64_t shared = std::ranges::count_if(
      held_out, [&](const Row& row) { return trained.contains(class_key(label_of(row))); });
  const auto& source = dynamic_cast<const RowSource&>(*corpus.training.source);
  const int64_t rows = source.distinct_rows(), classes = std::ssize(config.model.labels);
  const bool are_meant =
      corpus.validation.source != corpus.training.source && 2 * shared >= std::ssize(held_out);
  if (rows < kFewRows || 10 * classes < 9 * rows || are_meant) return;
  refuse(
      "the column {} has {} different values in {}, so it holds no labels. Name the right one "
      "in data.label_field or, for scores, set objective.loss to squared_error",
      list_of_names(source.roles().at("label")), with_commas(classes), counted(rows, "row"));
}

void choose_label_or_score(Request& config, const Corpus& corpus, bool had_classes) {
  ModelConfig& model = config.model;
  LabelColumn column(config.data.roles.at("label").front());
  std::set<double> some_scores;
  for (const Split& split : {corpus.training, corpus.validation}) {
    for_rows(split, [&](const Row& row, int64_t /*number*/) {
      const OrderedJson& label = member(row.values, "label");
      if (const auto score = score_in(label_text(label)); score && some_scores.size() < 2)
        some_scores.insert(*score);
      // pandas makes floats of whole numbers where one is missing, so that type then says nothing.
      const bool has_gaps = split.source->stats().counts.rows_left_out > 0;
      column.add(has_gaps ? OrderedJson(label_text(label)) : label, row.place);
    });
  }
  const bool is_score = column.holds_scores(config);
  if (is_score && some_scores.size() == 1) {
    refuse(
        "every row has the score {}, so there is nothing to learn. A reranker also needs passages "
        "that are not relevant, with a score of 0. tasks/embed learns from matching pairs alone",
        *some_scores.begin());
  }
  if (is_score && model.labels.size() != 1) model.labels = {"score"};
  if (!is_score) {
    const Names before = model.labels;
    column.choose_classes(config, had_classes);
    if (model.labels != before) refuse_a_label_for_each_row(config, corpus);
    if (model.labels.empty()) refuse("no row of {} has a label", corpus.training.name);
    if (model.labels.size() == 1)
      refuse("every row has the label \"{}\", and a classifier needs at least two",
             model.labels[0]);
  }
  const bool is_binary = config.objective.loss == LabelLoss::kBinary;
  note(is_score ? fmt::format("learning one score, by {}",
                              is_binary ? "binary cross-entropy" : "squared error")
                : fmt::format("{}: {}", counted(std::ssize(model.labels), "label"),
                              first_few(model.labels)));
}

void choose_classifier_head(Request& config, const Corpus& corpus) {
  ModelConfig& model = config.model;
  RowSource::of(corpus.training);  // which refuses any other data
  adopt_roles(config, corpus);
  const bool was_classifier = !model.labels.empty() && model.pooling != Pooling::kNone;
  const bool had_classes = was_classifier && model.labels.size() > 1;
  if (config.data.roles.contains(kLabelSetRole)) {
    choose_several_labels(config, corpus, had_classes);
  } else {
    choose_label_or_score(config, corpus, had_classes);
  }
  if (model.pooling == Pooling::kNone || !(was_classifier || config.sets("model.pooling")))
    model.pooling = model.family == Family::kEncoder ? Pooling::kFirst : Pooling::kLast;
  model.normalize = false;
}

std::shared_ptr<const Task> make_classifier(const TaskSetup& setup) {
  const bool has_sets = setup.config.objective.loss == LabelLoss::kMultiLabel;
  return has_sets ? make_multi_label(setup) : construct<Classify>(setup);
}

}  // namespace

TaskKind classify_task() {
  return {.name = "classify",
          .make = make_classifier,
          .families = {Family::kEncoder, Family::kDecoder},
          .tokens = padding_token,
          .open = open_labelled,
          .choose_head = choose_classifier_head,
          .draws_in_epochs = true};
}

}  // namespace tapeformer
