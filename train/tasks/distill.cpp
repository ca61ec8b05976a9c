// Distillation (Hinton et al., 2015): at each target, the student learns the teacher's whole
// distribution. The divergence, and answers that the student writes itself, are those of
// generalized knowledge distillation (Agarwal et al., 2023).

#include <cmath>

#include "autograd/ops.h"
#include "train/tasks/judged_metrics.h"
#include "train/tasks/task.h"

namespace tapeformer {
namespace {

class Distill : public Task {
 public:
  using Task::Task;

  // In some steps the student writes the last answer of each chat, and the teacher corrects that.
  void prepare_step(const Transformer& model, Step& step) const override {
    const Settings use = settings();
    if (step.number == 0 || step.random.fork("on policy").uniform() >= use.on_policy) return;
    const std::vector<Answer> answers =
        sample(model, step, step.examples, {.max_tokens = key<int64_t>("max_tokens")});
    for (size_t i = 0; i < answers.size(); ++i) step.examples[i] = answers[i].example;
  }

  Loss loss(const Transformer& model, const Batch& batch) const override {
    return token_loss(model, batch, against(batch.model_of("teacher")));
  }

  // val_loss stays the cross-entropy, and a trained student is scored without its teacher.
  Score score(const Transformer& model, const Batch& batch) const override {
    return score_tokens(model, batch, is_in_a_run() ? against(batch.model_of("teacher")) : nullptr);
  }

  // A teacher may be better than the data, so the loss that the run lowers chooses best.ckpt.
  void finalize_metrics(Score& score) const override {
    Task::finalize_metrics(score);
    if (score.metrics.contains(kObjectiveMetric)) score.main_metric = kObjectiveMetric;
  }

 private:
  struct Settings {
    float temperature, beta, label_weight, on_policy;
  };

  Settings settings() const {
    const auto share = [this](const char* name) {
      require(name, key<double>(name) >= 0 && key<double>(name) <= 1, "must be from 0 to 1");
      return static_cast<float>(key<double>(name));
    };
    const Settings given{static_cast<float>(key<double>("temperature")), share("beta"),
                         share("label_weight"), share("on_policy")};
    require("temperature", given.temperature > 0, "must be above 0");
    if (given.on_policy == 0) return given;
    require("on_policy", base_name() == "chat",
            "needs chats, since running text has no answers for the student to write");
    require("label_weight", given.label_weight == 0,
            "must be 0 under objective.on_policy, or the student would learn its own answers");
    require("max_tokens", key<int64_t>("max_tokens") > 0, "must be 1 or more");
    return given;
  }

  // KL(p, q) for each row of two sets of log-probabilities.
  static Var kl(const Var& p, const Var& q) { return sum(exp(p) * (p - q), -1); }

  // From the forward KL at a beta of 0, through Jensen and Shannon's, to the reverse KL at 1.
  static Var divergence(const Var& teacher, const Var& student, float beta) {
    if (beta == 0) return kl(teacher, student);
    if (beta == 1) return kl(student, teacher);
    const Var first = teacher + std::log(beta), second = student + std::log1p(-beta);
    const Var mixture = first - log_sigmoid(first - second);  // log(exp(first) + exp(second))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture);
  }

  TokenLoss against(const ConstantModel& teacher) const {
    return [teacher, use = settings(), options = loss_options_if_used()](const Var& logits,
                                                                         const Chunk& chunk) {
      const auto softened = [&](const Var& own) {
        return log_softmax(use.temperature == 1 ? own : own / use.temperature);
      };
      Var soft = divergence(softened(chunk.logits(teacher)), softened(logits), use.beta);
      chunk.metrics[kDivergenceMetric] += mean_of(soft);
      if (use.label_weight == 0) return soft;
      return (1 - use.label_weight) * soft +
             use.label_weight * cross_entropy(logits, chunk.targets, options);
    };
  }

  // Only the labels' term has a use for objective.label_smoothing and objective.z_loss.
  LossOptions loss_options_if_used() const {
    return settings().label_weight > 0 ? loss_options() : LossOptions();
  }
};

}  // namespace

TaskKind distill_task() {
  return {.name = "distill",
          .base = "next_token",
          .keys = {{"teacher", std::filesystem::path()},
                   {"temperature", 1.0},
                   {"beta", 0.0},
                   {"label_weight", 0.0},
                   {"on_policy", 0.0},
                   {"max_tokens", int64_t{256}}},
          .make = construct<Distill>,
          .version = "built in",
          .takes_chats = true,
          .tokenizer_key = "teacher"};
}

}  // namespace tapeformer
