// The sentences that open a report.

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "train/config/config_keys.h"
#include "train/lab/best_rates.h"
#include "train/lab/first_fault.h"
#include "train/lab/plot/svg.h"
#include "train/lab/ramp.h"
#include "train/lab/scaling.h"
#include "train/lab/study.h"
#include "train/runs/failure_watch.h"
#include "train/tasks/judged_metrics.h"
#include "train/tasks/task.h"

namespace tapeformer {
namespace {

using Sentences = std::vector<std::string>;

constexpr std::array kWaysToFail = {RunOutcome::kOverfit, RunOutcome::kStalled,
                                    RunOutcome::kAbandoned, RunOutcome::kDiverged};
bool fails(const RunRecord& run) { return std::ranges::count(kWaysToFail, run.outcome()) > 0; }
bool always_trains(const Arm& arm) {
  return arm.count(RunOutcome::kTrained) == std::ssize(arm.runs);
}

Sentences about_rewards(const RunRecord& run, const Summary& summary) {
  const auto reward = [](const TaskMetrics& metrics) {
    return metrics.contains(kRewardMetric) ? metrics.at(kRewardMetric) : NAN;
  };
  Sentences sentences = {fmt::format(
      "The run {}{}. In {} of {} steps its validation reward went from {:.3f} to {:.3f}.",
      run.outcome() == RunOutcome::kUnfinished ? "is unfinished, and so far it has " : "",
      name_of(verdict_of(summary)), summary.steps, run.config.train.steps,
      summary.start_reward.value_or(NAN), reward(summary.at_last_step().val_metrics))};
  if (summary.last) {
    sentences.push_back(
        fmt::format("The run's model is best.ckpt, of step {}, whose validation reward is {:.3f}.",
                    summary.best_step.value_or(0), reward(summary.val_metrics)));
  }
  if (!summary.stop_reason.empty())
    sentences.push_back(fmt::format("It stopped early: {}.", summary.stop_reason));
  return sentences;
}

// For a run that is judged by the metric that chose its best.ckpt, and not by its loss.
Sentences about_main_metric(const RunRecord& run, const Summary& summary) {
  const auto scores = [](const TaskMetrics& own) {
    const auto value = [&](const char* name) { return own.contains(name) ? own.at(name) : NAN; };
    if (own.contains(kChosenDrop)) {
      return fmt::format(
          "an accuracy of {:.3f}, a margin of {:.3f} and a chosen_log_prob of {:.3f}, which is a "
          "change of {:+.2f} nats a token",
          value("accuracy"), value("margin"), value("chosen_log_prob"), 0 - value(kChosenDrop));
    }
    const bool has_teacher = own.contains(kDivergenceMetric);
    return fmt::format("{} of {}", has_teacher ? "a divergence" : "an objective",
                       format_loss(value(has_teacher ? kDivergenceMetric : kObjectiveMetric)));
  };
  Sentences sentences = {fmt::format(
      "The run {}{}. After {} of {} steps, on validation it has {}.{}",
      run.outcome() == RunOutcome::kUnfinished ? "is unfinished, and so far it has " : "",
      name_of(verdict_of(summary)), summary.steps, run.config.train.steps,
      scores(summary.at_last_step().val_metrics), describe_fault(run))};
  if (summary.last) {
    sentences.push_back(fmt::format("The run's model is best.ckpt, of step {}, which has {}.",
                                    summary.best_step.value_or(0), scores(summary.val_metrics)));
  }
  return sentences;
}

Sentences about_one_run(const RunRecord& run) {
  if (run.failed)
    return {fmt::format("The run failed{}{}", run.error.empty() ? "." : ": ", run.error)};
  if (!run.summary) return {"The run has not stopped yet, or was killed."};
  const Summary& summary = *run.summary;
  if (summary.status == RunStatus::kDiverged) {
    return {fmt::format("The run diverged at step {}: a value stopped being finite.{}",
                        summary.steps, describe_fault(run))};
  }
  if (run.outcome() == RunOutcome::kAbandoned && summary.failure) {
    return {fmt::format("The run was abandoned at step {} of {}: {}.{}", summary.steps,
                        run.config.train.steps, describe(*summary.failure), describe_fault(run)),
            failure_rule()};
  }
  if (run.outcome() == RunOutcome::kAbandoned) {
    return {fmt::format("The run was abandoned at step {} of {}: {}.", summary.steps,
                        run.config.train.steps, why_abandoned(summary))};
  }
  if (summary.start_reward && !summary.baseline_loss) return about_rewards(run, summary);
  if (!summary.val_loss) return {fmt::format("The run was interrupted at step {}.", summary.steps)};
  if (summary.main_metric == kObjectiveMetric || summary.val_metrics.contains(kChosenDrop))
    return about_main_metric(run, summary);
  if (verdict_of(summary) == RunOutcome::kUnjudged) {
    return {fmt::format(
        "After {} of {} steps the run's validation loss is {}. It is unjudged, since its objective "
        "gives no baseline_loss to compare that with.{}",
        summary.steps, run.config.train.steps, run.describe_loss(run.last_val_loss()),
        describe_fault(run))};
  }
  const FinalScores last = summary.at_last_step();
  const double guessing = summary.baseline_loss.value_or(NAN);
  Sentences sentences = {fmt::format(
      "The run {}{}. After {} of {} steps its validation loss is {}, where guessing with no regard "
      "to the input scores {}.{}",
      run.outcome() == RunOutcome::kUnfinished ? "is unfinished, and so far it has " : "",
      name_of(verdict_of(summary)), summary.steps, run.config.train.steps,
      run.describe_loss(run.last_val_loss()), format_loss(guessing), describe_fault(run))};
  if (verdict_of(summary) == RunOutcome::kOverfit)
    sentences.back() +=
        fmt::format(" Its training loss is {}.", format_loss(last.train_metrics.at("loss")));
  if (summary.last && std::isfinite(run.val_loss())) {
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
  Arm all;
  for (const Arm& arm : study.arms) {
    for (const RunRecord& run : arm.runs)
      all.runs.push_back({.summary = run.summary, .failed = run.failed});
  }
  return fmt::format("Of {} runs, {}.", all.runs.size(), all.outcomes());
}

// Ends a sentence about the first of `ranked`, which has the lowest figure.
std::string against_the_rest(const std::vector<std::pair<std::string, Estimate>>& ranked) {
  if (ranked.size() < 2 || ranked[0].second.seeds < 2) return "";
  Sentences tied;
  for (size_t i = 1; i < ranked.size(); ++i) {
    if (!is_clearly_below(ranked[0].second, ranked[i].second)) tied.push_back(ranked[i].first);
  }
  if (tied.empty()) return " That is below every other by more than the spread of the seeds.";
  constexpr size_t kMostNamed = 4;
  const size_t more = tied.size() - std::min(tied.size(), kMostNamed);
  tied.resize(tied.size() - more);
  return fmt::format(" The seeds cannot tell that from {}{}.", fmt::join(tied, "; "),
                     more > 0 ? fmt::format("; and {} more", more) : "");
}

void sort_by_mean(std::vector<std::pair<std::string, Estimate>>& entries) {
  std::ranges::stable_sort(entries, {}, [](const auto& entry) { return entry.second.mean; });
}

// Runs on preferences are ranked by their mistakes, which do not depend on the scale of a margin.
// Others that an objective's own loss has judged, as students are, rank by that if it is the same.
void add_ranking_by_objective(const Study& study, Sentences& sentences) {
  std::vector<const RunRecord*> runs;
  for (const Arm& arm : study.arms) {
    for (const RunRecord& run : arm.runs) {
      if (arm.is_complete()) runs.push_back(&run);
    }
  }
  if (runs.empty()) return;
  const std::vector<std::string> keys = differing_keys(runs);
  const auto varies = [&](const char* start) {
    return std::ranges::any_of(keys,
                               [&](const std::string& key) { return key.starts_with(start); });
  };
  const bool are_of_pairs = std::ranges::all_of(
      runs, [](const RunRecord* run) { return run->summary->val_metrics.contains(kPairCount); });
  const bool share_a_loss =
      !varies("objective.") && std::ranges::all_of(runs, [](const RunRecord* run) {
        return run->summary->main_metric == kObjectiveMetric;
      });
  if (varies("data.") || !(are_of_pairs || share_a_loss)) return;
  const auto measure = [&](const RunRecord& run) {
    const TaskMetrics& scores = run.summary->val_metrics;
    return are_of_pairs ? 1 - scores.at("accuracy") : scores.at(kObjectiveMetric);
  };
  std::vector<std::pair<std::string, Estimate>> ranked;
  for (const Arm& arm : study.arms) {
    if (arm.is_complete()) ranked.emplace_back(study.label(arm), arm.estimate(measure));
  }
  sort_by_mean(ranked);
  sentences.push_back(fmt::format("The lowest {} is {}, with {}.{}",
                                  are_of_pairs ? "share of validation pairs in the wrong order"
                                               : "val_objective, the loss that the runs lower,",
                                  ranked[0].second.text(), ranked[0].first,
                                  against_the_rest(ranked)));
}

// A run that has overfit may still have the best model of all, in its best.ckpt.
void add_ranking(const Study& study, Sentences& sentences) {
  add_ranking_by_objective(study, sentences);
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
  std::vector<std::pair<std::string, Estimate>> ranked;
  for (const Arm& arm : study.arms) {
    if (arm.is_complete()) ranked.emplace_back(study.label(arm), arm.loss());
  }
  if (ranked.empty()) return;
  sort_by_mean(ranked);
  sentences.push_back(fmt::format("The lowest validation loss is {}, with {}.{}",
                                  ranked[0].second.text(), ranked[0].first,
                                  against_the_rest(ranked)));
}

// The nearest arm that differs along the last axis only, trains in every seed, and ends clearly
// lower.
std::string remedy(const Study& study, size_t failing) {
  const Arm& arm = study.arms[failing];
  const size_t axis = study.axes.size() - 1;
  for (size_t distance = 1; distance < study.arms.size() && study.axes.size() > 1; ++distance) {
    for (const size_t index : {failing - distance, failing + distance}) {
      if (index >= study.arms.size()) continue;
      const Arm& other = study.arms[index];
      if (!always_trains(other) || study.label(other, axis) != study.label(arm, axis)) continue;
      if (!is_clearly_below(other.estimate(&RunRecord::capped_loss),
                            arm.estimate(&RunRecord::capped_loss)))
        continue;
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
        ways.push_back(fmt::format("{}{} in {}", outcome == RunOutcome::kAbandoned ? "was " : "",
                                   name_of(outcome), arm.count(outcome)));
    }
    sentences.push_back(fmt::format("With {}, training {} of {} seed(s).{}{}", study.label(arm),
                                    fmt::join(ways, " and "), arm.runs.size(),
                                    describe_fault(*example), remedy(study, i)));
  }
  for (const auto& [row, values] : later) {
    sentences[place[row]] += fmt::format(" Training also failed with {}.", fmt::join(values, "; "));
  }
}

// One sentence for each reason why cells were refused or crashed.
void add_errors(const Study& study, Sentences& sentences) {
  std::map<std::string, Sentences> settings;
  for (const Arm& arm : study.arms) {
    if (!arm.error().empty()) settings[arm.error()].push_back(study.label(arm));
  }
  for (const auto& [error, names] : settings)
    sentences.push_back(
        fmt::format("With {}, a cell failed to run{}.", fmt::join(names, "; "), error));
}

void add_sensitivities(const Study& study, Sentences& sentences) {
  std::vector<std::pair<std::string, Estimate>> all = study.learning_rate_sensitivity();
  if (all.empty()) return;
  sort_by_mean(all);
  Sentences parts;
  for (const auto& [name, value] : all)
    parts.push_back(fmt::format("{} for {}", value.text(), name));
  if (constexpr size_t kMostListed = 8; parts.size() > kMostListed)
    parts = {parts.front() + ", and up to " + parts.back()};
  sentences.push_back(
      fmt::format("Learning-rate sensitivity, the mean loss over all rates less the best, is {}.",
                  fmt::join(parts, "; ")));
  if (const std::string rest = against_the_rest(all); !rest.empty())
    sentences.back() += fmt::format(" The lowest is that of {}.{}", all[0].first, rest);
}

// How settings were told apart, or why they were not.
std::string basis_of_claims(const Study& study) {
  const auto has_seeds = [](const Arm& arm) {
    return arm.estimate([](const RunRecord&) { return 0.0; }).seeds > 1;
  };
  if (std::ranges::none_of(study.arms, has_seeds)) {
    return "No difference between settings is claimed, since one seed cannot show how much is "
           "chance. Run each with several, as 'grid.seed=[1, 2, 3]' does in a sweep.";
  }
  return spread_rule() + (std::ranges::all_of(study.arms, has_seeds)
                              ? ""
                              : " None is claimed for a setting that has only one seed.");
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
  Sentences sentences = ramp_findings(study.part(true));
  const Study others = study.part(false);
  if (study.arms.size() == 1 && others.arms.size() == 1 && others.arms[0].runs.size() == 1) {
    sentences = about_one_run(others.arms[0].runs[0]);
  } else if (!others.arms.empty()) {
    sentences.push_back(tally(others));
    add_ranking(others, sentences);
    std::ranges::move(BestRates(others).findings(), std::back_inserter(sentences));
    if (const std::string law = Scaling(others).finding(); !law.empty()) sentences.push_back(law);
    add_failures(others, sentences);
    add_errors(others, sentences);
    add_sensitivities(others, sentences);
  }
  sentences.insert(sentences.end(), study.remarks.begin(), study.remarks.end());
  if (const std::string advice = advice_on_diagnostics(others); !advice.empty())
    sentences.push_back(advice);
  if (study.arms.size() > 1) sentences.push_back(basis_of_claims(study));
  sentences.push_back(conditions(study));
  return sentences;
}

}  // namespace tapeformer
