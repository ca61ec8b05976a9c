#include "train/runs/resuming.h"

#include <fmt/ranges.h>

#include "core/check.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/config/config_paths.h"
#include "train/io/progress.h"
#include "train/models/factory.h"
#include "train/models/sizing.h"
#include "train/runs/code_versions.h"
#include "train/tasks/rewards.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// Refuses what a resumed run cannot change.
void compare_with_saved(Config config, const CheckpointHeader& saved, uint32_t data_fingerprint,
                        const fs::path& file) {
  config.model.vocab_size = saved.config.model.vocab_size;
  Config before = saved.config;
  follow_moves(before, config);
  std::vector<std::string> obstacles;
  for (const Difference& change : differences(before, config)) {
    if (!change.fixed) continue;
    obstacles.push_back(
        fmt::format("{} was {} and is now {}", change.key, change.before, change.after));
  }
  const std::string &base = task_kind(config).base, &base_before = before.objective.base;
  if (!base_before.empty() && base != base_before && config.objective.kind == before.objective.kind)
    obstacles.push_back(
        fmt::format("the objective's base was {} and is now {}", base_before, base));
  // The labels come from the data, unless the config sets them.
  const bool data_may_be_why = obstacles.empty() || before.model.labels != config.model.labels;
  if (data_may_be_why && data_fingerprint != saved.state.data_fingerprint) {
    obstacles.emplace_back(
        "the text in data.path or data.validation_path has changed, or an earlier release of "
        "tapeformer began the run, and read or split it in another way");
  }
  if (!obstacles.empty()) {
    refuse(
        "cannot resume from {}: {}. Restore that, or start a new run, with init_from to keep "
        "the weights",
        file.string(), fmt::join(obstacles, "; "));
  }
}

// An earlier release may have begun the run on data that today's readers refuse.
Corpus read_again(const Config& config, const fs::path& file) {
  try {
    return read_corpus(config);
  } catch (const InputError& error) {
    refuse("cannot resume from {}: {}. Or start a new run, with init_from to keep the weights",
           file.string(), error.what());
  }
}

std::string reward_name(const Config& config) {
  const auto key = config.objective.keys.find("reward");
  const auto* name =
      key != config.objective.keys.end() ? std::get_if<std::string>(&key->second) : nullptr;
  return name != nullptr ? *name : "";
}

void check_reward_is_given(const Config& config, const Config& saved, const fs::path& file) {
  const std::string before = reward_name(saved), now = reward_name(config);
  if (before.empty() || saved.objective.kind != "grpo" || config.objective.kind != "grpo") return;
  if (find_reward(before).value_or(Reward()).version == "built in") return;
  if (!now.empty() && (now != before || find_reward(now))) return;
  refuse(
      "cannot resume from {}: no stored file holds the code of its reward '{}'. Pass the function "
      "again, as in tapeformer.train(..., reward=f, resume=True)",
      file.string(), before);
}

RunSetup resume_from(const Request& request, const fs::path& file, const Corpus* given) {
  CheckpointReader reader(file);
  const CheckpointHeader& saved = reader.header();
  if (!saved.tokenizer) refuse("{} has no tokenizer, so it is not of a run", file.string());
  check_reward_is_given(request, saved.config, file);
  const Resolved resolved = resolve_to_resume(request, saved, [&](const Config& config) {
    return given != nullptr ? *given : read_again(config, file);
  });
  const Config& config = resolved.config;
  compare_with_saved(config, saved, resolved.corpus.fingerprint(), file);
  RunState state = saved.state;
  if (config.train.batch_size != saved.config.train.batch_size)
    state.earlier_batch_sizes.emplace(state.step, saved.config.train.batch_size);
  RunSetup run = declare_run(resolved, state);
  if (run.config.train.steps < saved.state.step) {
    const char* key = config.train.minutes ? "train.minutes" : "train.steps";
    config.refuse_keys({key}, fmt::format("{}train.steps is {}, but {} is at step {} already",
                                          config.train.minutes ? "with these train.minutes, " : "",
                                          run.config.train.steps, file.string(), saved.state.step));
  }
  run.metadata = saved.metadata;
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
  if (!fs::exists(folder.best())) {
    if (!fs::exists(folder.start_weights())) state.best_score.reset();
    return;
  }
  try {
    const RunState best = CheckpointReader(folder.best()).header().state;
    state.best_score = best.best_score;
    state.best_step = best.step;
  } catch (const DamagedCheckpoint& error) {
    note(fmt::format("{}. The next evaluation replaces it", error.what()));
    state.best_score.reset();
  }
}

// A run that stops in good order has saved itself, so its checkpoints were deleted afterwards.
void check_nothing_is_lost_by_starting_over(const RunFolder& folder) {
  const std::optional<Summary> summary = read_summary(folder.path());
  if (!summary || summary->steps == 0 || summary->status == RunStatus::kDiverged) return;
  refuse(
      "cannot resume {}: it is at step {}, but its last.ckpt is gone, and starting over would "
      "erase "
      "its results. Choose another --out, with init_from to keep its weights",
      folder.path().string(), summary->steps);
}

}  // namespace

RunSetup resume_run(const Request& config, const RunFolder& folder, const Corpus* corpus,
                    int ranks) {
  check_same_code(config, folder.path());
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

  check_nothing_is_lost_by_starting_over(folder);
  Request again = config;  // another measurement of speed could choose other sizes
  if (config.train.minutes && fs::exists(folder.config()))
    keep_sizes(load_config(folder.config()), again);
  RunSetup run = set_up_run(again, corpus, ranks);
  if (fs::exists(folder.best())) {
    // The run ended before its first full save. Only that same run may start over in its folder.
    const CheckpointHeader best = CheckpointReader(folder.best()).header();
    compare_with_saved(run.config, best, run.state.data_fingerprint, folder.best());
    keep_the_best(folder, run.state);
  } else if (const fs::path file = folder.config(); fs::exists(file)) {
    compare_with_saved(run.config, {load_config(file), {}, run.state}, run.state.data_fingerprint,
                       file);
  }
  note(fmt::format("{} has no checkpoint to resume from, so this starts at step 0",
                   folder.path().string()));
  return run;
}

}  // namespace tapeformer
