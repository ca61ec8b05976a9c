#include "train/runs/info.h"

#include "train/cli/command.h"
#include "train/config/config_file.h"
#include "train/models/loading.h"

namespace tapeformer::cli {
namespace {

struct Info {
  Positionals given;
  bool json = false, parameters = false;

  Command describe() {
    std::vector<Option> options = given.as_config(
        {{"--parameters", &parameters, "List each parameter's name and shape instead"},
         {"--json", &json, "Print JSON"}});
    options.front().help = "A YAML file, or a MODEL";
    return {"info", "Give a model's parameters, work, memory and exports, without building it",
            "configs/models/gpt2-small.yaml train.micro_batch_size=1", options};
  }

  int run() const {
    const OrderedJson result =
        is_model(given.path) ? model_info(open_model(given.path, given.overrides), parameters)
                             : config_info(load_config(given.path, given.overrides), parameters);
    print(format_result(result, json));
    return 0;
  }
};

}  // namespace

Command info_command() { return make_command<Info>(); }

}  // namespace tapeformer::cli
