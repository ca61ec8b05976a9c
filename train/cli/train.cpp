#include "train/cli/command.h"
#include "train/config/config_file.h"
#include "train/io/progress.h"
#include "train/runs/run.h"

namespace tapeformer::cli {
namespace {

struct Train {
  Positionals config;
  std::string out;
  bool resume = false;
  int64_t stop_after = INT64_MAX;

  Command describe() {
    return {
        "train", "Train a model, and print its run folder",
        "configs/shakespeare.yaml data.path=input.txt model.layers=6 --out runs/six",
        config.as_config(
            {{"--out", &out, "The run folder; by default a fresh runs/<config>-<n>"},
             {"--resume", &resume, "Continue the run in --out, or this config's latest"},
             {"--stop-after", &stop_after, "Save and stop at this step, on the same schedule"}})};
  }

  int run() const {
    const Job job;
    // The other ranks take their config from the leader, so a mistake in it is reported once.
    const RunResult result =
        train(job.ranks().leads() ? load_config(config.path, config.overrides) : Config(),
              {.folder = out,
               .name = std::filesystem::path(config.path).stem(),
               .resume = resume,
               .stop_after = stop_after,
               .ranks = job.ranks()});
    if (!job.ranks().leads()) return 0;
    const Summary& summary = result.summary;
    if (summary.status == RunStatus::kDiverged) {
      note(
          fmt::format("diverged at step {}: the loss, a gradient or a weight is not finite. No "
                      "checkpoint was replaced. Try a lower optimizer.lr or a longer "
                      "schedule.warmup_steps",
                      summary.steps));
    } else {
      note(fmt::format(
          "{} at step {} after {}: val_loss {:.4f}, where token frequencies score {:.4f}{}",
          name_of(summary.status), summary.steps, format_duration(summary.wall_s),
          summary.val_loss.value_or(NAN), summary.frequency_loss.value_or(NAN),
          summary.status == RunStatus::kCompleted ? "" : ". Continue with --resume"));
    }
    print(result.folder.string() + "\n");
    if (summary.status == RunStatus::kDiverged) return kDiverged;
    return result.signal != 0 ? kSignalled + result.signal : 0;
  }
};

}  // namespace

Command train_command() { return make_command<Train>(); }

}  // namespace tapeformer::cli
