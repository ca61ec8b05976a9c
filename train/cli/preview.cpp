#include "train/runs/preview.h"

#include "train/cli/command.h"
#include "train/config/config_file.h"

namespace tapeformer::cli {
namespace {

struct Preview {
  Positionals config;
  int64_t rows = 3;
  bool json = false;

  Command describe() {
    return {"preview", "Show what a run would train on, without training",
            "tasks/classify data.path=tickets.csv",
            config.as_config(
                {{"--rows", &rows, "How many examples to show"}, {"--json", &json, "Print JSON"}})};
  }

  int run() const {
    const OrderedJson preview = preview_run(load_config(config.path, config.overrides), rows);
    print(json ? preview.dump() + "\n" : format_preview(preview));
    return 0;
  }
};

}  // namespace

Command preview_command() { return make_command<Preview>(); }

}  // namespace tapeformer::cli
