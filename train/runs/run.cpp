#include "train/runs/run.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "core/backend.h"
#include "core/check.h"
#include "train/config/config_paths.h"
#include "train/engine/cost.h"
#include "train/engine/initial_model.h"
#include "train/engine/sharpness.h"
#include "train/engine/spikes.h"
#include "train/io/progress.h"
#include "train/models/compute.h"
#include "train/runs/block_checks.h"
#include "train/runs/code_versions.h"
#include "train/runs/evaluator.h"
#include "train/runs/pacer.h"
#include "train/runs/resuming.h"
#include "train/runs/summariser.h"

namespace tapeformer {
namespace {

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
        saver_(run_, folder, options.ranks),
        evaluator_(run_, folder, options, saver_),
        summariser_(run_, folder, options.ranks, since_start),
        pacer_(run_, options, since_start) {}

  RunResult run() {
    if (state_.step == 0) state_.tokens = 0;
    if (!run_.config.lets_objective_stop()) state_.stop_reason.clear();
    count_undeclared_flops(*run_.model);
    pacer_.estimate_steps();
    if (folder_ != nullptr) start_folder();
    const bool diverged = !take_steps();
    if (watch_ && diverged) watch_->add_divergence();
    if (watch_) summariser_.record(*watch_, !diverged && is_abandoned());
    const Summary& summary = summariser_.finish(diverged, evaluator_, saver_);
    if (folder_ == nullptr) return {{}, summary};
    RunResult result{folder_->path(), summary};
    for (RunObserver* observer : options_.observers) observer->ended(result);
    return result;
  }

 private:
  void start_folder() {
    // This may refuse, so it comes before the logs are cut.
    if (state_.step == 0 && run_.config.lora.rank > 0)
      state_.frozen_checksum = save_frozen_weights(folder_->path(), run_.model->parameters());
    folder_->start(config_yaml(), state_.step);
    record_code_versions(run_.config, folder_->path());
    for (RunObserver* observer : options_.observers) observer->started(run_, folder_->path());
    if (state_.step > 0) return;
    state_.initial_logits = logits_now();
    saver_.keep_if_due();
  }

  // It has the steps in place of a time budget, and so repeats the run on any machine.
  std::string config_yaml() const {
    Config config = run_.config;
    config.train.minutes.reset();
    return to_yaml_in(folder_->config(), config);
  }

  // Only the leader's watch is given lines.
  void start_watching() {
    if (!run_.config.is_ramp() && !run_.config.stops_on_failure()) return;
    watch_.emplace(training_baseline(run_, options_.ranks), run_.config.schedule.warmup_steps);
    if (folder_ == nullptr) return;
    for (const Metrics& line : read_metrics(folder_->path())) watch_->add(line, settings_.steps);
  }

  bool is_abandoned() const {
    return run_.config.stops_on_failure() && !evaluator_.is_run_over() &&
           options_.ranks.any(watch_->failure().has_value());
  }

  // The methods below that return a bool return false if the run has diverged.

  bool take_steps() try {
    start_watching();
    if (state_.step == 0) evaluator_.evaluate_the_start();
    bool finite = finish_pending_evaluation();
    while (finite && !evaluator_.is_run_over() && !is_abandoned() &&
           state_.step < options_.stop_after && !options_.ranks.any(stop_requests() > 0)) {
      finite = step();
      if (pacer_.revise_steps() && folder_ != nullptr) write_file(folder_->config(), config_yaml());
    }
    return finite && (saver_.is_saved() || saver_.save_last());
  } catch (...) {
    save_after_error();
    if (all_ranks_fail_) options_.ranks.wait_for_all();  // the first to exit ends the others
    throw;
  }

  bool step() {
    const Stopwatch watch;
    const int64_t step = state_.step + 1;
    const int64_t interval = run_.config.diagnostics.every;
    const bool is_watched = interval > 0 && (step == 1 || step % interval == 0);
    std::optional<Diagnostics> diagnostics;
    if (is_watched && folder_ != nullptr) diagnostics = {step};
    const std::optional<StepResult> result = update(step, diagnostics);
    if (!result) return true;
    if (interval > 0 && !is_watched && !std::isfinite(result->gradient_norm))
      diagnostics = watch_again(step);

    // The weights have changed. The state follows before anything can fail, so it is fit to save.
    bool finite = std::isfinite(result->loss) && std::isfinite(result->gradient_norm);
    state_.step = step;
    if (state_.tokens) *state_.tokens += result->tokens;
    count_spike(result->loss, state_.loss_spikes);
    count_spike(result->gradient_norm, state_.gradient_spikes);
    count_stop_request(result->stop);
    const bool evaluates = state_.evaluation_due =
        finite && (step == settings_.steps || !state_.stop_reason.empty() ||
                   state_.is_at_multiple_of(settings_.eval_every));

    unlogged_seconds_ += watch.seconds();
    unlogged_tokens_ += static_cast<double>(result->tokens);
    Metrics metrics{step, result->loss, result->lr, result->gradient_norm,
                    unlogged_tokens_ / unlogged_seconds_};
    metrics.balance_loss = result->balance_loss;
    metrics.auxiliary_loss = result->auxiliary_loss;
    metrics.step_metrics = result->metrics;
    if (finite) saver_.keep_if_due();
    // The line goes out before a long evaluation can be cut short, and gains its score afterwards.
    const bool logs = !finite || evaluates || watch_ || step == 1 ||
                      state_.is_at_multiple_of(settings_.log_every);
    if (folder_ != nullptr) log_or_hold(metrics, logs, finite);
    if (watch_ && folder_ != nullptr) watch_->add(metrics, settings_.steps);
    if (logs) unlogged_seconds_ = unlogged_tokens_ = 0;
    if (diagnostics) {
      diagnostics->output_change = rms_difference(logits_now(), state_.initial_logits);
      if (finite && run_.config.diagnostics.sharpness) add_sharpness(*diagnostics);
      folder_->log(*diagnostics);
    }
    if (const std::optional<Evaluation> result_now = evaluates ? evaluate() : std::nullopt) {
      metrics = result_now->added_to(metrics);
      finite = std::isfinite(*metrics.val_loss);
      if (folder_ != nullptr) folder_->log_score(metrics);
    }
    finite = finite && (!saver_.is_due() || saver_.save_last());
    for (RunObserver* observer : options_.observers) {
      if (folder_ != nullptr) observer->stepped(metrics);
    }
    return finite;
  }

  // A run that is shorter than the objective's patience still says why it learnt nothing.
  void count_stop_request(const std::optional<StopRequest>& request) {
    state_.steps_asking_to_stop = request ? state_.steps_asking_to_stop + 1 : 0;
    if (request && run_.config.lets_objective_stop() &&
        state_.steps_asking_to_stop >= std::min(request->steps_in_a_row, settings_.steps))
      state_.stop_reason = request->reason;
  }

  // The steps that led up to a divergence are logged after all, as they show how it came.
  void log_or_hold(const Metrics& metrics, bool logs, bool finite) {
    constexpr size_t kMostHeld = 100;
    if (!logs) {
      if (held_.size() == kMostHeld) held_.pop_front();
      return held_.push_back(metrics);
    }
    if (!finite) {
      for (const Metrics& line : held_) folder_->log(line);
    }
    held_.clear();
    folder_->log(metrics);
  }

  // Nothing if a stop came between two micro-batches, which leaves the model as it was.
  std::optional<StepResult> update(int64_t step, std::optional<Diagnostics>& diagnostics) try {
    const std::vector<Example> examples = draw(step);
    if (!diagnostics) return run_.trainer->step(examples, {}, options_.hooks);
    return diagnosed_step(*run_.trainer, *run_.model, examples, *diagnostics,
                          options_.hooks != nullptr ? *options_.hooks : Hooks());
  } catch (const Stopped&) {
    return std::nullopt;
  } catch (const OutOfDeviceMemory& error) {
    fail("{}. Other programs may hold some; {}", error.what(),
         memory_advice(run_.config, *run_.model, run_.trainer->precision()));
  }

  // A gradient that is not finite leaves the weights as they were. So the step can be taken once
  // more, this time with the diagnostics, to see in which layer it goes wrong.
  std::optional<Diagnostics> watch_again(int64_t step) {
    std::optional<Diagnostics> diagnostics;
    if (folder_ != nullptr) diagnostics = {step};
    run_.trainer->optimizer().set_steps(step - 1);
    return update(step, diagnostics) ? diagnostics : std::nullopt;
  }

  void add_sharpness(Diagnostics& diagnostics) const {
    const std::vector<Example> examples =
        run_.training->draw(run_.config.seed, diagnostics.step, settings_.batch_size);
    const std::function<void()> backward = run_.trainer->plain_backward(examples, options_.hooks);
    const Parameters& parameters = run_.model->parameters();
    diagnostics.sharpness = sharpness(parameters, backward);
    diagnostics.adam_sharpness = adam_sharpness(parameters, backward, run_.trainer->optimizer(),
                                                optimizer_settings(run_.config));
  }

  // If one rank cannot read its data, all fail together, so that the leader can save.
  std::vector<Example> draw(int64_t step) {
    std::vector<Example> examples;
    try {
      examples = run_.training->draw(run_.config.seed, step, settings_.batch_size);
    } catch (const Error&) {
      all_ranks_fail_ = options_.ranks.any(true);
      throw;
    }
    all_ranks_fail_ = options_.ranks.any(false);
    if (all_ranks_fail_) fail("another rank could not read its data");
    return examples;
  }

  std::vector<float> logits_now() const {
    return sample_logits(*run_.model, run_.validation->at(0));
  }

  std::optional<Evaluation> evaluate() {
    state_.evaluation_due = true;
    all_ranks_fail_ = true;  // they have the same weights
    check_promises(run_);
    all_ranks_fail_ = false;
    return evaluator_.evaluate_now();
  }

  // A resumed run first makes the evaluation that a stop cut short. One that is at its last step
  // already must still end with an evaluation.
  bool finish_pending_evaluation() {
    const bool was_cut_short = state_.evaluation_due;
    if (!was_cut_short && !evaluator_.is_run_over()) return true;
    const std::optional<Evaluation> result = evaluate();
    if (!result) return true;
    if (was_cut_short && folder_ != nullptr) {
      const Metrics line = result->added_to({state_.step});
      folder_->log_score(line);
      note(fmt::format("step {}  {}", state_.step, describe_score(line)));
    }
    return std::isfinite(result->validation.loss.value()) && (!was_cut_short || saver_.save_last());
  }

  // A hook, a block or the data can fail only before a step's update, so the finished steps are
  // whole. The first error is the one to report, and a failure here is only noted.
  void save_after_error() try {
    const bool is_between_steps = run_.trainer->optimizer().steps() == state_.step;
    if (folder_ == nullptr || state_.step == 0 || !is_between_steps) return;
    if (!saver_.is_saved() && !saver_.save_last()) return;
    summariser_.write();
    note(fmt::format("an error ends the run, which is saved at step {}. Continue with --resume",
                     state_.step));
  } catch (const std::exception& error) {
    note(fmt::format("the run could not be saved: {}", error.what()));
  }

  RunSetup run_;
  const TrainConfig& settings_;
  RunState& state_;
  RunFolder* folder_;
  const RunOptions& options_;
  Saver saver_;
  Evaluator evaluator_;
  Summariser summariser_;
  Pacer pacer_;
  std::optional<FailureWatch> watch_;
  std::deque<Metrics> held_;  // the last steps since a line was logged
  double unlogged_seconds_ = 0, unlogged_tokens_ = 0;
  bool all_ranks_fail_ = false;
};

// The run's own files would become part of its data, which could then never be read as it was.
void check_apart_from_data(const std::filesystem::path& folder, const DataConfig& data) {
  for (const Paths& paths : {data.path, data.validation_path}) {
    for (const std::filesystem::path& path : paths) {
      if (std::error_code absent; std::filesystem::equivalent(folder, path, absent))
        refuse("{} is the folder of the run's data. Choose another --out", folder.string());
    }
  }
}

// A new folder is made only once the config and the data are known to be good.
RunSetup open_run(const Request& config, const RunOptions& options,
                  std::optional<RunFolder>& folder) {
  std::filesystem::path path = options.folder;
  if (path.empty() && options.resume) path = RunFolder::latest(options.name).value_or("");
  check_apart_from_data(path, config.data);
  if (std::filesystem::exists(path)) folder.emplace(path, options.resume);
  RunSetup run = folder && options.resume
                     ? resume_run(config, *folder, options.corpus, options.ranks.count)
                     : set_up_run(config, options.corpus, options.ranks.count);
  check_block_design(run);
  const Example first = run.training->at(0);
  refuse_unread_keys(*run.task, *run.model, batch_for(*run.task, *run.model, {&first, 1}, nullptr));
  check_sample_prompts(run);
  if (!folder) {
    folder.emplace(path.empty() ? RunFolder::fresh(options.name) : path, false);
    if (options.resume) note("there is no checkpoint to resume from, so this starts at step 0");
  }
  return run;
}

}  // namespace

RunResult train(const Request& request, const RunOptions& options) {
  const Stopwatch since_start;
  const Ranks& ranks = options.ranks;
  const Silence silence(!ranks.leads());
  if (!ranks.leads()) {
    RunSetup run = join_run(ranks);
    const UseCompute in_use(choose_compute(run.config).in_f32());
    return Loop(std::move(run), nullptr, options, since_start).run();
  }
  const UseCompute in_use(choose_compute(request).in_f32());
  std::optional<RunFolder> folder;
  RunSetup run = share_run(open_run(request, options, folder), ranks);
  return Loop(std::move(run), &*folder, options, since_start).run();
}

}  // namespace tapeformer
