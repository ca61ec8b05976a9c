#include "train/cli/command.h"
#include "train/engine/model_scores.h"
#include "train/engine/zero_shot.h"

namespace tapeformer::cli {
namespace {

struct Eval {
  Positionals model;
  std::optional<std::string> data, target, task;
  bool json = false;

  Command describe() {
    return {"eval", "Score a model on its validation split, a file or a zero-shot task",
            "runs/shakespeare-1 --data other.txt",
            model.as_model({{"--data", &data, "Score all of this file"},
                            {"--target", &target, "For pairs: the file aligned with --data"},
                            {"--task", &task, "Score these zero-shot rows, as lm-eval does"},
                            {"--json", &json, "Print JSON"}})};
  }

  int run() const {
    if (target && !data) refuse("--target goes with --data");
    if (task && data) refuse("give either --task or --data");
    print(format_result(task ? score_task(*task) : score_data(), json));
    return 0;
  }

  // The rows are checked before the weights are read.
  OrderedJson score_task(const std::string& path) const {
    StoredModel source = open_for_answers(model.path, model.overrides);
    check_takes_zero_shot(source);
    const std::vector<ZeroShotRow> rows = read_zero_shot_rows(path, source.input);
    return evaluate_zero_shot(Model(std::move(source)), rows);
  }

  OrderedJson score_data() const {
    Paths files;
    for (const auto& file : {data, target}) {
      if (file) files.emplace_back(*file);
    }
    const Model loaded(open_for_answers(model.path, model.overrides));
    return evaluate_model(loaded, files);
  }
};

}  // namespace

Command eval_command() { return make_command<Eval>(); }

}  // namespace tapeformer::cli
