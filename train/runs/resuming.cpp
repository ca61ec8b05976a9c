#include "train/runs/resuming.h"

#include <fmt/ranges.h>

#include "core/check.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/io/progress.h"
#include "train/models/factory.h"
#include "train/models/fine_tuning.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// Refuses what a resumed run cannot change.
void compare_with_saved(Config config, const CheckpointHeader& saved, uint32_t data_fingerprint,
                        const fs::path& file) {
  config.model.vocab_size = saved.config.model.vocab_size;
  std::vector<std::string> obstacles;
  for (const Difference& change : differences(saved.config, config)) {
    if (!change.fixed) continue;
    obstacles.push_back(
        fmt::format("{} was {} and is now {}", change.key, change.before, change.after));
  }
  if (obstacles.empty() && data_fingerprint != saved.state.data_fingerprint) {
    obstacles.emplace_back("the text in data.path or data.validation_path has changed");
  }
  if (!obstacles.empty()) {
    refuse(
        "cannot resume from {}: {}. Restore that, or start a new run, with init_from to keep "
        "the weights",
        file.string(), fmt::join(obstacles, "; "));
  }
}

RunSetup resume_from(Config config, const fs::path& file, const Corpus* given) {
  CheckpointReader reader(file);
  const CheckpointHeader& saved = reader.header();
  if (!saved.tokenizer) refuse("{} has no tokenizer, so it is not of a run", file.string());
  if (!config.init_from.empty())
    adopt_architecture(saved.config, saved.config.model.context, config);
  // A new model's context was fitted to its rows.
  if (task_kind(config).draws_in_epochs && !config.origins.contains("model.context"))
    config.model.context = saved.config.model.context;
  config.data.as_format_1 = saved.config.data.as_format_1;
  const Corpus corpus = given != nullptr ? *given : read_corpus(config);
  task_kind(config).choose_head(config, corpus);
  compare_with_saved(config, saved, corpus.fingerprint(), file);
  RunSetup run = declare_run(config, corpus, *saved.tokenizer, saved.state);
  if (run.config.train.steps < saved.state.step) {
    config.refuse_keys({"train.steps"},
                       fmt::format("train.steps is {}, but {} is at step {} already",
                                   run.config.train.steps, file.string(), saved.state.step));
  }
  run.description = saved.description;
  run.model->parameters().allocate();
  run.trainer = std::make_unique<Trainer>(run.config, *run.model, run.task);
  reader.read(run.model->parameters(), run.trainer->optimizer().moments());
  run.trainer->optimizer().set_steps(run.state.step);
  note(fmt::format("resuming at step {} from {}", run.state.step, file.string()));
  for (const Difference& change : differences(saved.config, run.config)) {
    note(fmt::format("  {} changes from {} to {}", change.key, change.before, change.after));
  }
  return run;
}

// best.ckpt can be newer than the checkpoint that a run resumes from, so it has the score to beat.
void keep_the_best(const RunFolder& folder, RunState& state) {
  if (!fs::exists(folder.best())) return;
  try {
    const RunState best = CheckpointReader(folder.best()).header().state;
    state.best_score = best.best_score;
    state.best_val_loss = best.best_val_loss;
    state.best_step = best.step;
  } catch (const DamagedCheckpoint& error) {
    note(fmt::format("{}. The next evaluation replaces it", error.what()));
    state.best_score = state.best_val_loss = std::nullopt;
  }
}

}  // namespace

RunSetup resume_run(const Config& config, const RunFolder& folder, const Corpus* corpus) {
  std::vector<std::string> damage;
  for (const fs::path& file : {folder.last(), folder.previous()}) {
    if (!fs::exists(file)) continue;
    try {
      RunSetup run = resume_from(config, file, corpus);
      keep_the_best(folder, run.state);
      if (!damage.empty()) {
        // Left in place, it would replace the good checkpoint at the next save.
        fs::rename(folder.last(), folder.last().string() + ".damaged");
        note(fmt::format("  because {}. It is kept as last.ckpt.damaged", damage.front()));
      }
      return run;
    } catch (const DamagedCheckpoint& error) {
      damage.emplace_back(error.what());
    }
  }
  if (!damage.empty()) refuse("cannot resume: {}", fmt::join(damage, "; "));

  RunSetup run = set_up_run(config, corpus);
  if (fs::exists(folder.best())) {
    // The run ended before its first full save. Only that same run may start over in its folder.
    const CheckpointHeader best = CheckpointReader(folder.best()).header();
    compare_with_saved(run.config, best, run.state.data_fingerprint, folder.best());
    keep_the_best(folder, run.state);
  } else if (const fs::path file = folder.path() / "config.yaml"; fs::exists(file)) {
    compare_with_saved(run.config, {load_config(file), {}, run.state}, run.state.data_fingerprint,
                       file);
  }
  note(fmt::format("{} has no checkpoint to resume from, so this starts at step 0",
                   folder.path().string()));
  return run;
}

}  // namespace tapeformer
