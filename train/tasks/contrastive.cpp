// An embedder learns to put each text nearer to its own partner than to any other candidate: the
// partners of the batch's other rows, and all their hard negatives.

#include <algorithm>

#include "autograd/tape.h"
#include "nn/pooling.h"
#include "train/tasks/row_task.h"

namespace tapeformer {
namespace {

// How many vectors each row takes: its text, its partner, and as many negatives as any row has.
int64_t slots_of(std::span<const Example> examples) {
  size_t most = 1;
  for (const Example& example : examples) most = std::max(most, example.others.size());
  return 1 + static_cast<int64_t>(most);
}

class Contrastive : public RowTask {
 public:
  using RowTask::RowTask;

  Tensor joint_part(const Transformer& model, const Batch& batch) const override {
    const NoTape no_tape;
    return vectors_of(model, batch).value();
  }

  // Each batch takes the gradient of the whole step's loss by its own vectors, with the others held
  // constant, and those gradients add up to the true one. It reports its share of that loss.
  Var loss(const Transformer& model, const Batch& batch) const override {
    const int64_t first = batch.examples.data() - batch.step.data();
    const int64_t end = first + std::ssize(batch.examples), all = std::ssize(batch.step);
    std::vector<Var> parts = {vectors_of(model, batch)};
    if (first > 0) parts.insert(parts.begin(), slice(Var(batch.joint), 0, 0, first));
    if (end < all) parts.push_back(slice(Var(batch.joint), 0, end, all));
    const Var total = sum(losses(logits_of(concat(parts, 0), batch.step)));
    const Var share =
        Var(total.value()) * (static_cast<float>(end - first) / static_cast<float>(all));
    return apply_op({"share_of_loss", {total}}, share.value(),
                    [](const Gradients& g) { g.add(0, g.output()); });
  }

  int64_t scored_together() const override { return 64; }

  Score score(const Transformer& model, std::span<const Example> examples,
              const Hooks* hooks) const override {
    Score score{.metrics = {{"accuracy", {}}}};
    if (examples.empty()) return score;
    Batch batch = collate(examples);
    batch.input.hooks = hooks;
    const Var vectors(joint_part(model, batch));
    const Var logits = logits_of(vectors, examples);
    const Tensor each = losses(logits).value();
    const int64_t candidates = logits.shape()[1];
    for (int64_t i = 0; i < std::ssize(examples); ++i) {
      const auto row = logits.value().floats().subspan(i * candidates, candidates);
      const float own = row[i * (slots_of(examples) - 1)];
      score.loss += {each.floats()[i], 1};
      score.metrics["accuracy"] += {own == std::ranges::max(row) ? 1.0 : 0.0, 1};
      if (!std::isnan(examples[i].score)) score.outcomes.push_back({examples[i].score, own});
    }
    return score;
  }

  // Pairs that come with scores are judged by how their cosines rank.
  void conclude(Score& score) const override {
    if (!score.outcomes.empty()) score.metrics["spearman"] = {spearman(score.outcomes), 1};
  }

  double frequency_loss(const Dataset& /*training*/, const Dataset& validation,
                        int64_t most) const override {
    const int64_t rows = std::min({most, validation.size(), scored_together()});
    return std::log(static_cast<double>(rows * std::ssize(validation.at(0).others)));
  }

  Columns input_columns(const DataConfig& data) const override { return {text_column(data)}; }

  std::vector<OrderedJson> predict(const Transformer& model, std::span<const Row> rows,
                                   int64_t /*tokens*/) const override {
    const Tokenizer::Encode encode = tokenizer_.encoder();
    std::vector<Example> examples;
    int64_t cropped = 0;
    for_rows(rows, [&](const Row& row, int64_t /*number*/) {
      examples.push_back(input_of(encode(trimmed(row.text("text"))), {}, cropped));
    });
    note_cropped(cropped, "the input");
    std::vector<OrderedJson> results(rows.size());
    for_outputs(model, examples, [&](size_t index, std::span<const float> vector) {
      results[index]["embedding"] = std::vector(vector.begin(), vector.end());
    });
    return results;
  }

 private:
  // As sentence-transformers does.
  static std::string trimmed(std::string_view text) {
    return std::string(without_trailing_space(without_leading_space(text)));
  }

  // [rows, slots, width], each of length 1. All the texts go through the model as one batch.
  static Var vectors_of(const Transformer& model, const Batch& batch) {
    const int64_t slots = slots_of(batch.step);
    std::vector<Example> texts;
    Ids places, keys;
    for (size_t row = 0; row < batch.examples.size(); ++row) {
      const Example& example = batch.examples[row];
      for (int64_t slot = 0; slot < slots; ++slot) {
        if (slot <= std::ssize(example.others)) {
          texts.emplace_back().tokens = slot == 0 ? example.tokens : example.others[slot - 1];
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

  // [rows, candidates]. A copy of a row's own text or partner elsewhere is no negative, and is
  // masked.
  Var logits_of(const Var& vectors, std::span<const Example> examples) const {
    const int64_t rows = vectors.shape()[0], each = vectors.shape()[1] - 1,
                  width = vectors.shape()[2];
    std::vector<float> mask;
    for (const Example& example : examples) {
      for (const Example& other : examples) {
        for (int64_t slot = 0; slot < each; ++slot) {
          const bool is_own = &other == &example && slot == 0;
          const bool is_negative =
              slot < std::ssize(other.others) && other.others[slot] != example.others[0] &&
              other.others[slot] != example.tokens && (slot > 0 || other.tokens != example.tokens);
          mask.push_back(is_own || is_negative ? 0 : -1e4F);
        }
      }
    }
    const Var texts = reshape(slice(vectors, 1, 0, 1), {rows, width});
    const Var candidates = reshape(slice(vectors, 1, 1, each + 1), {rows * each, width});
    return matmul(texts, transpose(candidates)) *
               static_cast<float>(config_.objective.similarity_scale) +
           Var(Tensor::from_floats({rows, rows * each}, mask));
  }

  static Var losses(const Var& logits) {
    const int64_t rows = logits.shape()[0];
    Ids own;
    for (int64_t row = 0; row < rows; ++row)
      own.push_back(static_cast<int32_t>(row * (logits.shape()[1] / rows)));
    return cross_entropy(logits, Tensor::from_ints({rows}, own));
  }

  std::unique_ptr<Dataset> examples_of(const Split& split, Need /*need*/) const override {
    const Tokenizer::Encode encode = tokenizer_.encoder();
    std::vector<Example> examples;
    int64_t cropped = 0;
    const bool has_scores =
        split.end > split.begin && RowSource::of(split)[0].values.contains("label");
    for_rows(split, [&](const Row& row, int64_t /*number*/) {
      const auto input = [&](const std::string& text) {
        return input_of(encode(trimmed(text)), {}, cropped);
      };
      Example& example = examples.emplace_back(input(row.text("text")));
      example.targets[0] = 0;  // so that each row counts once
      example.others = {input(row.text("pair")).tokens};
      for (const Json& negative : member(row.values, "negative")) {  // one text, or a list
        if (!negative.is_string()) refuse("a hard negative must be a text");
        example.others.push_back(input(negative).tokens);
      }
      const std::optional<double> score =
          has_scores ? number_in_text(label_text(member(row.values, "label"))) : NAN;
      if (!score) refuse("a pair's score must be a number");
      example.score = static_cast<float>(*score);
    });
    note_cropped(cropped, split.name);
    return dataset_of_rows(split, std::move(examples), true);
  }
};

std::shared_ptr<Source> open_partners(const Paths& /*paths*/, const Paths& files,
                                      const DataConfig& config) {
  Columns columns = {text_column(config), pair_column(config, Column::kRequiredOrLast),
                     label_column(config, Column::kOptional)};
  columns.push_back({"negative",
                     "data.negative_field",
                     {},
                     {"negative", "negatives", "hard_negative", "hard_negatives"},
                     Column::kOptional});
  columns.back().named = config.negative_field;
  columns[1].usual.emplace_back("answer");
  std::rotate(columns.begin() + 1, columns.begin() + 2,
              columns.end());  // the pair may be the column that is left
  return std::make_shared<RowSource>(identify_rows(files, config), [&](const DataFile& file) {
    return read_rows(file, config, columns);
  });
}

void choose_embedder_head(Config& config, const Corpus& corpus) {
  for_rows(corpus.training, [](const Row& row, int64_t /*number*/) {
    if (!row.values.contains("label")) return;
    refuse(
        "this row has a label or a score, but contrastive training takes every pair to belong "
        "together. "
        "Keep the pairs that do, and drop that column. Scored pairs can be data.validation_path");
  });
  ModelConfig& model = config.model;
  if (!model.is_embedder() && !config.origins.contains("model.normalize")) model.normalize = true;
  if (model.pooling == Pooling::kNone ||
      !(model.is_embedder() || config.origins.contains("model.pooling")))
    model.pooling = model.family == Family::kEncoder ? Pooling::kMean : Pooling::kLast;
  model.labels.clear();
}

}  // namespace

TaskKind contrastive_task() {
  return {.name = "contrastive",
          .families = {Family::kEncoder, Family::kDecoder},
          .make = construct<Contrastive>,
          .tokens = padding_token,
          .open = open_partners,
          .choose_head = choose_embedder_head,
          .draws_in_epochs = true};
}

}  // namespace tapeformer
