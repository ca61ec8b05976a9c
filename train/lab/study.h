#pragma once

// Runs set side by side: which settings tell them apart, and how each ended.

#include <cmath>
#include <functional>

#include "train/config/config.h"
#include "train/engine/measures.h"
#include "train/lab/estimate.h"
#include "train/lab/plot/page.h"
#include "train/runs/run_folder.h"
#include "train/runs/verdict.h"

namespace tapeformer {

struct RunRecord {
  static RunRecord read(const std::filesystem::path& folder);

  RunOutcome outcome() const;
  // That of the run's model, which is its best.ckpt, and that of its last step. The first is NaN
  // for a run that diverged, and so is the second if it was not finite.
  double val_loss() const;
  double last_val_loss() const;
  // The last step's, or the loss at init if that is lower or the run diverged.
  double capped_loss() const;
  // Turns the run's loss for each token into bits for each byte. NaN if the run does not say.
  double bits_per_byte_factor() const;
  // A validation loss of this run's, such as "1.470 (2.121 bits per byte)".
  std::string describe_loss(double loss) const;

  std::string name;
  Config config;
  std::optional<Summary> summary;
  std::vector<Metrics> metrics;
  std::vector<Diagnostics> diagnostics;
  bool failed = false;
  std::vector<std::string> values;  // along the study's axes
  Json review;
  double loss_factor = 1;  // turns a loss in its files into the unit of the study
  std::vector<TextSample> samples;
  std::string error;  // why it failed, if that is known

  // Of the first batch, and so of the model as it started.
  double first_loss() const;
  // The task's main metric, or else the share of whole answers, or else of tokens, that are right.
  std::string shown_metric() const;
  bool shows_accuracy_by_token() const;
};

// A metric's name as a reader would say it.
std::string metric_words(const std::string& name);

// With three decimals, or with three digits if it is small.
std::string format_loss(double loss);

// The runs that differ only in their seed.
struct Arm {
  std::vector<std::string> values;  // along the study's axes
  std::vector<RunRecord> runs;

  int64_t count(RunOutcome outcome) const;
  // Such as "2 trained, 1 stalled", with any `error`.
  std::string outcomes() const;
  // Why its first failed run did, in brackets after a space. Empty if none did.
  std::string error() const;
  // Whether every run came to its last step with a finite loss.
  bool is_complete() const;
  // Over the seeds whose measure is finite. Runs that repeat a seed count as one.
  Estimate estimate(const std::function<double(const RunRecord&)>& measure) const;
  Estimate loss() const { return estimate(&RunRecord::val_loss); }
};

constexpr const char* kNats = "nats";
constexpr const char* kBitsPerByteUnit = "bits per byte";

// Arms that differ only along some axes.
struct ArmGroup {
  std::string name;  // from the other axes; empty if there are none
  std::vector<const Arm*> arms;
};

struct Study {
  // Groups runs by their `values`. An axis named "seed" is folded into the arms. Along an axis
  // of numbers, the arms go in numeric order.
  Study(std::vector<std::string> axes, std::vector<RunRecord> runs);
  // Takes as axes the settings that differ, or the runs' names if there are too many of those.
  static Study of(std::vector<RunRecord> runs);

  // Those of several folders, with a last axis "folder". If their axes differ, one axis "setting"
  // has each arm's label. Arms that differ only in their seeds and folders become one.
  static Study side_by_side(const std::vector<std::pair<std::string, Study>>& folders);

  // Such as "post, warmup_steps 0". `without` is the index of an axis to leave out.
  std::string label(const Arm& arm, size_t without = SIZE_MAX) const;
  std::string label(size_t axis, const std::string& value) const;
  // In the order of `arms`. An index of SIZE_MAX stands for no axis.
  std::vector<ArmGroup> groups_along(size_t axis, size_t second_axis = SIZE_MAX) const;
  // A row for each arm: its values, mean loss and outcomes.
  Table table() const;
  // The axis of a learning rate, or SIZE_MAX if there is none.
  size_t rate_axis() const;
  // Wortsman et al.'s measure, for each setting of the other axes. Empty without a rate axis.
  std::vector<std::pair<std::string, Estimate>> learning_rate_sensitivity() const;

  // Whether every run raises its learning rate, to find where it fails.
  bool is_ramp() const;
  // The arms that are ramps, or else the others.
  Study part(bool ramps) const;
  // For each arm, what its result was measured on, as far as that differs between them: a loss's
  // validation data and objective, or a ramp's rates. Empty for an arm with no result.
  std::vector<std::string> conditions() const;
  // Whether there is no such difference, without which results cannot be ranked.
  bool is_comparable() const;
  // Adds them, if there are any, after the axes of a table that has a row for each arm.
  Table with_conditions(Table table) const;
  // Such as "loss (nats)", for the axis of a chart.
  std::string loss_label() const { return "loss (" + unit + ")"; }

  std::vector<std::string> axes;
  std::vector<Arm> arms;
  // Of every loss that the study shows: kNats; kBitsPerByteUnit, where tokenizers differ; or
  // "squared error".
  std::string unit;
  std::vector<std::string> remarks;  // sentences on what it leaves out
};

// The keys, other than `seed`, that have more than one value among these runs.
std::vector<std::string> differing_keys(const std::vector<const RunRecord*>& runs);

// What the study shows, in sentences.
std::vector<std::string> findings(const Study& study);

}  // namespace tapeformer
