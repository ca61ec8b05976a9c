#include "train/runs/failure_watch.h"

#include <fmt/format.h>

#include <algorithm>

namespace tapeformer {
namespace {

constexpr int64_t kSmoothedSteps = 21;

}  // namespace

// A median ignores a brief spike, and follows a lasting one at the very step that it begins.
void FailureWatch::add(const Metrics& line, int64_t steps) {
  if (failure_ || line.step == 0) return;
  if (!std::isfinite(line.loss) || !std::isfinite(line.grad_norm)) return add_divergence();
  if (std::ssize(window_) == kSmoothedSteps) window_.pop_front();
  window_.push_back({line.step, line.loss, line.lr});
  if (std::ssize(window_) < kSmoothedSteps) return;
  judge(median_of_last(kSmoothedSteps), window_[kSmoothedSteps / 2], window_.back(), steps);
}

double FailureWatch::median_of_last(int64_t steps) const {
  std::vector<Step> sorted(window_.end() - steps, window_.end());
  std::ranges::sort(sorted, {}, &Step::loss);
  return sorted[steps / 2].loss;
}

// The short median sees a rise that is too recent for the long one.
bool FailureWatch::is_failing() const {
  return !failure_ && has_learnt() &&
         std::max(median_of_last(kSmoothedSteps), median_of_last(5)) > halfway();
}

void FailureWatch::add_divergence() {
  if (!failure_) failure_ = {Failure::kNotFinite, sound_.number + 1};
}

bool FailureWatch::has_learnt() const {
  return guessing_ && lowest_ <= *guessing_ - 0.1 * std::abs(*guessing_);
}

// `loss` is the smoothed loss at the step `middle`.
void FailureWatch::judge(double loss, const Step& middle, const Step& newest, int64_t steps) {
  if (!guessing_) guessing_ = loss;
  lowest_ = std::min(lowest_, loss);
  if (has_learnt()) {
    if (loss <= halfway()) {
      sound_ = middle;
      for (const Step& step : window_) {  // a rise too recent for the median may be a failure's
        if (step.number > middle.number && step.loss > halfway()) break;
        if (step.number > middle.number) sound_ = step;
      }
    } else if (middle.number - sound_.number >= std::max<int64_t>(40, steps / 10)) {
      failure_ = {Failure::kSpike, sound_.number + 1};
    }
  } else if (sound_.number == 0 || loss < sound_.loss - 0.01 * std::abs(*guessing_)) {
    sound_ = {middle.number, loss, middle.rate};
  } else if (finds_plateaus_ && newest.number - std::max(sound_.number, warmup_steps_) >=
                                    std::max<int64_t>(100, steps / 4)) {
    failure_ = {Failure::kPlateau, sound_.number + 1};
  }
}

std::optional<double> FailureWatch::largest_stable_rate() const {
  if (sound_.number == 0 || !has_learnt()) return std::nullopt;
  return sound_.rate;
}

std::string failure_rule() {
  return "The test takes the median training loss of the 21 steps around each step. A run has "
         "learnt once that is a tenth below the loss of guessing. It fails by a spike if it then "
         "loses half of its gain over guessing, and stays there for a tenth of its steps, or 40 if "
         "that is more. It fails by a plateau if it has not learnt, and gains under 1% in a "
         "quarter of its steps, or 100, after the warm-up. It also fails if a value is not finite.";
}

std::string ramp_ending(const Summary& summary) {
  if (summary.was_failing) return "was failing when the ramp ended";
  if (summary.largest_stable_lr)
    return summary.failure ? name_of(summary.failure->kind) : "never failed";
  if (!summary.failure) return "never learnt: give the ramp more steps";
  // Rates that are too low leave the loss where it began, short even of guessing.
  const double loss = summary.at_last_step().val_loss.value_or(NAN);
  const bool is_unmoved = std::abs(loss / summary.first_loss.value_or(NAN) - 1) < 0.1 &&
                          loss > 1.1 * summary.baseline_loss.value_or(NAN);
  return fmt::format("never learnt: start the ramp {}", is_unmoved ? "higher" : "lower");
}

std::string describe(const Failure& failure) {
  constexpr std::array kWords = {"the loss stopped falling before the run had learnt",
                                 "the loss rose and did not come back",
                                 "the run broke down, until a value was not finite"};
  return fmt::format("from step {}, {}", failure.step, kWords.at(failure.kind));
}

std::string why_abandoned(const Summary& summary) {
  return summary.failure ? describe(*summary.failure) : summary.stop_reason;
}

}  // namespace tapeformer
