// An embedder learns to put each text nearer to its own partner than to any other candidate: the
// partners of the batch's other rows, and all their hard negatives.

#include <algorithm>
#include <set>

#include "autograd/tape.h"
#include "nn/pooling.h"
#include "train/data/records.h"
#include "train/tasks/labels.h"
#include "train/tasks/metrics.h"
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
    const Var total = sum(losses(logits_of(concat(parts, 0), competitors(step, false))));
    const Var share =
        Var(total.value()) * (static_cast<float>(end - first) / static_cast<float>(all));
    return apply_op({"share_of_loss", {total}}, share.value(),
                    [](const Gradients& g) { g.add(0, g.output()); });
  }

  Score score(const Transformer& model, const Batch& batch) const override {
    const std::span<const Example> examples = batch.examples;
    Score score{.metrics = {{"accuracy", {}}}};
    const Var vectors = vectors_of(model, batch, examples);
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
    if (!score.outcomes.empty()) score.metrics["spearman"] = {spearman(score.outcomes), 1};
    RowTask::finalize_metrics(score);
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
      loss += {partner_baseline_loss(batch), static_cast<double>(batch.size())};
      batch.clear();
    }
    return loss.value();
  }

  std::string show(const Example& example) const override {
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

  // One text, or a list of them, which a table's cell holds as JSON.
  static Names texts_in(const Row& row, const char* role) {
    OrderedJson value = member(row.values, role);
    const std::string cell = value.is_string() ? value.get<std::string>() : "";
    if (cell.starts_with("['") && cell.ends_with("']"))
      refuse("the {} is a list as Python prints one. Write it as JSON, or a column for each", role);
    if (cell == "[]" || (cell.starts_with("[\"") && cell.ends_with("\"]")))
      value = parse_ordered_json(cell, row.place);
    Names texts;
    for (const OrderedJson& item : value) {
      if (item.is_structured()) refuse("the {} must be a text, or a list of texts", role);
      if (!item.is_null())
        texts.push_back(item.is_string() ? item.get<std::string>() : item.dump());
    }
    return texts;
  }

  // A row with a list of partners gives an example for each.
  std::unique_ptr<Dataset> examples_of(const Split& split, Need /*need*/) const override {
    const Tokenizer::Encode encode = tokenizer_.encoder();
    const bool has_scores = std::ranges::any_of(
        RowSource::of(split), [](const Row& row) { return row.values.contains("label"); });
    std::vector<Example> examples;
    for_rows(split, [&](const Row& row, int64_t number) {
      const std::optional<double> score =
          has_scores ? score_in(label_text(member(row.values, "label"))) : NAN;
      if (!score) refuse("a pair's score must be a number");
      for (const std::string& partner : texts_in(row, "pair")) {
        Example& example = examples.emplace_back(input_of_text(row.text("text"), encode));
        if (has_scores) example.values["score"] = {*score};
        example.row = number;
        example.values["hashes"] = {hash_of_text(row.text("text"))};
        Names others = texts_in(row, "negative");
        others.insert(others.begin(), partner);
        for (const std::string& text : others) {
          example.truncated |= example.others.emplace_back(input_of_text(text, encode)).truncated;
          example.values["hashes"].push_back(hash_of_text(text));
        }
      }
    });
    note_truncated(examples, split);
    return dataset_of_rows(split, std::move(examples), true);
  }
};

std::shared_ptr<Source> open_partners(const Paths& /*paths*/, const Paths& files,
                                      const DataConfig& config) {
  Column pair = pair_column(config, Column::kRequiredOrLast);
  pair.usual.push_back({"pos", "positives", "positive_passage", "answer"});
  Column score = label_column(config, Column::kOptional);
  score.usual.push_back({"sim", "similar", "is_similar", "relatedness", "relevant", "is_relevant",
                         "match", "is_match", "duplicate", "is_paraphrase", "cosine", "rating",
                         "scores", "value"});
  const Column negative{.role = "negative",
                        .key = "data.negative_field",
                        .named = names_in(config.negative_field),
                        .usual = {{"negative", "negatives", "hard_negative", "hard_negatives",
                                   "neg", "hard_neg", "negative_passage", "negative_passages"}},
                        .need = Column::kOptional,
                        .gathers = true};
  const Columns columns = {text_column(config), pair, score, negative};
  return std::make_shared<RowSource>(
      identify_rows(files, config), config,
      [&](const DataFile& file) { return stream_rows(file, config, columns); },
      RowRules{.ignored_in_copies = {"label", "negative"}});
}

void choose_embedder_head(Request& config, const Corpus& corpus) {
  config.data.roles = corpus.training.source->roles();
  for_rows(corpus.training, [&](const Row& row, int64_t /*number*/) {
    if (!row.values.contains("label")) return;
    refuse(
        "the column {} has a label or a score, but contrastive training takes every pair to belong "
        "together. Keep the pairs that do, and set data.label_field to none. Scored pairs can be "
        "data.validation_path",
        list_of_names(config.data.roles.at("label")));
  });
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
