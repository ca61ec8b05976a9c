// The sentences that open a report.

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "train/config/config_keys.h"
#include "train/lab/plot/svg.h"
#include "train/lab/scaling.h"
#include "train/lab/study.h"

namespace tapeformer {
namespace {

using Sentences = std::vector<std::string>;

constexpr std::array kWaysToFail = {RunOutcome::kOverfit, RunOutcome::kStalled,
                                    RunOutcome::kDiverged};
bool fails(const RunRecord& run) { return std::ranges::count(kWaysToFail, run.outcome()) > 0; }
bool always_trains(const Arm& arm) {
  return arm.count(RunOutcome::kTrained) == std::ssize(arm.runs);
}

// What the diagnostics show that goes with failing, by the marks of Wortsman et al. 2023.
std::string symptoms(const RunRecord& run) {
  if (run.diagnostics.empty()) return "";
  double largest_logit = 0;
  for (const Diagnostics& line : run.diagnostics) {
    for (const double logit : line.layers[kLargestLogit])
      largest_logit = std::fmax(largest_logit, logit);
  }
  std::string text;
  if (largest_logit > 1e3) {
    text += fmt::format(" Attention logits grew to {}, and past about 1,000 they harm training.",
                        short_number(largest_logit));
  }
  const std::vector<double>& gradients = run.diagnostics.back().layers[kGradientNorm];
  if (gradients.size() > 1 && gradients.front() < 0.01 * gradients.back()) {
    text += fmt::format(" By step {}, the first layer's gradient was {} of the last's.",
                        run.diagnostics.back().step,
                        short_number(gradients.front() / gradients.back()));
  }
  return text;
}

Sentences about_one_run(const RunRecord& run) {
  if (run.failed) return {"The run failed."};
  if (!run.summary) return {"The run has not stopped yet, or was killed."};
  const Summary& summary = *run.summary;
  if (run.outcome() == RunOutcome::kDiverged) {
    return {fmt::format("The run diverged at step {}: a value stopped being finite.{}",
                        summary.steps, symptoms(run))};
  }
  if (!summary.val_loss) return {fmt::format("The run was interrupted at step {}.", summary.steps)};
  if (verdict_of(summary) == RunOutcome::kUnjudged) {
    return {fmt::format(
        "After {} of {} steps the run's validation loss is {}. It is unjudged, since its objective "
        "gives no baseline_loss to compare that with.{}",
        summary.steps, run.config.train.steps, run.describe_loss(run.last_val_loss()),
        symptoms(run))};
  }
  const FinalScores last = summary.at_last_step();
  const double guessing = summary.baseline_loss.value_or(NAN);
  Sentences sentences = {fmt::format(
      "The run {}{}. After {} of {} steps its validation loss is {}, where guessing with no regard "
      "to the input scores {}.{}",
      run.outcome() == RunOutcome::kUnfinished ? "is unfinished, and so far it has " : "",
      name_of(verdict_of(summary)), summary.steps, run.config.train.steps,
      run.describe_loss(run.last_val_loss()), format_loss(guessing), symptoms(run))};
  if (verdict_of(summary) == RunOutcome::kOverfit)
    sentences.back() +=
        fmt::format(" Its training loss is {}.", format_loss(last.train_metrics.at("loss")));
  if (summary.last) {
    sentences.push_back(
        fmt::format("The run's model is best.ckpt, of step {}, whose validation loss is {}.",
                    summary.best_step.value_or(0), run.describe_loss(run.val_loss())));
  }
  if (const std::string name = run.shown_metric(); summary.train_metrics.contains(name)) {
    sentences.push_back(fmt::format(
        "Its {} is {:.3f} on training rows, and {:.3f} on validation rows.", metric_words(name),
        summary.train_metrics.at(name), summary.val_metrics.at(name)));
  }
  if (summary.baseline_accuracy) {
    sentences.push_back(fmt::format("Always naming the commonest label has an accuracy of {:.3f}.",
                                    *summary.baseline_accuracy));
  }
  if (summary.scored_share < 1) {
    sentences.push_back(fmt::format("These scores are from {:.2g}% of the validation split.",
                                    100 * summary.scored_share));
  }
  return sentences;
}

std::string tally(const Study& study) {
  std::vector<RunRecord> runs;
  for (const Arm& arm : study.arms) {
    for (const RunRecord& run : arm.runs)
      runs.push_back({.summary = run.summary, .failed = run.failed});
  }
  return fmt::format("Of {} runs, {}.", runs.size(), Study({}, runs).table()[1].back());
}

// A run that has overfit may still have the best model of all, in its best.ckpt.
void add_ranking(const Study& study, Sentences& sentences) {
  if (!study.is_comparable()) {
    sentences.emplace_back(
        "The runs differ in their validation data or their objective, so their losses are not "
        "ranked.");
    return;
  }
  if (study.unit == kBitsPerByteUnit) {
    sentences.emplace_back(
        "The runs cut their text into different tokens, so every loss here is in bits for each "
        "byte of text, and not in nats for each token.");
  }
  std::vector<const Arm*> ranked;
  for (const Arm& arm : study.arms) {
    const auto has_a_score = [](const RunRecord& run) {
      return run.outcome() < RunOutcome::kDiverged && std::isfinite(run.val_loss());
    };
    if (std::ranges::all_of(arm.runs, has_a_score)) ranked.push_back(&arm);
  }
  if (ranked.empty()) return;
  std::ranges::stable_sort(ranked, {}, [](const Arm* arm) { return arm->loss().mean; });
  const Spread best = ranked[0]->loss();
  sentences.push_back(fmt::format("The lowest validation loss is {}, with {}.",
                                  format_loss(best.mean), study.label(*ranked[0])));
  if (ranked.size() == 1) return;
  const Spread next = ranked[1]->loss();
  sentences.back() +=
      fmt::format(" Next is {}, with {}{}.", format_loss(next.mean), study.label(*ranked[1]),
                  next.mean - best.mean < std::max(best.deviation, next.deviation)
                      ? "; that gap is within the standard deviation over seeds"
                      : "");
}

// The nearest arm that differs along the last axis only, and trains in every seed.
std::string remedy(const Study& study, size_t failing) {
  const Arm& arm = study.arms[failing];
  const size_t axis = study.axes.size() - 1;
  for (size_t distance = 1; distance < study.arms.size() && study.axes.size() > 1; ++distance) {
    for (const size_t index : {failing - distance, failing + distance}) {
      if (index >= study.arms.size()) continue;
      const Arm& other = study.arms[index];
      if (!always_trains(other) || study.label(other, axis) != study.label(arm, axis)) continue;
      return fmt::format(" With {} instead, it trained in every seed, to {}.",
                         study.label(axis, other.values[axis]), format_loss(other.loss().mean));
    }
  }
  return "";
}

// One sentence for each row of the outcome grid that has a failure, about its first.
void add_failures(const Study& study, Sentences& sentences) {
  std::map<std::string, Sentences> later;
  std::map<std::string, size_t> place;
  const size_t axis = study.axes.size() > 1 ? study.axes.size() - 1 : SIZE_MAX;
  for (size_t i = 0; i < study.arms.size(); ++i) {
    const Arm& arm = study.arms[i];
    const auto example = std::ranges::find_if(arm.runs, fails);
    if (example == arm.runs.end()) continue;
    if (!place.emplace(study.label(arm, axis), sentences.size()).second) {
      later[study.label(arm, axis)].push_back(study.label(axis, arm.values[axis]));
      continue;
    }
    Sentences ways;
    for (const RunOutcome outcome : kWaysToFail) {
      if (arm.count(outcome) > 0)
        ways.push_back(fmt::format("{} in {}", name_of(outcome), arm.count(outcome)));
    }
    sentences.push_back(fmt::format("With {}, training {} of {} seed(s).{}{}", study.label(arm),
                                    fmt::join(ways, " and "), arm.runs.size(), symptoms(*example),
                                    remedy(study, i)));
  }
  for (const auto& [row, values] : later) {
    sentences[place[row]] += fmt::format(" Training also failed with {}.", fmt::join(values, "; "));
  }
}

// For each setting of the other axes.
void add_best_rates(const Study& study, Sentences& sentences) {
  const size_t axis = study.rate_axis();
  if (axis == SIZE_MAX || study.axes.size() < 2) return;
  std::vector<const Arm*> best;
  for (const Arm& arm : study.arms) {
    if (!always_trains(arm)) continue;
    const auto rival = std::ranges::find(
        best, study.label(arm, axis), [&](const Arm* other) { return study.label(*other, axis); });
    if (rival == best.end()) {
      best.push_back(&arm);
    } else if (arm.loss().mean < (*rival)->loss().mean) {
      *rival = &arm;
    }
  }
  Sentences parts;
  for (const Arm* arm : best)
    parts.push_back(fmt::format("{} for {}", arm->values[axis], study.label(*arm, axis)));
  if (parts.size() > 1)
    sentences.push_back(fmt::format("The best learning rate is {}.", fmt::join(parts, "; ")));
}

std::string conditions(const Study& study) {
  std::set<std::string> inits;
  std::set<int64_t> seeds;
  for (const Arm& arm : study.arms) {
    for (const RunRecord& run : arm.runs) {
      inits.insert(run.config.init_from.empty() ? value_of(run.config, "model.init")
                                                : "that of init_from");
      seeds.insert(run.config.seed);
    }
  }
  return fmt::format(
      "This is from {} seed{}, and the init is {}. Another init or learning rate can change which "
      "models train.",
      seeds.size(), seeds.size() == 1 ? "" : "s", fmt::join(inits, " or "));
}

}  // namespace

std::vector<std::string> findings(const Study& study) {
  Sentences sentences;
  if (study.arms.size() == 1 && study.arms[0].runs.size() == 1) {
    sentences = about_one_run(study.arms[0].runs[0]);
  } else {
    sentences = {tally(study)};
    add_ranking(study, sentences);
    add_best_rates(study, sentences);
    if (const std::string law = Scaling(study).finding(); !law.empty()) sentences.push_back(law);
    add_failures(study, sentences);
  }
  Sentences sensitivities;
  for (const auto& [name, value] : study.learning_rate_sensitivity()) {
    sensitivities.push_back(fmt::format("{:.3f} for {}", value, name));
  }
  if (!sensitivities.empty()) {
    sentences.push_back(
        fmt::format("Learning-rate sensitivity, the mean loss over all rates less the best, is {}.",
                    fmt::join(sensitivities, "; ")));
  }
  sentences.push_back(conditions(study));
  return sentences;
}

}  // namespace tapeformer
