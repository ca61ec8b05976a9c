#include "train/cli/command.h"
#include "train/config/config_file.h"

namespace tapeformer::cli {
namespace {

struct Doctor {
  Strings overrides;

  Command describe() {
    return {"doctor", "Name the type that train.precision means on this machine", "",
            {{"SET", &overrides, "Overrides of train.device, train.threads or train.precision"}}};
  }

  int run() const {
    Config config;
    apply_settings(parse_overrides(overrides), config);
    print(fmt::format("train.precision is {}\n", name_of(prepare_device(config))));
    return 0;
  }
};

}  // namespace

Command doctor_command() { return make_command<Doctor>(); }

}  // namespace tapeformer::cli
