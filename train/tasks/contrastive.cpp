// An embedder learns to put each text nearer to its own partner than to any other candidate: the
// partners of the batch's other rows, and all their hard negatives. From pairs with scores, it
// learns to give the higher cosine to the pair with the higher score.

#include <algorithm>
#include <set>

#include "autograd/tape.h"
#include "nn/pooling.h"
#include "train/data/records.h"
#include "train/io/progress.h"
#include "train/tasks/labels.h"
#include "train/tasks/metrics.h"
#include "train/tasks/partners.h"
#include "train/tasks/retrieval.h"
#include "train/tasks/row_task.h"

namespace tapeformer {
namespace {

constexpr int64_t kScoredTogether = 64;
constexpr float kMasked = -1e4F;  // added to the logit of a candidate that does not compete

// How many vectors each row takes: its text, its partner, and as many negatives as any row has.
int64_t slots_of(std::span<const Example> examples) {
  size_t most = 1;
  for (const Example& example : examples) most = std::max(most, example.others.size());
  return 1 + static_cast<int64_t>(most);
}

// [rows, candidates]: whether each is a row's own partner, or a rival of it. A copy of the row's
// text or partner elsewhere is neither. With `once`, nor is a second copy of a rival.
std::vector<bool> competitors(std::span<const Example> examples, bool once) {
  const int64_t each = slots_of(examples) - 1;
  std::vector<bool> result;
  std::vector<std::vector<double>> rows;
  for (const Example& example : examples) rows.push_back(example.values.at("hashes"));
  for (const std::vector<double>& own : rows) {
    const double text = own[0], partner = own[1];
    std::set<double> seen;
    for (const std::vector<double>& other : rows) {
      for (int64_t slot = 0; slot < each; ++slot) {
        const double candidate = slot + 1 < std::ssize(other) ? other[slot + 1] : partner;
        const bool is_rival =
            candidate != partner && candidate != text && (slot > 0 || other[0] != text);
        result.push_back((&other == &own && slot == 0) ||
                         (is_rival && (!once || seen.insert(candidate).second)));
      }
    }
  }
  return result;
}

// The summed loss of guessing each candidate by how often it is a partner among these rows.
double partner_baseline_loss(std::span<const Example> examples) {
  const std::vector<bool> competes = competitors(examples, true);
  std::map<double, double> counts;
  for (const Example& example : examples) ++counts[example.values.at("hashes")[1]];
  const int64_t slots = slots_of(examples);
  double loss = 0;
  auto next = competes.begin();
  for (const Example& example : examples) {
    double total = 0;
    for (const Example& other : examples) {
      for (int64_t slot = 1; slot < slots; ++slot) {
        if (*next++) total += std::max(1.0, counts[other.values.at("hashes")[slot]]);
      }
    }
    loss += std::log(total / counts[example.values.at("hashes")[1]]);
  }
  return loss;
}

// [rows, rows]: 1 where the row's score is above the column's, -1 where it is below, and else 0.
std::vector<float> order_of_scores(std::span<const Example> examples) {
  std::vector<double> scores;
  for (const Example& example : examples) scores.push_back(example.value("score"));
  std::vector<float> signs;
  for (const double own : scores) {
    for (const double other : scores) signs.push_back(own > other ? 1 : own < other ? -1 : 0);
  }
  return signs;
}

// [rows]: RankNet's loss. Each pair's cosine should differ from each other's as its score does, and
// its loss is the mean over the others whose score differs. So the scores may have any scale.
Var ordering_losses(const Var& scaled_cosines, std::span<const Example> examples) {
  const int64_t rows = std::ssize(examples);
  const std::vector<float> signs = order_of_scores(examples);
  const Var sign(Tensor::from_floats({rows, rows}, signs));
  const Var gaps = reshape(scaled_cosines, {rows, 1}) - reshape(scaled_cosines, {1, rows});
  return sum(softplus(-(gaps * sign)) * (sign * sign), 1) / clamp(sum(sign * sign, 1), 1, INFINITY);
}

class Contrastive : public RowTask {
 public:
  using RowTask::RowTask;

  // The whole step's texts are each row's negatives, so a step in parts first embeds them all.
  void prepare_step(const Transformer& model, Step& step) const override {
    if (!step.is_split) return;
    step.values["vectors"] = step.gather(
        [&](const Batch& batch) { return vectors_of(model, batch, step.examples).value(); });
  }

  double divisor(std::span<const Example> examples) const override {
    return static_cast<double>(examples.size());
  }

  // Each batch takes the gradient of the whole step's loss by its own vectors, with the others held
  // constant, and those gradients add up to the true one. It reports its share of that loss.
  Loss loss(const Transformer& model, const Batch& batch) const override {
    const std::span<const Example> step = batch.step->examples;
    const int64_t first = batch.examples.data() - step.data();
    const int64_t end = first + std::ssize(batch.examples), all = std::ssize(step);
    const auto constant = [&](int64_t begin, int64_t past) {
      return slice(Var(batch.step->values.at("vectors")), 0, begin, past);
    };
    std::vector<Var> parts = {vectors_of(model, batch, step)};
    if (first > 0) parts.insert(parts.begin(), constant(0, first));
    if (end < all) parts.push_back(constant(end, all));
    const Var total = sum(losses_of_step(concat(parts, 0), step));
    const Var share =
        Var(total.value()) * (static_cast<float>(end - first) / static_cast<float>(all));
    return apply_op({"share_of_loss", {total}}, share.value(),
                    [](const Gradients& g) { g.add(0, g.output()); });
  }

  Score score(const Transformer& model, const Batch& batch) const override {
    const std::span<const Example> examples = batch.examples;
    const Var vectors = vectors_of(model, batch, examples);
    if (orders(examples)) return score_order(vectors, examples);
    Score score{.metrics = {{"accuracy", {}}}};
    const Var logits = logits_of(vectors, competitors(examples, true));
    const Tensor each = losses(logits).value();
    const int64_t candidates = logits.shape()[1];
    for (int64_t i = 0; i < std::ssize(examples); ++i) {
      const auto row = logits.value().floats().subspan(i * candidates, candidates);
      const float own = row[i * (slots_of(examples) - 1)];
      score.loss += {each.floats()[i], 1};
      // A tie, to within rounding, is no hit. A row with no rival has nothing to tell apart.
      const float tie = 1e-5F * static_cast<float>(key<double>("similarity_scale"));
      const auto above = [&](float least) {
        return std::ranges::count_if(row, [&](float logit) { return logit >= least; });
      };
      if (above(kMasked / 2) > 1)
        score.metrics["accuracy"] += {above(own - tie) == 1 ? 1.0 : 0.0, 1};
      if (examples[i].values.contains("score"))
        score.outcomes.push_back({static_cast<float>(examples[i].value("score")), own});
    }
    return score;
  }

  // Pairs that come with scores are judged by how their cosines rank.
  void finalize_metrics(Score& score) const override {
    if (!score.outcomes.empty()) {
      score.metrics["pearson"] = {pearson(score.outcomes), 1};
      score.metrics["spearman"] = {spearman(score.outcomes), 1};
    }
    RowTask::finalize_metrics(score);
  }

  void score_together(const Transformer& model, const Dataset& data, Score& score) const override {
    if (score.outcomes.empty()) return add_retrieval(score.metrics, model, data);
    if (std::ssize(score.outcomes) != data.size()) return;
    const JudgedPairs pairs(data);
    add_judged_rankings(score.metrics, pairs, score.outcomes);
    if (pairs.is_a_search()) add_retrieval(score.metrics, model, data, pairs);
  }

  // On the very batches that are scored.
  std::optional<double> baseline_loss(const Dataset& /*training*/, const Dataset& validation,
                                      const Score& score) const override {
    const int64_t most = score.examples;
    const int64_t count = std::min(most, validation.size());
    RunningMean loss;
    std::vector<Example> batch;
    for (int64_t done = 0; done < count;) {
      batch.push_back(validation.spread(done++, count));
      if (done < count && std::ssize(batch) < kScoredTogether) continue;
      const Var alike(Tensor::zeros({std::ssize(batch)}));
      loss += {orders(batch) ? sum(ordering_losses(alike, batch)).value().item()
                             : partner_baseline_loss(batch),
               static_cast<double>(batch.size())};
      batch.clear();
    }
    return loss.value();
  }

  std::string show(const Example& example) const override {
    if (example.values.contains("score")) {
      return fmt::format("{} | {} → ⟦{}⟧", tokenizer_.decode(example.tokens),
                         tokenizer_.decode(example.others[0].tokens), example.value("score"));
    }
    std::string text = fmt::format("{} → ⟦{}⟧", tokenizer_.decode(example.tokens),
                                   tokenizer_.decode(example.others[0].tokens));
    for (size_t i = 1; i < example.others.size(); ++i)
      text += ", not " + tokenizer_.decode(example.others[i].tokens);
    return text;
  }

  // It embeds either side of a pair.
  Columns input_columns(const DataConfig& data) const override {
    Column text = text_column(data);
    text.usual.push_back(pair_column(data, Column::kOptional).usual.front());
    return {text};
  }

  std::vector<OrderedJson> predict(const Transformer& model, std::span<const Row> rows,
                                   int64_t /*tokens*/) const override {
    const Tokenizer::Encode encode = tokenizer_.encoder();
    std::vector<Example> examples;
    for_rows(rows, [&](const Row& row, int64_t /*number*/) {
      examples.push_back(input_of_text(row.text("text"), encode));
    });
    std::vector<OrderedJson> results(rows.size());
    for_outputs(model, examples, [&](size_t index, std::span<const float> vector) {
      results[index]["embedding"] = std::vector(vector.begin(), vector.end());
      mark_if_truncated(results[index], examples[index].truncated);
    });
    return results;
  }

 private:
  // A model that learns from plain pairs keeps that loss where its validation pairs have scores.
  bool orders(std::span<const Example> examples) const {
    return config_.data.roles.contains("label") && examples[0].values.contains("score");
  }

  // [rows]: of each text and its partner, times objective.similarity_scale.
  Var scaled_cosines(const Var& vectors) const {
    return sum(sum(slice(vectors, 1, 0, 1) * slice(vectors, 1, 1, 2), 2), 1) *
           static_cast<float>(key<double>("similarity_scale"));
  }

  Var losses_of_step(const Var& vectors, std::span<const Example> step) const {
    return orders(step) ? ordering_losses(scaled_cosines(vectors), step)
                        : losses(logits_of(vectors, competitors(step, false)));
  }

  Score score_order(const Var& vectors, std::span<const Example> examples) const {
    const Var cosines = scaled_cosines(vectors);
    Score score{.loss = mean_of(ordering_losses(cosines, examples))};
    for (size_t i = 0; i < examples.size(); ++i)
      score.outcomes.push_back(
          {static_cast<float>(examples[i].value("score")), cosines.value().floats()[i]});
    return score;
  }

  Example input_of_text(const std::string& text, const Tokenizer::Encode& encode) const {
    return input_of(example_length(), encode(tokenizer_.default_prompt() + text));
  }

  // [rows, slots, width], each of length 1. All the texts go through the model as one batch.
  static Var vectors_of(const Transformer& model, const Batch& batch,
                        std::span<const Example> step) {
    const int64_t slots = slots_of(step);
    std::vector<Example> texts;
    Ids places, keys;
    for (size_t row = 0; row < batch.examples.size(); ++row) {
      const Example& example = batch.examples[row];
      for (int64_t slot = 0; slot < slots; ++slot) {
        if (slot <= std::ssize(example.others)) {
          texts.emplace_back().tokens =
              slot == 0 ? example.tokens : example.others[slot - 1].tokens;
          if (const Tensor& own = batch.input.dropout_keys)
            keys.insert(keys.end(), {own.ints()[2 * row],
                                     own.ints()[2 * row + 1] ^ static_cast<int32_t>(slot)});
        }
        places.push_back(static_cast<int32_t>(texts.size() - 1));  // an empty slot is masked later
      }
    }
    ModelInput input = batch.input;
    input.tokens = collate(texts).input.tokens;
    if (!keys.empty()) input.dropout_keys = Tensor::from_ints({std::ssize(texts), 2}, keys);
    return embedding(unit_length(model(input)),
                     Tensor::from_ints({std::ssize(batch.examples), slots}, places));
  }

  // [rows, candidates]
  Var logits_of(const Var& vectors, const std::vector<bool>& competes) const {
    const int64_t rows = vectors.shape()[0], each = vectors.shape()[1] - 1,
                  width = vectors.shape()[2];
    std::vector<float> mask;
    mask.reserve(competes.size());
    for (const bool counts : competes) mask.push_back(counts ? 0 : kMasked);
    const Var texts = reshape(slice(vectors, 1, 0, 1), {rows, width});
    const Var candidates = reshape(slice(vectors, 1, 1, each + 1), {rows * each, width});
    return matmul(texts, transpose(candidates)) *
               static_cast<float>(key<double>("similarity_scale")) +
           Var(Tensor::from_floats({rows, rows * each}, mask));
  }

  static Var losses(const Var& logits) {
    const int64_t rows = logits.shape()[0];
    Ids own;
    for (int64_t row = 0; row < rows; ++row)
      own.push_back(static_cast<int32_t>(row * (logits.shape()[1] / rows)));
    return cross_entropy(logits, Tensor::from_ints({rows}, own));
  }

  // In "hashes", all the texts of a class count as one, so none is a rival of another.
  std::unique_ptr<Dataset> examples_of(const Split& split, Need /*need*/) const override {
    const Tokenizer::Encode encode = tokenizer_.encoder();
    std::vector<Example> examples;
    for (const Partners& partners : partners_in(split)) {
      check_for_stop();
      Example& example = examples.emplace_back(input_of_text(partners.texts[0], encode));
      example.row = partners.row;
      for (const std::string& text : std::span(partners.texts).subspan(1))
        example.truncated |= example.others.emplace_back(input_of_text(text, encode)).truncated;
      for (const std::string& text : partners.texts)
        example.values["hashes"].push_back(hash_of_text(partners.class_key.value_or(text)));
      if (partners.score) example.values["score"] = {*partners.score};
      if (!partners.class_key) continue;
      example.values["class"] = {example.value("hashes")};
      example.values["text"] = {hash_of_text(partners.texts[0])};
    }
    note_truncated(examples, split);
    std::unique_ptr<Dataset> data = dataset_of_rows(split, std::move(examples), true);
    if (data->at(0).values.contains("class")) return with_fresh_partners(std::move(data));
    return data;
  }
};

// Only differences between scores teach anything.
void check_scored_pairs(const Split& training, const Roles& roles) {
  std::set<double> scores;
  for (const Row& row : RowSource::of(training)) {
    if (!row.values.contains("label")) continue;
    if (row.values.contains("negative")) {
      row.reject(
          "a pair with a score can have no hard negative. Set data.label_field or "
          "data.negative_field to none");
    }
    const std::string label = label_text(row.values["label"]);
    if (!score_in(label) && !may_mean_no_label(label)) return;  // which is refused with its row
    if (score_in(label)) scores.insert(*score_in(label));
  }
  if (scores.size() > 1) return note("learning to put the pairs in the order of their scores");
  refuse(
      "the column {} has no two different scores. To take every pair to belong together, set "
      "data.label_field to none",
      list_of_names(roles.at("label")));
}

void choose_embedder_head(Request& config, const Corpus& corpus) {
  config.data.roles = corpus.training.source->roles();
  const auto has_score = [](const Row& row) { return row.values.contains("label"); };
  if (std::ranges::none_of(RowSource::of(corpus.training), has_score))
    config.data.roles.erase("label");
  if (config.data.roles.contains("label")) check_scored_pairs(corpus.training, config.data.roles);
  ModelConfig& model = config.model;
  if (!model.is_embedder() && !config.sets("model.normalize")) model.normalize = true;
  if (model.pooling == Pooling::kNone || !(model.is_embedder() || config.sets("model.pooling")))
    model.pooling = model.family == Family::kEncoder ? Pooling::kMean : Pooling::kLast;
  model.labels.clear();
}

}  // namespace

TaskKind contrastive_task() {
  return {.name = "contrastive",
          .make = construct<Contrastive>,
          .families = {Family::kEncoder, Family::kDecoder},
          .tokens = padding_token,
          .open = open_partners,
          .choose_head = choose_embedder_head,
          .draws_in_epochs = true,
          .scored_together = kScoredTogether};
}

}  // namespace tapeformer
