// Group relative policy optimization (Shao et al., 2024). The model answers each prompt several
// times, and moves towards the answers that a reward scores above the rest of their group.
//
// Samples serve one update, so the ratio of the new policy to the old is 1, and is never clipped.

#include <algorithm>
#include <cmath>

#include "autograd/ops.h"
#include "train/tasks/judged_metrics.h"
#include "train/tasks/rewards.h"

namespace tapeformer {
namespace {

class Grpo : public Task {
 public:
  using Task::Task;

  // Replaces the step's prompts with answers, each with its advantage and its weight in the loss.
  void prepare_step(const Transformer& model, Step& step) const override {
    const Settings use = settings();
    const int64_t size = use.answers.count;
    const std::vector<Answer> answers = sample(model, step, step.examples, use.answers);
    const std::vector<float> rewards = rewards_of(step, answers, size);
    const Spread of_step = spread_of(rewards);
    // A step in which no answer is scored has no reward to log. Validation sums over batches.
    if (of_step.mean.count > 0 || step.number == 0) step.metrics[kRewardMetric] = of_step.mean;
    step.logged_loss = -of_step.mean.value();

    step.examples.clear();
    double tokens = 0;
    bool any_differ = false;
    for (int64_t first = 0; first < std::ssize(answers); first += size) {
      const Spread group = spread_of(std::span(rewards).subspan(first, size));
      any_differ |= group.deviation > 0;
      step.metrics[kRewardDeviation] += {group.deviation, 1};
      step.metrics["alike_groups"] += {group.deviation > 0 ? 0.0 : 1.0, 1};
      const double deviation = (use.scale_rewards == "batch" ? of_step : group).deviation;
      const double scale = use.scale_rewards == "none" ? 1 : deviation + 1e-4;
      for (int64_t i = first; i < first + size; ++i) {
        const Answer& answer = answers[i];
        const auto length = static_cast<double>(answer.ids.size());
        step.metrics["answer_tokens"] += {length, 1};
        step.metrics["truncated"] += {answer.ended ? 0.0 : 1.0, 1};
        const bool counts = answer.ended || !use.mask_truncated;
        const double advantage =
            std::isnan(rewards[i]) ? 0 : (rewards[i] - group.mean.value()) / scale;
        tokens += counts ? length : 0;
        // An answer with no gradient needs no pass. It still counts in the divisor.
        if (!counts || (advantage == 0 && use.beta == 0)) continue;
        Example& example = step.examples.emplace_back(answer.example);
        example.values["advantage"] = {advantage};
        example.values["weight"] = {use.loss_type == "grpo" ? 1 / length : 1};
      }
    }
    const auto count = static_cast<double>(answers.size());
    const double divisor = use.loss_type == "dapo" ? tokens
                           : use.loss_type == "grpo"
                               ? count
                               : count * static_cast<double>(use.answers.max_tokens);
    for (Example& example : step.examples) example.values["weight"][0] /= divisor;
    if (!any_differ || step.examples.empty()) ask_to_stop(step, of_step, any_differ);
    if (step.examples.empty())
      step.examples.emplace_back(answers[0].example).values = {{"advantage", {0}}, {"weight", {0}}};
  }

  double divisor(std::span<const Example> /*examples*/) const override { return 1; }

  Loss loss(const Transformer& model, const Batch& batch) const override {
    return token_loss(
        model, batch,
        [use = settings(), initial = batch.initial](const Var& logits, const Chunk& chunk) {
          const auto log_prob = [&](const Var& own) {
            const auto temperature = static_cast<float>(use.answers.sampling.temperature);
            return -cross_entropy(temperature == 1 ? own : own / temperature, chunk.targets);
          };
          const Var now = log_prob(logits);
          Var losses = -exp(now - Var(now.value())) * chunk.value("advantage");
          if (use.beta > 0) {
            const Var gap = log_prob(chunk.logits(initial())) - now;
            const Var kl = exp(gap) - gap - 1;
            chunk.metrics["kl"] += mean_of(kl);
            losses = losses + use.beta * kl;
          }
          return losses * chunk.value("weight");
        });
  }

  // What training lowers is minus the mean reward, so that is val_loss.
  Score score(const Transformer& model, const Batch& batch) const override {
    Step step{.examples = {batch.examples.begin(), batch.examples.end()}};
    prepare_step(model, step);
    const RunningMean reward = step.metrics.at(kRewardMetric);
    const auto size = static_cast<double>(settings().answers.count);
    return {.loss = {-reward.total / size, reward.count / size}, .metrics = step.metrics};
  }

  void finalize_metrics(Score& score) const override { score.main_metric = kRewardMetric; }

 private:
  struct Settings {
    AnswerOptions answers;
    float beta;
    std::string loss_type, scale_rewards;
    bool mask_truncated;
  };
  struct Spread {
    RunningMean mean;
    double deviation = 0;
  };

  Settings settings() const {
    const Settings given{
        {key<int64_t>("group_size"), key<int64_t>("max_tokens"), {key<double>("temperature")}},
        static_cast<float>(key<double>("beta")),
        choice("loss_type", {"dapo", "grpo", "dr_grpo"}),
        choice("scale_rewards", {"group", "batch", "none"}),
        key<bool>("mask_truncated")};
    require("group_size", given.answers.count >= 2 && given.answers.count <= 1024,
            "must be from 2 to 1024, since an answer is compared with the rest of its group");
    require("max_tokens", given.answers.max_tokens > 0, "must be 1 or more");
    require("temperature", given.answers.sampling.temperature > 0,
            "must be above 0, or a group's answers would all be the same");
    require("beta", given.beta >= 0, "must be 0 or more");
    return given;
  }

  // Of the rewards that apply.
  static Spread spread_of(std::span<const float> rewards) {
    Spread spread;
    for (const float reward : rewards) {
      if (!std::isnan(reward)) spread.mean += {reward, 1};
    }
    for (const float reward : rewards)
      spread.deviation += std::isnan(reward) ? 0 : std::pow(reward - spread.mean.value(), 2);
    spread.deviation = std::sqrt(spread.deviation / std::max(1.0, spread.mean.count - 1));
    return spread;
  }

  // Each rank scores whole groups.
  std::vector<float> rewards_of(Step& step, std::span<const Answer> answers, int64_t size) const {
    return step.share(std::ssize(answers) / size, size, [&](int64_t first, int64_t end) {
      return score_answers(*this, step, answers.subspan(first * size, (end - first) * size));
    });
  }

  // A run that has learnt something gets longer to find more.
  void ask_to_stop(const Step& step, const Spread& rewards, bool any_differ) const {
    const int64_t patience = step.number <= 10 ? 10 : 20;
    const std::string cause =
        any_differ ? "objective.mask_truncated hid every answer that could teach the model. Raise "
                     "objective.max_tokens"
        : rewards.mean.count == 0
            ? "the reward applied to no answer, so there is nothing to learn from"
            : "in every group, all the answers got the same reward"
              ", so there is no gradient. If that is the best reward, the task is learnt. If not, "
              "look at the samples, "
              "and give part of the reward for a partly right answer, raise objective.max_tokens "
              "or objective.temperature, or first "
              "fine-tune on a few right answers";
    stop_run("step after step, " + cause, patience);
  }

  std::unique_ptr<Dataset> examples_of(const Split& split, Need /*need*/) const override {
    settings();
    const Reward reward = reward_of(*this);
    return rows_of(split, [&](const RowFields& row) {
      if (reward.check_row) reward.check_row(*this, row);
      return question(row);
    });
  }
};

}  // namespace

TaskKind grpo_task() {
  return {.name = "grpo",
          .base = "chat",
          .keys = {{"reward", std::string()},
                   {"pattern", std::string()},
                   {"group_size", int64_t{8}},
                   {"max_tokens", int64_t{256}},
                   {"temperature", 1.0},
                   {"beta", 0.0},
                   {"loss_type", std::string("dapo")},
                   {"scale_rewards", std::string("group")},
                   {"mask_truncated", false}},
          .make = construct<Grpo>,
          .version = "built in",
          .prompt = TaskKind::kPrompt,
          .keeps_other_columns = true};
}

}  // namespace tapeformer
