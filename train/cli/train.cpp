#include "train/cli/command.h"
#include "train/cli/terminal.h"
#include "train/config/config_file.h"
#include "train/lab/report.h"
#include "train/runs/progress_printer.h"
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
    const StopSignals signals;
    ProgressPrinter printer(job.ranks().count);
    ReportWriter report;
    // The other ranks take their config from the leader, so a mistake in it is reported once.
    const RunResult result =
        train(job.ranks().leads() ? load_config(config.path, config.overrides) : Request(),
              {.folder = out,
               .name = std::filesystem::path(config.path).stem(),
               .resume = resume,
               .stop_after = stop_after,
               .ranks = job.ranks(),
               .observers = {&report, &printer}});
    const int signal = job.ranks().largest(StopSignals::received());
    if (!job.ranks().leads()) return 0;
    print_unless_closed(result.folder.string() + "\n");
    const RunStatus status = result.summary.status;
    if (status == RunStatus::kDiverged || status == RunStatus::kAbandoned) return kDiverged;
    return signal != 0 && status != RunStatus::kCompleted ? kSignalled + signal : 0;
  }
};

}  // namespace

Command train_command() { return make_command<Train>(); }

}  // namespace tapeformer::cli
