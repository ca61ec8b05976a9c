#include "train/cli/command.h"
#include "train/config/config_keys.h"

namespace tapeformer::cli {
namespace {

struct Keys {
  static Command describe() {
    return {"keys", "List every config key, in Markdown", "| grep rope"};
  }

  static int run() {
    print(config_reference());
    return 0;
  }
};

}  // namespace

Command keys_command() { return make_command<Keys>(); }

}  // namespace tapeformer::cli
