#include "train/cli/command.h"
#include "train/engine/model_scores.h"
#include "train/engine/zero_shot.h"
#include "train/lab/plot/tables.h"
#include "train/tasks/metrics.h"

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
    const OrderedJson result = task ? score_task(*task) : score_data();
    print(json ? format_result(result, true) : as_text(result));
    return 0;
  }

  // The metrics of the classes come last, as a table.
  static std::string as_text(const OrderedJson& result) {
    OrderedJson overall;
    std::map<std::string, double> by_class;
    for (const auto& entry : result.items()) {
      if (class_of_metric(entry.key())) {
        by_class[entry.key()] = entry.value();
      } else {
        overall[entry.key()] = entry.value();
      }
    }
    const Table table = table_of_classes(by_class);
    return format_result(overall, false) + (table.empty() ? "" : "\n" + format_text_table(table));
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
