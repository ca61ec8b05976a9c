#include "train/cli/command.h"
#include "train/engine/model_scores.h"

namespace tapeformer::cli {
namespace {

struct Eval {
  Positionals model;
  std::optional<std::string> data, target;
  bool json = false;

  Command describe() {
    return {"eval", "Score a model on its validation split, or on a file",
            "runs/shakespeare-1 --data other.txt",
            model.as_model({{"--data", &data, "Score all of this file"},
                            {"--target", &target, "For pairs: the file aligned with --data"},
                            {"--json", &json, "Print JSON"}})};
  }

  int run() const {
    if (target && !data) refuse("--target goes with --data");
    Paths files;
    for (const auto& file : {data, target}) {
      if (file) files.emplace_back(*file);
    }
    const Model loaded(open_for_answers(model.path, model.overrides));
    print(format_result(evaluate_model(loaded, files), json));
    return 0;
  }
};

}  // namespace

Command eval_command() { return make_command<Eval>(); }

}  // namespace tapeformer::cli
