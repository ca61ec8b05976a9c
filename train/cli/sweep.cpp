#include "train/lab/sweep.h"
#include "train/cli/command.h"
#include "train/cli/terminal.h"
#include "train/lab/spawn.h"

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
    return {"sweep", "Train a grid of configs, one on each core or GPU, and report on them",
            "configs/experiments/warmup.yaml data.path=input.txt --out runs/warmup", options};
  }

  int run() const {
    const Job job;
    const StopSignals signals;
    Strings worker = own_command();
    worker.emplace_back("cell");
    const auto ended =
        run_sweep(read_sweep(file.path, file.overrides),
                  {.folder = out,
                   .title = "Sweep: " + std::filesystem::path(file.path).stem().string(),
                   .worker = worker,
                   .ranks = job.ranks()});
    const int signal = job.ranks().largest(StopSignals::received());
    if (!ended) return 0;
    const SweepResult& result = *ended;
    note(fmt::format("{}the report is {}",
                     result.stopped ? "stopped; run the same command to continue. So far, " : "",
                     (std::filesystem::path(out) / "report.html").string()));
    print_unless_closed(format_text_table(result.table()));
    for (const auto& [arm, value] : result.study.learning_rate_sensitivity()) {
      print_unless_closed(
          fmt::format("learning-rate sensitivity of {}: {:.3f}\n", arm, value.mean));
    }
    if (result.stopped) return kSignalled + signal;
    return result.failed > 0 ? kFailed : 0;
  }
};

struct Cell {
  std::string folder;
  Strings origins;

  Command describe() {
    return {"cell", "", "", {{"DIR", &folder, "", true}, {"ORIGIN", &origins}}};
  }

  int run() const {
    const StopSignals signals;
    run_cell(folder, origins);
    return 0;
  }
};

}  // namespace

Command cell_command() { return make_command<Cell>(); }
Command sweep_command() { return make_command<Sweep>(); }

}  // namespace tapeformer::cli
