#include "train/runs/run.h"

#include <algorithm>
#include <cmath>

#include "autograd/tape.h"
#include "core/check.h"
#include "train/config/config_keys.h"
#include "train/engine/evaluation.h"
#include "train/io/progress.h"
#include "train/lab/report.h"
#include "train/runs/run_setup.h"
#include "train/runs/signals.h"

namespace tapeformer {
namespace {

bool is_due(int64_t step, int64_t interval) { return interval > 0 && step % interval == 0; }

TaskMetrics values_of(const Score& score) {
  TaskMetrics values;
  for (const auto& [name, metric] : score.metrics) values[name] = metric.value();
  return values;
}

// The training loop: what happens between one step and the next. Every rank runs it and comes to
// the same decisions. Only the leader has a folder.
class Loop {
 public:
  Loop(RunSetup run, RunFolder* folder, const RunOptions& options, const Stopwatch& since_start)
      : run_(std::move(run)),
        settings_(run_.config.train),
        folder_(folder),
        options_(options),
        since_start_(since_start),
        first_step_(run_.state.step),
        saved_step_(first_step_) {}

  RunResult run() {
    std::optional<StopSignals> signals(std::in_place);
    if (folder_ != nullptr) start_folder();
    bool finite = true;
    while (finite && run_.state.step < std::min(options_.stop_after, settings_.steps) &&
           stop_signal() == 0) {
      finite = step();
    }
    // A resumed run may be at its last step already, and must still end with its evaluation.
    if (first_step_ == settings_.steps) finite = std::isfinite(validate().loss.value());
    if (finite && saved_step_ != run_.state.step) finite = save_last();
    if (!finite) summary_.status = RunStatus::kDiverged;
    if (finite && run_.state.step == settings_.steps) summary_.status = RunStatus::kCompleted;

    const int signal = stop_signal();
    if (finite && !summary_.val_loss && (signal == 0 || options_.score_after_signal)) {
      write_summary();
      if (signal != 0) {
        note(fmt::format("saved step {}. Scoring it now; a second signal skips that",
                         run_.state.step));
      }
      signals.reset();
      report(score(INT64_MAX));
    }
    if (folder_ == nullptr) return {{}, summary_, signal};
    summary_.frequency_loss = run_.task->frequency_loss(*run_.training, *run_.validation);
    write_summary();
    const RunRecord record = RunRecord::read(folder_->path());
    report_page("Run: " + record.name, Study::of({record})).save(folder_->path() / "report.html");
    return {folder_->path(), summary_, signal};
  }

 private:
  void start_folder() {
    if (first_step_ > 0)
      earlier_seconds_ = read_summary(folder_->path()).value_or(Summary()).wall_s;
    folder_->start(to_yaml(run_.config), first_step_);
    const int ranks = options_.ranks.count;
    const Parameters& parameters = run_.model->parameters();
    note(fmt::format(
        "training {}{} parameters in {} on {}{} thread(s), into {}",
        settings_.freeze.empty() ? "" : with_commas(parameters.count_trainable()) + " of ",
        with_commas(parameters.count()), name_of(run_.trainer->precision()),
        ranks > 1 ? fmt::format("{} ranks of ", ranks) : "", thread_count(),
        folder_->path().string()));
    if (constexpr int64_t kLongToScore = 10'000'000;
        run_.validation->size() * run_.config.model.context > kLongToScore) {
      note(
          "the validation split has over 10 million tokens, and every stop scores them all. A "
          "lower data.validation_fraction is quicker");
    }
    if (first_step_ == 0) run_.state.initial_logits = logits_now();
  }

  int stop_signal() const { return options_.ranks.largest(StopSignals::received()); }

  // Returns false if the run has diverged.
  bool step() {
    const int64_t step = ++run_.state.step;
    const Stopwatch watch;
    const StepResult result =
        update(run_.training->draw(run_.config.seed, step, settings_.batch_size));
    unlogged_seconds_ += watch.seconds();
    unlogged_tokens_ += static_cast<double>(result.tokens);
    Metrics metrics{step, result.loss, result.lr, result.gradient_norm,
                    unlogged_tokens_ / unlogged_seconds_};

    metrics.balance_loss = result.balance_loss;
    bool finite = std::isfinite(result.loss) && std::isfinite(result.gradient_norm);
    if (finite && (step == settings_.steps || is_due(step, settings_.eval_every))) {
      const Score score = validate();
      metrics.val_loss = score.loss.value();
      metrics.val_metrics = values_of(score);
      finite = std::isfinite(*metrics.val_loss);
    }
    if (!finite || metrics.val_loss || step == 1 || is_due(step, settings_.log_every)) {
      if (folder_ != nullptr) folder_->log(metrics);
      unlogged_seconds_ = unlogged_tokens_ = 0;
    }
    show(metrics);
    const int64_t interval = settings_.checkpoint_every.value_or(settings_.eval_every);
    return finite && (!is_due(step, interval) || save_last());
  }

  StepResult update(const std::vector<Example>& examples) {
    const int64_t interval = folder_ != nullptr ? run_.config.diagnostics.every : 0;
    Diagnostics diagnostics{run_.state.step};
    if (interval == 0 || (diagnostics.step > 1 && !is_due(diagnostics.step, interval))) {
      return run_.trainer->step(examples);
    }
    const StepResult result = diagnosed_step(*run_.trainer, *run_.model, examples, diagnostics);
    diagnostics.output_change = rms_difference(logits_now(), run_.state.initial_logits);
    folder_->log(diagnostics);
    return result;
  }

  std::vector<float> logits_now() const {
    return sample_logits(*run_.model, run_.validation->at(0));
  }

  Score score(int64_t windows) const {
    const Precision precision(run_.trainer->precision());
    return evaluate(*run_.model, *run_.task, *run_.validation, {windows, options_.ranks});
  }

  void report(const Score& score) {
    summary_.val_loss = score.loss.value();
    summary_.val_metrics = values_of(score);
  }

  // The last step reports the whole split, but competes for best.ckpt on the same windows as the
  // others, since an easier or harder sample would otherwise decide.
  Score validate() {
    RunState& state = run_.state;
    Score result = score(settings_.eval_windows);
    const double on_windows = result.loss.value();
    if (state.step == settings_.steps) {
      if (settings_.eval_windows < run_.validation->size()) result = score(INT64_MAX);
      report(result);
    }
    const double loss = result.loss.value();
    if (folder_ != nullptr && std::isfinite(loss) &&
        on_windows < state.best_score.value_or(INFINITY)) {
      state.best_score = on_windows;
      state.best_val_loss = loss;
      save_checkpoint(folder_->best(), header(), run_.model->parameters());
    }
    return result;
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
                      run_.trainer->optimizer().moments(), folder_->previous());
    }
    saved_step_ = run_.state.step;
    return true;
  }

  CheckpointHeader header() const { return {run_.config, run_.task->tokenizer(), run_.state}; }

  void show(const Metrics& metrics) const {
    const double per_step = in_loop_.seconds() / static_cast<double>(metrics.step - first_step_);
    const std::string line = fmt::format(
        "step {:>{}}/{}  loss {:.3f}  {} tokens/s  {} left", metrics.step,
        std::to_string(settings_.steps).size(), settings_.steps, metrics.loss,
        with_commas(std::llround(metrics.tokens_per_s)),
        format_duration(per_step * static_cast<double>(settings_.steps - metrics.step)));
    if (!metrics.val_loss) return show_status(line);
    note(fmt::format("{}  val_loss {:.3f}", line, *metrics.val_loss));
  }

  void write_summary() {
    summary_.steps = run_.state.step;
    summary_.parameters = run_.model->parameters().count();
    summary_.wall_s = earlier_seconds_ + since_start_.seconds();
    summary_.best_val_loss = run_.state.best_val_loss;
    if (folder_ != nullptr) folder_->write_summary(summary_);
  }

  RunSetup run_;
  const TrainConfig& settings_;
  RunFolder* folder_;
  const RunOptions& options_;
  const Stopwatch& since_start_;
  const Stopwatch in_loop_;
  const int64_t first_step_;
  int64_t saved_step_;
  double earlier_seconds_ = 0;
  double unlogged_seconds_ = 0, unlogged_tokens_ = 0;
  Summary summary_;
};

// A new folder is made only once the config and the data are known to be good.
RunSetup open_run(const Config& config, const RunOptions& options,
                  std::optional<RunFolder>& folder) {
  std::filesystem::path path = options.folder;
  if (path.empty() && options.resume) path = RunFolder::latest(options.name).value_or("");
  if (std::filesystem::exists(path)) folder.emplace(path, options.resume);
  RunSetup run = folder && options.resume ? resume_run(config, *folder) : set_up_run(config);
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
