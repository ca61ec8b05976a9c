#include "train/runs/run.h"

#include <algorithm>
#include <cmath>

#include "core/backend.h"
#include "core/check.h"
#include "train/config/config_paths.h"
#include "train/engine/cost.h"
#include "train/engine/initial_model.h"
#include "train/io/progress.h"
#include "train/models/compute.h"
#include "train/runs/block_checks.h"
#include "train/runs/code_versions.h"
#include "train/runs/evaluator.h"
#include "train/runs/resuming.h"
#include "train/runs/step_count.h"

namespace tapeformer {
namespace {

bool is_due(int64_t step, int64_t interval) { return interval > 0 && step % interval == 0; }

// The mean over the last tenth of the batches that were logged up to `step`.
double recent_loss(std::vector<Metrics> lines, int64_t step) {
  std::erase_if(lines, [&](const Metrics& line) { return line.step == 0 || line.step > step; });
  RunningMean loss;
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
        evaluator_(run_, options),
        since_start_(since_start),
        saved_step_(state_.step) {}

  RunResult run() {
    if (state_.step == 0) state_.tokens = 0;
    continue_epoch(run_);
    count_undeclared_flops(*run_.model);
    if (folder_ != nullptr) start_folder();
    if (!take_steps()) summary_.status = RunStatus::kDiverged;
    summarise();
    if (folder_ == nullptr) return {{}, summary_};
    write_summary();
    RunResult result{folder_->path(), summary_};
    for (RunObserver* observer : options_.observers) observer->ended(result);
    return result;
  }

 private:
  int stops() const { return options_.ranks.largest(stop_requests()); }
  bool on_any_rank(bool fact) const { return options_.ranks.largest(fact ? 1 : 0) != 0; }

  // True at the last step, or after train.patience evaluations with no improvement.
  bool is_over(bool just_evaluated = false) const {
    const bool out_of_patience =
        settings_.patience > 0 && (just_evaluated || !state_.evaluation_due) &&
        is_due(state_.step, settings_.eval_every) &&
        state_.step - state_.best_step >= settings_.patience * settings_.eval_every;
    return state_.step == settings_.steps || out_of_patience;
  }

  void start_folder() {
    if (state_.step > 0)
      earlier_seconds_ = read_summary(folder_->path()).value_or(Summary()).wall_s;
    // This may refuse, so it comes before the logs are cut.
    if (state_.step == 0 && run_.config.lora.rank > 0)
      state_.frozen_checksum = save_frozen_weights(folder_->path(), run_.model->parameters());
    folder_->start(to_yaml_in(folder_->config(), run_.config), state_.step);
    record_code_versions(run_.config, folder_->path());
    for (RunObserver* observer : options_.observers) observer->started(run_, folder_->path());
    if (state_.step > 0) return;
    state_.initial_logits = logits_now();
    keep_if_due();
  }

  // ---- Steps. The methods that return a bool return false if the run has diverged.

  bool take_steps() try {
    if (state_.step == 0) evaluate_the_start();
    bool finite = finish_pending_evaluation();
    while (finite && !is_over() && state_.step < options_.stop_after && stops() == 0) {
      finite = step();
    }
    return finite && (saved_step_ == state_.step || save_last());
  } catch (...) {
    save_after_error();
    if (all_ranks_fail_) options_.ranks.wait_for_all();  // the first to exit ends the others
    throw;
  }

  bool step() {
    const Stopwatch watch;
    const int64_t step = state_.step + 1;
    const int64_t interval = folder_ != nullptr ? run_.config.diagnostics.every : 0;
    std::optional<Diagnostics> diagnostics;
    if (interval > 0 && (step == 1 || is_due(step, interval))) diagnostics = {step};
    const std::optional<StepResult> result = update(step, diagnostics);
    if (!result) return true;

    // The weights have changed. The state follows before anything can fail, so it is fit to save.
    bool finite = std::isfinite(result->loss) && std::isfinite(result->gradient_norm);
    state_.step = step;
    if (state_.tokens) *state_.tokens += result->tokens;
    const bool evaluates = state_.evaluation_due =
        finite && (step == settings_.steps || is_due(step, settings_.eval_every));

    unlogged_seconds_ += watch.seconds();
    unlogged_tokens_ += static_cast<double>(result->tokens);
    Metrics metrics{step, result->loss, result->lr, result->gradient_norm,
                    unlogged_tokens_ / unlogged_seconds_};
    metrics.balance_loss = result->balance_loss;
    metrics.auxiliary_loss = result->auxiliary_loss;
    if (finite) keep_if_due();
    metrics.step_metrics = result->metrics;
    // The line goes out before a long evaluation can be cut short, and gains its score afterwards.
    const bool logs = !finite || evaluates || step == 1 || is_due(step, settings_.log_every);
    if (logs && folder_ != nullptr) folder_->log(metrics);
    if (logs) unlogged_seconds_ = unlogged_tokens_ = 0;
    if (diagnostics) {
      diagnostics->output_change = rms_difference(logits_now(), state_.initial_logits);
      folder_->log(*diagnostics);
    }
    if (const std::optional<Evaluation> result_now = evaluates ? validate() : std::nullopt) {
      metrics = result_now->added_to(metrics);
      finite = std::isfinite(*metrics.val_loss);
      if (folder_ != nullptr) folder_->log_score(metrics);
    }
    finite = finite && (!is_save_due() || save_last());
    for (RunObserver* observer : options_.observers) {
      if (folder_ != nullptr) observer->stepped(metrics);
    }
    return finite;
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

  // If one rank cannot read its data, all fail together, so that the leader can save.
  std::vector<Example> draw(int64_t step) {
    std::vector<Example> examples;
    try {
      examples = run_.training->draw(run_.config.seed, step, settings_.batch_size);
    } catch (const Error&) {
      all_ranks_fail_ = on_any_rank(true);
      throw;
    }
    all_ranks_fail_ = on_any_rank(false);
    if (all_ranks_fail_) fail("another rank could not read its data");
    return examples;
  }

  std::vector<float> logits_now() const {
    return sample_logits(*run_.model, run_.validation->at(0));
  }

  // ---- Evaluations

  // Fine-tuning can make a model worse. So where such a run chooses among its steps, step 0
  // competes even if it is not logged. Its weights wait in a file of their own, so that a run which
  // is stopped before its first evaluation stands for its last step, and not for its start.
  void evaluate_the_start() {
    const bool chooses = settings_.eval_every > 0 && settings_.eval_every < settings_.steps;
    const bool competes = chooses && !run_.config.init_from.empty() && options_.stop_after > 0;
    if (!settings_.eval_at_start && !competes) return;
    const std::optional<Evaluation> result = evaluator_.on_fixed_windows();
    if (!result || folder_ == nullptr) return;
    if (settings_.eval_at_start) folder_->log_score(result->added_to({}));
    note("before training:  " + describe_score(result->added_to({})));
    if (result->selection_score() < state_.best_score.value_or(INFINITY))
      save_as_best(result->selection_score(), folder_->start_weights());
  }

  // A resumed run first makes the evaluation that a stop cut short. One that is at its last step
  // already must still end with an evaluation.
  bool finish_pending_evaluation() {
    const bool was_cut_short = state_.evaluation_due;
    if (!was_cut_short && !is_over()) return true;
    const std::optional<Evaluation> result = validate();
    if (!result) return true;
    if (was_cut_short && folder_ != nullptr) folder_->log_score(result->added_to({state_.step}));
    return std::isfinite(result->validation.loss.value()) && (!was_cut_short || save_last());
  }

  // The last step reports the whole split, but competes for best.ckpt on the same windows as the
  // others, since an easier or harder sample would otherwise decide.
  std::optional<Evaluation> validate() {
    constexpr double kSecondsWorthASave = 5;
    state_.evaluation_due = true;
    all_ranks_fail_ = true;  // they have the same weights
    check_promises(run_);
    all_ranks_fail_ = false;
    const int64_t all = run_.validation->size();
    const bool one_serves = state_.step == settings_.steps && settings_.eval_windows >= all;
    const Stopwatch watch;
    const std::optional<Evaluation> on_windows =
        one_serves ? evaluator_.for_the_summary(all) : evaluator_.on_fixed_windows();
    if (!on_windows) return std::nullopt;
    const double score = on_windows->selection_score();
    const bool is_best =
        on_any_rank(folder_ != nullptr && score < state_.best_score.value_or(INFINITY));
    const int64_t earlier_best = state_.best_step;
    if (is_best) state_.best_step = state_.step;
    const bool ends = is_over(true);
    state_.best_step = earlier_best;  // until best.ckpt is written
    if (ends && !one_serves) {
      const double seconds =
          watch.seconds() * static_cast<double>(all) / static_cast<double>(settings_.eval_windows);
      if (seconds > kSecondsWorthASave && std::isfinite(score) && saved_step_ != state_.step)
        save_last();
    }
    std::optional<Evaluation> result =
        ends && !one_serves ? evaluator_.for_the_summary(all) : on_windows;
    if (!result) return std::nullopt;
    state_.evaluation_due = false;
    if (!std::isfinite(result->validation.loss.value())) return result;
    last_selection_score_ = score;
    if (ends) last_evaluation_ = result;
    if (is_best) step_saved_as_best_ = state_.best_step = state_.step;
    if (folder_ == nullptr) return result;
    if (is_best) {
      write_review(*result);
      save_as_best(score, folder_->best());
      std::filesystem::remove(folder_->start_weights());
    } else if (std::filesystem::exists(folder_->start_weights())) {
      std::filesystem::rename(folder_->start_weights(), folder_->best());
    }
    return result;
  }

  void write_review(const Evaluation& best) const {
    folder_->write_review(state_.best_step,
                          run_.task->predicting().error_report(best.validation, *run_.validation,
                                                               run_.validation_split));
  }

  // ---- Saving

  CheckpointHeader header() const {
    CheckpointHeader header{run_.config, run_.task->tokenizer(), state_, run_.metadata};
    header.config.objective.initial_checksum = run_.task->setup().shared->initial_checksum;
    return header;
  }

  void save_as_best(double score_on_windows, const std::filesystem::path& file) {
    state_.best_score = score_on_windows;
    state_.best_step = state_.step;
    save_checkpoint(file, header(), run_.model->parameters());
  }

  void keep_if_due() const {
    if (folder_ == nullptr || !is_due(state_.step, settings_.keep_every)) return;
    const std::filesystem::path file = folder_->kept(state_.step);
    check_replaceable(file, CheckpointReader::recognises(file), "a checkpoint");
    save_checkpoint(file, header(), run_.model->parameters());
  }

  // By default a run saves when it evaluates. Where that is once in an epoch, or never, it also
  // saves as often as a run of steps would.
  bool is_save_due() const {
    if (saved_step_ == state_.step) return true;  // it was saved before its evaluation
    if (settings_.checkpoint_every) return is_due(state_.step, *settings_.checkpoint_every);
    const int64_t usual = TrainConfig().eval_every;
    const bool evaluates_seldom =
        settings_.eval_every == 0 || (settings_.epochs && settings_.eval_every > usual);
    return is_due(state_.step, settings_.eval_every) ||
           (evaluates_seldom && is_due(state_.step, usual));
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

  // A hook, a block or the data can fail only before a step's update, so the finished steps are
  // whole. The first error is the one to report, and a failure here is only noted.
  void save_after_error() try {
    const bool is_between_steps = run_.trainer->optimizer().steps() == state_.step;
    if (folder_ == nullptr || state_.step == 0 || !is_between_steps) return;
    if (saved_step_ != state_.step && !save_last()) return;
    write_summary();
    note(fmt::format("an error ends the run, which is saved at step {}. Continue with --resume",
                     state_.step));
  } catch (const std::exception& error) {
    note(fmt::format("the run could not be saved: {}", error.what()));
  }

  // ---- The summary

  // Scores the last step, and then best.ckpt, whose weights take the place of the model's. The run
  // is saved by now. One that has not reached its end scores only a sample, and a further request
  // to stop skips even that.
  void summarise() {
    const bool diverged = summary_.status == RunStatus::kDiverged;
    const bool completes = !diverged && last_evaluation_;
    const int64_t examples = completes ? run_.validation->size() : evaluator_.quick_to_score();
    const int stops_so_far = completes ? stops() : 1;
    const bool has_best = on_any_rank(folder_ != nullptr && state_.best_score &&
                                      std::filesystem::exists(folder_->best()));
    const bool best_is_apart = has_best && (diverged || step_saved_as_best_ != state_.step);
    if (has_best) summary_.best_step = state_.best_step;
    if (!completes || best_is_apart) write_summary();
    if (examples == 0) return;

    if (!completes && !diverged)
      last_evaluation_ = evaluator_.for_the_summary(examples, stops_so_far);
    std::optional<Evaluation> used = diverged ? std::nullopt : last_evaluation_;
    if (best_is_apart && (diverged || used)) {
      load_weights(&RunFolder::best);
      used = evaluator_.for_the_summary(examples, stops_so_far);
    }
    if (!used) return;
    if (completes) summary_.status = RunStatus::kCompleted;
    // The fixed windows are a sample. At the end of the run, the whole split has the last word.
    if (completes && state_.step == settings_.steps &&
        on_any_rank(last_evaluation_->selection_score() < used->selection_score())) {
      used = last_evaluation_;
      load_weights(&RunFolder::last);
      summary_.best_step = state_.step;
      if (folder_ != nullptr) save_as_best(last_selection_score_, folder_->best());
    }
    if (folder_ == nullptr) return;
    if (best_is_apart) write_review(*used);
    add_to_summary(*used, examples);
  }

  void load_weights(std::filesystem::path (RunFolder::*file)() const) const {
    Parameters& parameters = run_.model->parameters();
    if (folder_ != nullptr) CheckpointReader((folder_->*file)()).read(parameters);
    options_.ranks.broadcast(parameters.values().mutable_floats());
  }

  // `used` is of the weights that the run folder stands for.
  void add_to_summary(const Evaluation& used, int64_t examples) {
    const FinalScores scores = scores_of(used, summary_.best_step.value_or(state_.step));
    summary_.val_loss = scores.val_loss;
    summary_.val_metrics = scores.val_metrics;
    summary_.train_metrics = scores.train_metrics;
    if (summary_.status == RunStatus::kDiverged) {
      summary_.last = FinalScores();
    } else if (last_evaluation_->validation.loss.value() != scores.val_loss) {
      summary_.last = scores_of(*last_evaluation_, state_.step);
    }
    summary_.main_metric = used.main_metric;
    summary_.scored_share =
        static_cast<double>(examples) / static_cast<double>(run_.validation->size());
    summary_.baseline_loss =
        run_.task->baseline_loss(*run_.training, *run_.validation, used.validation);
    if (const TaskKind& kind = *run_.task->setup().kind; !kind.base.empty())
      summary_.loss_of = used.validation.loss_of.empty() ? kind.name : used.validation.loss_of;
    summary_.baseline_accuracy = accuracy_of_guessing(run_.config.model, used.validation);
  }

  FinalScores scores_of(const Evaluation& evaluation, int64_t step) const {
    Metrics metrics = evaluation.added_to({});
    if (metrics.train_metrics.empty())
      metrics.train_metrics["loss"] = recent_loss(read_metrics(folder_->path()), step);
    return {metrics.val_loss, metrics.val_metrics, metrics.train_metrics};
  }

  void write_summary() {
    summary_.steps = state_.step;
    summary_.parameters = run_.model->parameters().count();
    summary_.wall_s = earlier_seconds_ + since_start_.seconds();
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
  const Evaluator evaluator_;
  const Stopwatch& since_start_;
  int64_t saved_step_;
  std::optional<int64_t> step_saved_as_best_;  // since this process began
  double earlier_seconds_ = 0;
  double unlogged_seconds_ = 0, unlogged_tokens_ = 0;
  std::optional<Evaluation> last_evaluation_;  // of the weights that the run ends with
  double last_selection_score_ = 0;            // on the fixed windows
  bool all_ranks_fail_ = false;
  Summary summary_;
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
RunSetup open_run(const Config& config, const RunOptions& options,
                  std::optional<RunFolder>& folder) {
  std::filesystem::path path = options.folder;
  if (path.empty() && options.resume) path = RunFolder::latest(options.name).value_or("");
  check_apart_from_data(path, config.data);
  if (std::filesystem::exists(path)) folder.emplace(path, options.resume);
  RunSetup run = folder && options.resume ? resume_run(config, *folder, options.corpus)
                                          : set_up_run(config, options.corpus);
  const Example first = run.training->at(0);
  refuse_unread_keys(*run.task, *run.model, batch_for(*run.task, *run.model, {&first, 1}, nullptr));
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
  const UseCompute in_use(choose_compute(config).in_f32());
  std::optional<RunFolder> folder;
  RunSetup run = options.ranks.leads() ? open_run(config, options, folder) : RunSetup();
  share_run(run, options.ranks);
  return Loop(std::move(run), folder ? &*folder : nullptr, options, since_start).run();
}

}  // namespace tapeformer
