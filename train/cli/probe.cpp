#include "train/lab/probe.h"
#include "train/cli/command.h"
#include "train/lab/coordinate_check.h"

namespace tapeformer::cli {
namespace {

struct Probe {
  Positionals given;
  std::string depths = "2,8,32";
  std::string placements = "pre,post";
  int64_t seeds = 8;
  std::string widths, out;
  bool json = false;

  Command describe() {
    return {
        "probe", "Measure signal and gradient in untrained stacks",
        "configs/experiments/signal.yaml --depths 2,8,32,64 --placements pre,post --out probe.html",
        given.as_config(
            {{"--depths", &depths, "Numbers of layers; by default 2,8,32"},
             {"--placements", &placements, "Norm placements; by default pre,post"},
             {"--widths", &widths,
              "Run the coordinate check at these widths instead, such as 32,64,128,256"},
             {"--seeds", &seeds, "How many to average over", false, 1, 10'000},
             {"--out", &out, "Also write the plots to this HTML file"},
             {"--json", &json, "Print JSON"}})};
  }

  int run() const {
    if (!widths.empty()) {
      const std::vector<Movement> moved =
          check_coordinates(load_sized_config(given), split_list(widths), seeds);
      print(json ? movement_json(moved) + "\n" : format_text_table(movement_table(moved)));
      if (!out.empty()) movement_page(moved).save(out);
      return 0;
    }
    const std::vector<ProbeResult> results =
        probe_each(load_sized_config(given), split_list(depths), split_list(placements), seeds);
    print(json ? probe_json(results) + "\n" : format_text_table(probe_table(results)));
    if (!out.empty()) probe_page(results).save(out);
    return 0;
  }
};

}  // namespace

Command probe_command() { return make_command<Probe>(); }

}  // namespace tapeformer::cli
