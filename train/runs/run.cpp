#include "train/runs/run.h"

#include <algorithm>
#include <cmath>

#include "autograd/tape.h"
#include "core/backend.h"
#include "core/check.h"
#include "train/config/config_keys.h"
#include "train/engine/cost.h"
#include "train/engine/evaluation.h"
#include "train/io/progress.h"
#include "train/runs/resuming.h"

namespace tapeformer {
namespace {

bool is_due(int64_t step, int64_t interval) { return interval > 0 && step % interval == 0; }

TaskMetrics values_of(const Score& score) {
  TaskMetrics values;
  for (const auto& [name, metric] : score.metrics) values[name] = metric.value();
  return values;
}

// The mean over the last tenth of the logged batches.
double recent_loss(const std::vector<Metrics>& lines) {
  Fraction loss;
  for (size_t i = lines.size() * 9 / 10; i < lines.size(); ++i) loss += {lines[i].loss, 1};
  return lines.empty() ? NAN : loss.value();
}

// What happens between one step and the next. Every rank runs it and comes to the same decisions.
// Only the leader has a folder.
class Loop {
 public:
  Loop(RunSetup run, RunFolder* folder, const RunOptions& options, const Stopwatch& since_start)
      : run_(std::move(run)),
        settings_(run_.config.train),
        state_(run_.state),
        folder_(folder),
        options_(options),
        since_start_(since_start),
        saved_step_(state_.step) {}

  RunResult run() {
    if (state_.step == 0) state_.tokens = 0;
    if (folder_ != nullptr) start_folder();
    if (state_.step == 0 && settings_.eval_at_start) score_the_start();
    bool finite = catch_up();
    while (finite && !is_over() && state_.step < options_.stop_after && stops() == 0) {
      finite = step();
    }
    if (finite && saved_step_ != state_.step) finite = save_last();
    if (!finite) summary_.status = RunStatus::kDiverged;
    if (finite && summary_.val_loss) summary_.status = RunStatus::kCompleted;

    const int64_t scored = summary_.val_loss ? run_.validation->size() : quick_to_score();
    if (finite && !summary_.val_loss && scored > 0) score_the_stop(scored);
    if (folder_ == nullptr) return {{}, summary_};
    summary_.frequency_loss =
        run_.task->frequency_loss(*run_.training, *run_.validation, std::max<int64_t>(1, scored));
    write_summary();
    RunResult result{folder_->path(), summary_};
    for (RunObserver* observer : options_.observers) observer->ended(result);
    return result;
  }

 private:
  int stops() const { return options_.ranks.largest(stop_requests()); }

  // At the last step, or at an evaluation that ends the run's patience.
  bool is_over(bool just_evaluated = false) const {
    const bool is_weary =
        settings_.patience > 0 && (just_evaluated || !state_.evaluation_due) &&
        is_due(state_.step, settings_.eval_every) &&
        state_.step - state_.best_step >= settings_.patience * settings_.eval_every;
    return state_.step == settings_.steps || is_weary;
  }

  void score_the_start() {
    const std::optional<Score> result = score_both(settings_.eval_windows);
    if (!result || folder_ == nullptr) return;
    folder_->log_score(with_score({}, *result));
    note("before training:  " + describe_score(with_score({}, *result)));
  }

  Metrics with_score(Metrics metrics, const Score& score) const {
    metrics.val_loss = score.loss.value();
    metrics.val_metrics = values_of(score);
    metrics.main_metric = run_.task->main_metric(score);
    metrics.train_metrics = on_training_rows_;
    return metrics;
  }

  void start_folder() {
    if (state_.step > 0)
      earlier_seconds_ = read_summary(folder_->path()).value_or(Summary()).wall_s;
    folder_->start(to_yaml(run_.config), state_.step);
    for (RunObserver* observer : options_.observers) observer->started(run_, folder_->path());
    if (state_.step > 0) return;
    state_.initial_logits = logits_now();
    if (run_.config.lora.rank > 0)
      state_.frozen_checksum = save_frozen_weights(folder_->path(), run_.model->parameters());
    keep_if_due();
  }

  void keep_if_due() const {
    if (folder_ == nullptr || !is_due(state_.step, settings_.keep_every)) return;
    const std::filesystem::path file = folder_->kept(state_.step);
    check_replaceable(file, CheckpointReader::recognises(file), "a checkpoint");
    save_checkpoint(file, header(), run_.model->parameters());
  }

  // A resumed run first makes the evaluation that a stop cut short. One that is at its last step
  // already must still end with an evaluation. This and `step` return false if the run has
  // diverged.
  bool catch_up() {
    const bool was_cut_short = state_.evaluation_due;
    if (!was_cut_short && !is_over()) return true;
    const std::optional<Score> score = validate();
    if (!score) return true;
    if (was_cut_short && folder_ != nullptr) folder_->log_score(with_score({state_.step}, *score));
    return std::isfinite(score->loss.value()) && (!was_cut_short || save_last());
  }

  bool step() {
    const Stopwatch watch;
    const std::optional<StepResult> result = update(state_.step + 1);
    if (!result) return true;
    const int64_t step = ++state_.step;
    if (state_.tokens) *state_.tokens += result->tokens;
    unlogged_seconds_ += watch.seconds();
    unlogged_tokens_ += static_cast<double>(result->tokens);
    Metrics metrics{step, result->loss, result->lr, result->gradient_norm,
                    unlogged_tokens_ / unlogged_seconds_};
    metrics.balance_loss = result->balance_loss;

    bool finite = std::isfinite(result->loss) && std::isfinite(result->gradient_norm);
    const bool evaluates =
        finite && (step == settings_.steps || is_due(step, settings_.eval_every));
    if (finite) keep_if_due();
    // The line goes out before a long evaluation can be cut short, and gains its score afterwards.
    const bool logs = !finite || evaluates || step == 1 || is_due(step, settings_.log_every);
    if (logs && folder_ != nullptr) folder_->log(metrics);
    if (logs) unlogged_seconds_ = unlogged_tokens_ = 0;
    if (const std::optional<Score> score = evaluates ? validate() : std::nullopt) {
      metrics = with_score(metrics, *score);
      finite = std::isfinite(*metrics.val_loss);
      if (folder_ != nullptr) folder_->log_score(metrics);
    }
    const int64_t interval = settings_.checkpoint_every.value_or(settings_.eval_every);
    const bool saves = is_due(step, interval) || saved_step_ == step;
    finite = finite && (!saves || save_last());
    for (RunObserver* observer : options_.observers) {
      if (folder_ != nullptr) observer->stepped(metrics);
    }
    return finite;
  }

  // Nothing if a stop came between two micro-batches, which leaves the model as it was.
  std::optional<StepResult> update(int64_t step) try {
    const std::vector<Example> examples =
        run_.training->draw(run_.config.seed, step, settings_.batch_size);
    const int64_t interval = folder_ != nullptr ? run_.config.diagnostics.every : 0;
    if (interval == 0 || (step > 1 && !is_due(step, interval))) {
      return run_.trainer->step(examples, {}, options_.hooks);
    }
    Diagnostics diagnostics{step};
    const StepResult result = diagnosed_step(*run_.trainer, *run_.model, examples, diagnostics,
                                             options_.hooks != nullptr ? *options_.hooks : Hooks());
    diagnostics.output_change = rms_difference(logits_now(), state_.initial_logits);
    folder_->log(diagnostics);
    return result;
  } catch (const Stopped&) {
    return std::nullopt;
  } catch (const OutOfDeviceMemory& error) {
    fail("{}. Other programs may hold some; {}", error.what(),
         memory_advice(run_.config, *run_.model, run_.trainer->precision()));
  }

  std::vector<float> logits_now() const {
    return sample_logits(*run_.model, run_.validation->at(0));
  }

  // Nothing if more than `stops_so_far` requests to stop come.
  std::optional<Score> score(const Dataset& data, int64_t examples, int stops_so_far = 0) const
      try {
    const Precision precision(run_.trainer->precision());
    return evaluate(*run_.model, *run_.task, data,
                    {examples, options_.ranks, options_.hooks, stops_so_far});
  } catch (const Stopped&) {
    return std::nullopt;
  }

  // The validation score. Rows come again in each epoch and so can be memorised, and there a sample
  // of the training split is scored first.
  std::optional<Score> score_both(int64_t examples, int stops_so_far = 0) {
    constexpr int64_t kTrainingRows = 256;
    if (run_.training->length(0) > 0) {
      const auto seen = score(*run_.training, std::min(examples, kTrainingRows), stops_so_far);
      if (!seen) return std::nullopt;
      on_training_rows_ = values_of(*seen);
      on_training_rows_["loss"] = seen->loss.value();
    }
    return score(*run_.validation, examples, stops_so_far);
  }

  // The last step reports the whole split, but competes for best.ckpt on the same windows as the
  // others, since an easier or harder sample would otherwise decide.
  std::optional<Score> validate() {
    constexpr double kSecondsWorthASave = 5;
    state_.evaluation_due = true;
    const Stopwatch watch;
    std::optional<Score> result = score_both(settings_.eval_windows);
    if (!result) return result;
    const double badness = badness_of(*result);
    const bool is_best =
        options_.ranks.largest(
            folder_ != nullptr && badness < state_.best_score.value_or(INFINITY) ? 1 : 0) != 0;
    if (is_best) state_.best_step = state_.step;
    const bool ends = is_over(true);
    const int64_t all = run_.validation->size();
    if (ends && settings_.eval_windows < all) {
      const double seconds =
          watch.seconds() * static_cast<double>(all) / static_cast<double>(settings_.eval_windows);
      if (seconds > kSecondsWorthASave && std::isfinite(badness) && saved_step_ != state_.step)
        save_last();
      result = score(*run_.validation, all);
      if (!result) return result;
    }
    state_.evaluation_due = false;
    if (ends) report(*result);
    if (is_best && folder_ != nullptr && std::isfinite(result->loss.value())) {
      state_.best_score = badness;
      state_.best_val_loss = result->loss.value();
      folder_->write_review(state_.step,
                            run_.task->review(*result, *run_.validation, run_.validation_split));
      save_checkpoint(folder_->best(), header(), run_.model->parameters());
    }
    return result;
  }

  // The loss or, for a task with a metric of its own, that as an error. The loss then only breaks
  // ties.
  double badness_of(const Score& score) const {
    const std::string name = run_.task->main_metric(score);
    if (name.empty()) return score.loss.value();
    return 1e-9 * score.loss.value() +
           (is_error_rate(name) ? 1 : -1) * score.metrics.at(name).value();
  }

  // As many validation examples as two cores score in a few seconds.
  int64_t quick_to_score() const {
    constexpr double kMostFlops = 3e11;
    constexpr double kMostTokens = 250'000;
    const double tokens =
        std::min(kMostTokens, 3 * kMostFlops / training_flops_per_token(*run_.model));
    const Example typical = run_.validation->at((run_.validation->size() - 1) / 2);
    const auto each = static_cast<double>(std::ssize(typical.tokens) + source_length(typical));
    return std::min(run_.validation->size(), static_cast<int64_t>(tokens / each));
  }

  // The run is saved by now. A second request to stop skips this.
  void score_the_stop(int64_t examples) {
    write_summary();
    const std::optional<Score> result = score_both(examples, 1);
    if (!result) return;
    report(*result);
    summary_.scored_share =
        static_cast<double>(examples) / static_cast<double>(run_.validation->size());
  }

  void report(const Score& score) {
    summary_.val_loss = score.loss.value();
    summary_.val_metrics = values_of(score);
    summary_.main_metric = run_.task->main_metric(score);
    summary_.train_metrics = on_training_rows_;
    if (on_training_rows_.empty() && folder_ != nullptr)
      summary_.train_metrics["loss"] = recent_loss(read_metrics(folder_->path()));
  }

  // An update can overflow though its gradient was finite. That must not replace a good save.
  bool save_last() {
    std::vector<Tensor> state = run_.trainer->optimizer().moments();
    state.push_back(run_.model->parameters().values());
    for (const Tensor& flat : state) {
      if (!std::ranges::all_of(flat.floats(), [](float x) { return std::isfinite(x); }))
        return false;
    }
    if (folder_ != nullptr) {
      save_checkpoint(folder_->last(), header(), run_.model->parameters(),
                      run_.trainer->optimizer().moments(),
                      saved_step_ != state_.step ? folder_->previous() : "");
    }
    saved_step_ = state_.step;
    return true;
  }

  CheckpointHeader header() const {
    return {run_.config, run_.task->tokenizer(), state_, run_.description};
  }

  void write_summary() {
    summary_.steps = state_.step;
    summary_.parameters = run_.model->parameters().count();
    summary_.wall_s = earlier_seconds_ + since_start_.seconds();
    summary_.best_val_loss = state_.best_val_loss;
    summary_.best_step = state_.best_step;
    if (state_.tokens) {
      summary_.tokens = static_cast<double>(*state_.tokens);
      summary_.flops = *summary_.tokens * training_flops_per_token(*run_.model);
    }
    if (folder_ != nullptr) folder_->write_summary(summary_);
  }

  RunSetup run_;
  const TrainConfig& settings_;
  RunState& state_;
  RunFolder* folder_;
  const RunOptions& options_;
  const Stopwatch& since_start_;
  int64_t saved_step_;
  double earlier_seconds_ = 0;
  double unlogged_seconds_ = 0, unlogged_tokens_ = 0;
  TaskMetrics on_training_rows_;  // at the last evaluation
  Summary summary_;
};

// A new folder is made only once the config and the data are known to be good.
RunSetup open_run(const Config& config, const RunOptions& options,
                  std::optional<RunFolder>& folder) {
  std::filesystem::path path = options.folder;
  if (path.empty() && options.resume) path = RunFolder::latest(options.name).value_or("");
  if (std::filesystem::exists(path)) folder.emplace(path, options.resume);
  RunSetup run = folder && options.resume ? resume_run(config, *folder, options.corpus)
                                          : set_up_run(config, options.corpus);
  if (!folder) {
    folder.emplace(path.empty() ? RunFolder::fresh(options.name) : path, false);
    if (options.resume) note("there is no checkpoint to resume from, so this starts at step 0");
  }
  return run;
}

}  // namespace

RunResult train(const Config& config, const RunOptions& options) {
  const Stopwatch since_start;
  const Silence silence(!options.ranks.leads());
  std::optional<RunFolder> folder;
  RunSetup run = options.ranks.leads() ? open_run(config, options, folder) : RunSetup();
  share_run(run, options.ranks);
  return Loop(std::move(run), folder ? &*folder : nullptr, options, since_start).run();
}

}  // namespace tapeformer
