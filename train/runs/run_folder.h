#pragma once

#include <map>
#include <optional>
#include <vector>

#include "train/engine/diagnostics.h"
#include "train/io/files.h"
#include "train/io/json.h"
#include "train/io/tensorboard.h"

namespace tapeformer {

// A task's own measures by name, such as "accuracy". In the files their names start with val_.
using TaskMetrics = std::map<std::string, double>;

// One line of samples.jsonl: what the model wrote after a prompt.
struct TextSample {
  int64_t step = 0;
  std::string prompt, text;
};

// One line of metrics.jsonl. A value that is not finite is stored as null, and read as NaN.
struct Metrics {
  int64_t step = 0;
  double loss = 0, lr = 0, grad_norm = 0, tokens_per_s = 0;
  std::optional<double> val_loss, balance_loss, auxiliary_loss;
  TaskMetrics val_metrics;
  std::string main_metric;    // the one of those to show, if any. It is not stored here
  TaskMetrics train_metrics;  // "loss" too. On a sample of the training rows, if the data is rows
  TaskMetrics step_metrics;   // those that the loss gave for this step
  std::vector<TextSample> samples;  // of this step. They have a file of their own
};

// Under data.weights, what each source scored, in order of name.
struct SourceScore {
  std::string name;
  double loss = 0, bits_per_byte = 0;  // the second may be NaN
};
std::vector<SourceScore> scores_by_source(const TaskMetrics& metrics);

// Such as "val_loss 0.412  val_accuracy 0.913", and a line more for each source and each sample.
std::string describe_score(const Metrics& metrics);

// By their names in that file, without the step.
using Scalars = std::vector<std::pair<std::string, double>>;
Scalars training_scalars(const Metrics& metrics);
Scalars evaluation_scalars(const Metrics& metrics);  // none if the step was not evaluated

enum class RunStatus { kCompleted, kInterrupted, kDiverged, kAbandoned };
const char* name_of(RunStatus status);

// What a FailureWatch found.
struct Failure {
  enum Kind { kPlateau, kSpike, kNotFinite };
  Kind kind = kPlateau;
  int64_t step = 0;  // at which it began
};
const char* name_of(Failure::Kind kind);

// What one set of weights scores when a run stops.
struct FinalScores {
  std::optional<double> val_loss;
  TaskMetrics val_metrics;
  // As in Metrics. For running text, just the loss of the last batches that were logged by then.
  TaskMetrics train_metrics;
};

// summary.json
struct Summary {
  RunStatus status = RunStatus::kInterrupted;
  int64_t steps = 0, parameters = 0;
  double wall_s = 0;
  // These three score the weights that the run folder stands for: best.ckpt, if there is one.
  std::optional<double> val_loss;
  TaskMetrics val_metrics, train_metrics;
  std::optional<int64_t> best_step;  // that of best.ckpt
  std::optional<FinalScores> last;   // those of the last step, where it has other weights
  // What knowing nothing scores. The accuracy, for a classifier, is that of the commonest label.
  std::optional<double> baseline_loss, baseline_accuracy;
  double scored_share = 1;   // of the validation split; a run that stops early may score a sample
  std::string main_metric;   // the one that chose best.ckpt, if not the loss
  bool fitted_head = false;  // then step 0 has learnt from the data too
  std::optional<double> tokens, flops;  // of all its steps
  std::string loss_of;  // under an objective with a base: which of the two defines val_loss
  std::optional<Failure> failure;           // in a ramp, or under train.stop_on_failure
  std::optional<double> largest_stable_lr;  // of a ramp. With no failure, it is a lower bound
  std::optional<double> loss_spike_score, grad_norm_spike_score;  // percentages of the steps
  std::optional<double> first_loss;  // of the first batch, and so of the model as it started
  bool was_failing = false;  // a ramp ended in a spike that was still too short to be a failure
  std::string stop_reason;   // if the objective has ended the run
  std::optional<double> start_reward;  // val_reward before training, if that is the main metric
  std::optional<double> start_loss;    // val_loss before training, of an embedder from init_from

  FinalScores at_last_step() const {
    return last.value_or(FinalScores{val_loss, val_metrics, train_metrics});
  }
};

std::vector<Metrics> read_metrics(const std::filesystem::path& folder);
std::vector<Diagnostics> read_diagnostics(const std::filesystem::path& folder);
std::vector<TextSample> read_samples(const std::filesystem::path& folder);
Json read_review(const std::filesystem::path& folder);  // null if there is none
std::optional<Summary> read_summary(const std::filesystem::path& folder);

// Makes a folder, and keeps every other process from locking it while this one lives.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  std::filesystem::path file_;
  FileHandle handle_;
};

// The files of a run, for the one process that writes them.
class RunFolder {
 public:
  // Refuses a folder that is in use or, unless `resume`, one that holds a run or another model.
  RunFolder(const std::filesystem::path& path, bool resume);

  // runs/<name>-<n>, with the first n that is unused, or with the highest that is used.
  static std::filesystem::path fresh(const std::string& name);
  static std::optional<std::filesystem::path> latest(const std::string& name);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path last() const { return path_ / "last.ckpt"; }
  std::filesystem::path previous() const { return path_ / "previous.ckpt"; }
  std::filesystem::path best() const { return path_ / "best.ckpt"; }
  // The weights of step 0, until the first evaluation shows whether they are the best.
  std::filesystem::path start_weights() const { return path_ / "start.ckpt"; }
  std::filesystem::path config() const { return path_ / "config.yaml"; }
  std::filesystem::path kept(int64_t step) const {
    return path_ / ("step-" + std::to_string(step) + ".ckpt");
  }

  // Writes config.yaml, and drops what was logged after `step`, which is about to be run again.
  void start(const std::string& config_yaml, int64_t step);
  void log(const Metrics& metrics);
  // Adds an evaluation to the line of its step, which is the last one. Step 0 has no other line.
  void log_score(const Metrics& metrics) const;
  void log(const Diagnostics& diagnostics) const;
  // Those of one step. Throws an InputError if samples.jsonl is somebody else's file.
  void log(const std::vector<TextSample>& samples);
  bool has_samples_of(int64_t step) const { return step <= sampled_step_; }
  // Predicting::error_report of the best model so far, unless that is null.
  void write_review(int64_t step, Json review) const;
  void write_summary(const Summary& summary) const;

 private:
  std::filesystem::path path_;
  FolderLock lock_;
  std::optional<EventFile> events_;
  int64_t open_line_ = -1;     // the step of the last line of metrics.jsonl, if that has no score
  int64_t sampled_step_ = -1;  // that of the last line of samples.jsonl
};

}  // namespace tapeformer
