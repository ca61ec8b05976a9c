// Direct preference optimization (Rafailov et al., 2023). Of two answers to a prompt, the chosen
// one is to gain on the rejected one, as measured against the model before training.

#include <algorithm>
#include <cmath>

#include "autograd/ops.h"
#include "train/tasks/judged_metrics.h"
#include "train/tasks/task.h"

namespace tapeformer {
namespace {

class Dpo : public Task {
 public:
  using Task::Task;

  double divisor(std::span<const Example> pairs) const override {
    return static_cast<double>(pairs.size());
  }

  Loss loss(const Transformer& model, const Batch& batch) const override {
    const Settings use = settings();
    const Side chosen = side_of(model, batch, use), rejected = side_of(model, batch.other(0), use);
    const Var margin = chosen.reward - rejected.reward;  // [pairs]
    Var losses = preference_loss(margin, use);
    // It is a mean over the tokens of the whole step. Validation leaves it out, and so compares.
    if (use.sft_weight > 0 && batch.step->number > 0) {
      const std::vector<Example>& all = batch.step->examples;
      const auto pairs_per_token = static_cast<float>(divisor(all) / count_targets(all));
      losses = losses - chosen.log_prob * (use.sft_weight * pairs_per_token);
    }
    const Var is_right = compare(chosen.reward, Comparison::kGreater, rejected.reward);
    const RunningMean drop{mean_of(chosen.drop).total,
                           static_cast<double>(count_targets(batch.examples))};
    return {losses,
            {{"accuracy", mean_of(cast(is_right, DType::kF32))},
             {"margin", mean_of(margin)},
             {kChosenDrop, drop},
             {"chosen_reward", mean_of(chosen.reward)},
             {"rejected_reward", mean_of(rejected.reward)},
             {"chosen_log_prob", mean_of(chosen.log_prob)},
             {"rejected_log_prob", mean_of(rejected.log_prob)}}};
  }

  Score score(const Transformer& model, const Batch& batch) const override {
    return score_own_loss(model, batch);
  }

  // Accuracy reaches 1 early, and the loss then breaks the ties.
  void finalize_metrics(Score& score) const override { score.main_metric = "accuracy"; }

  std::optional<double> baseline_loss(const Dataset& /*training*/, const Dataset& /*validation*/,
                                      const Score& /*score*/) const override {
    return preference_loss(Var(Tensor::zeros({1})), settings()).value().item();
  }

 private:
  struct Settings {
    float beta, sft_weight;
    std::string loss_type;
  };
  // Each is [pairs].
  struct Side {
    Var log_prob, drop, reward;
  };

  Settings settings() const {
    const Settings given{static_cast<float>(key<double>("beta")),
                         static_cast<float>(key<double>("sft_weight")),
                         choice("loss_type", {"sigmoid", "hinge", "ipo"})};
    require("beta", given.beta > 0, "must be above 0, or the loss cannot move. 0.1 is usual");
    require("sft_weight", given.sft_weight >= 0, "must be 0 or more");
    return given;
  }

  static Side side_of(const Transformer& model, const Batch& answers, const Settings& use) {
    const Var before = sum(log_probs(answers.initial(), answers), -1);
    const Var now = sum(log_probs(model, answers), -1);
    std::vector<float> scales;
    for (const Example& answer : answers.examples) {
      const auto tokens = static_cast<float>(count_targets({&answer, 1}));
      scales.push_back(use.loss_type == "ipo" ? use.beta / tokens : use.beta);
    }
    return {now, before - now,
            (now - before) * Var(Tensor::from_floats({std::ssize(scales)}, scales))};
  }

  static Var preference_loss(const Var& margin, const Settings& use) {
    if (use.loss_type == "sigmoid") return -log_sigmoid(margin);
    if (use.loss_type == "hinge") return clamp(1 - margin, 0, INFINITY);
    const Var miss = (margin - 0.5F) / use.beta;
    return miss * miss;
  }

  // All that an example has before its answer.
  static std::span<const int32_t> prompt_of(const Example& example) {
    const auto first =
        std::ranges::find_if(example.targets, [](int32_t id) { return id != kNoTarget; });
    return std::span(example.tokens).first(first - example.targets.begin() + 1);
  }

  // A pair says nothing if its answers are the same, or answer different questions.
  std::unique_ptr<Dataset> examples_of(const Split& split, Need /*need*/) const override {
    settings();
    return rows_of(split, [this](const RowFields& row) -> std::optional<Example> {
      Example chosen = answer(row, row.at("chosen"));
      const Example rejected = answer(row, row.at("rejected"));
      if (chosen.tokens == rejected.tokens ||
          !std::ranges::equal(prompt_of(chosen), prompt_of(rejected)))
        return std::nullopt;
      chosen.others = {rejected};
      return chosen;
    });
  }
};

}  // namespace

TaskKind dpo_task() {
  return {.name = "dpo",
          .base = "chat",
          .keys = {{"beta", 0.1}, {"loss_type", std::string("sigmoid")}, {"sft_weight", 0.0}},
          .columns = {"chosen", "rejected"},
          .make = construct<Dpo>,
          .version = "built in",
          .prompt = TaskKind::kOptionalPrompt};
}

}  // namespace tapeformer
