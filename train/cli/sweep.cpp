#include "train/lab/sweep.h"
#include "train/cli/command.h"
#include "train/io/progress.h"

namespace tapeformer::cli {
namespace {

struct Sweep {
  Positionals file;
  std::string out;

  Command describe() {
    std::vector<Option> options =
        file.as_config({{"--out", &out, "The sweep's folder. Run again to continue in it", true}});
    options[0] = {"FILE", &file.path, "A YAML file with base, set and grid", true};
    options[1].help = "Overrides for every run; 'grid.key=[a, b]' sets an axis";
    return {"sweep", "Train a grid of configs, one on each core, and report on them",
            "configs/experiments/warmup.yaml data.path=input.txt --out runs/warmup", options};
  }

  int run() const {
    const Job job;
    const auto ended =
        run_sweep(read_sweep(file.path, file.overrides), out,
                  "Sweep: " + std::filesystem::path(file.path).stem().string(), job.ranks());
    if (!ended) return 0;
    const SweepResult& result = *ended;
    note(
        fmt::format("{}the report is {}",
                    result.signal != 0 ? "stopped; run the same command to continue. So far, " : "",
                    (std::filesystem::path(out) / "report.html").string()));
    print(format_text_table(result.study.table()));
    for (const auto& [arm, value] : result.study.learning_rate_sensitivity()) {
      print(fmt::format("learning-rate sensitivity of {}: {:.3f}\n", arm, value));
    }
    if (result.signal != 0) return kSignalled + result.signal;
    return result.failed > 0 ? kFailed : 0;
  }
};

}  // namespace

Command sweep_command() { return make_command<Sweep>(); }

}  // namespace tapeformer::cli
