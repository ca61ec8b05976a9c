#include "train/runs/pacer.h"

#include <algorithm>
#include <cmath>

#include "train/engine/evaluation.h"
#include "train/models/sizing.h"
#include "train/runs/data_size.h"

namespace tapeformer {

Pacer::Pacer(RunSetup& run, const RunOptions& options, const Stopwatch& since_start)
    : run_(run),
      options_(options),
      since_start_(since_start),
      is_active_(run.config.train.minutes && run.state.step == 0) {}

void Pacer::estimate_steps() {
  if (!is_active_) return;
  const double minutes = *run_.config.train.minutes;
  trial_seconds_ = time_a_step();
  ending_seconds_ = time_the_ending();
  most_steps_ = most_steps();
  set_steps(as_the_leader_has_it(affordable_steps(trial_seconds_)));
  if (run_.config.train.steps == most_steps_) {
    note(
        fmt::format("there is little text for {:g} minutes. The run stops after {} passes over it, "
                    "since more would only memorise it",
                    minutes, kMostPasses));
  } else if (const double other = since_start_.seconds() + ending_seconds_; other > 45 * minutes) {
    note(
        fmt::format("reading the data and scoring the validation split take {} in all, so the run "
                    "will overrun its train.minutes. Raise that, or give less data",
                    format_duration(other)));
  }
}

bool Pacer::revise_steps() {
  TrainConfig& train = run_.config.train;
  const int64_t step = run_.state.step;
  if (step == 1) since_step_1_ = {};  // that one also had to allocate
  if (!is_active_ || step < 2 || step == train.steps) return false;
  const double tolerance = 0.02 * 60 * *train.minutes;  // in seconds
  if (!options_.ranks.any(since_check_.seconds() > tolerance)) return false;
  since_check_ = {};

  constexpr double kTrialSteps = 2;  // what the first estimate counts for
  const double seconds_each = (since_step_1_.seconds() + kTrialSteps * trial_seconds_) /
                              (static_cast<double>(step - 1) + kTrialSteps);
  int64_t steps = std::max(step + 1, affordable_steps(seconds_each));
  if (static_cast<double>(std::abs(steps - train.steps)) * seconds_each < tolerance)
    steps = train.steps;
  steps = as_the_leader_has_it(steps);
  if (steps == train.steps) return false;
  if (!train.revisions.empty() ||
      step > steps_before_decay(run_.config.schedule, std::min(steps, train.steps)))
    train.revisions.insert(train.revisions.end(), {step, train.steps});
  set_steps(steps);
  return true;
}

// With rates of zero, and an optimizer of its own.
double Pacer::time_a_step() {
  Config still = run_.config;
  OptimizerConfig& rates = still.optimizer;
  rates.matrix_lr = rates.embedding_lr = rates.head_lr = rates.lr = 0;
  Trainer trainer(still, *run_.model, run_.task);
  if (options_.ranks.count > 1) trainer.join(options_.ranks);
  const double seconds = std::min(1.0, 0.5 * *still.train.minutes);
  std::vector<double> times;
  for (const Stopwatch in_all; options_.ranks.any(times.empty() || in_all.seconds() < seconds);) {
    const Stopwatch watch;
    trainer.step(run_.training->draw(still.seed, 1 + std::ssize(times), still.train.batch_size));
    times.push_back(watch.seconds());
  }
  std::ranges::sort(times);
  return times[(times.size() - 1) / 2];
}

double Pacer::time_the_ending() const {
  const int64_t all = run_.validation->size();
  const int64_t sample = std::min(all, run_.config.train.batch_size * options_.ranks.count);
  const Precision as_at_the_end(DType::kF32);
  const auto time_a_sample = [&] {
    const Stopwatch watch;
    evaluate(*run_.model, *run_.task, *run_.validation, {sample, options_.ranks});
    return watch.seconds();
  };
  // The first call also sets up its kernels. The last step scores the fixed windows too.
  const double seconds = std::min(time_a_sample(), time_a_sample());
  const int64_t windows = run_.config.train.eval_windows;
  return seconds * static_cast<double>(all + (windows < all ? windows : 0)) /
         static_cast<double>(sample);
}

// However long the rest takes, training gets a quarter of the budget.
int64_t Pacer::affordable_steps(double seconds_each) const {
  const double budget = 60 * *run_.config.train.minutes;
  const double left = budget - since_start_.seconds() - ending_seconds_;
  const double steps = std::max(static_cast<double>(run_.state.step) + left / seconds_each,
                                budget / 4 / seconds_each);
  return std::llround(std::clamp(steps, 1.0, static_cast<double>(most_steps_)));
}

// Under data.weights, each source's passes count by its share of the batches.
int64_t Pacer::most_steps() const {
  const OrderedJson size = data_size(run_);
  double passes = size["sources"].empty() ? size["passes"].get<double>() : 0;
  for (const OrderedJson& source : size["sources"])
    passes += source["share"].get<double>() * source["passes"].get<double>();
  const double steps = kMostPasses * static_cast<double>(run_.config.train.steps) / passes;
  return std::llround(std::clamp(steps, 1.0, 1e9));
}

// Each rank has a clock of its own.
int64_t Pacer::as_the_leader_has_it(int64_t steps) const {
  return options_.ranks.largest(options_.ranks.leads() ? static_cast<int>(steps) : 0);
}

void Pacer::set_steps(int64_t steps) {
  run_.config.train.steps = steps;
  run_.trainer->set_length(run_.config.train);
}

}  // namespace tapeformer
