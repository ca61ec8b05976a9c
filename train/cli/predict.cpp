#include <fmt/ranges.h>

#include <algorithm>

#include "train/cli/command.h"
#include "train/config/config_file.h"
#include "train/lab/plot/tables.h"
#include "train/models/prediction.h"

namespace tapeformer::cli {
namespace {

// A list of plain names reads as "billing, login". Any other list, or an object, is JSON.
std::string cell_for(const OrderedJson& value) {
  if (value.is_null()) return "";
  if (value.is_string()) return value;
  const auto is_name = [](const OrderedJson& item) {
    return item.is_string() &&
           item.get_ref<const std::string&>().find_first_of(",;|\n") == std::string::npos;
  };
  if (!value.is_array() || !std::all_of(value.begin(), value.end(), is_name)) return value.dump();
  return fmt::format("{}", fmt::join(value.get<Strings>(), ", "));
}

// The first result gives the header. Each class's score has a column, and "truncated" comes last.
class CsvPrinter {
 public:
  void operator()(const OrderedJson& result) {
    Table table(2);
    const auto add = [&](const std::string& name, const OrderedJson& value) {
      table[0].push_back(name);
      table[1].push_back(cell_for(value));
    };
    for (const auto& field : result.items()) {
      if (field.key() == "scores" && field.value().is_object()) {
        for (const auto& score : field.value().items()) add("score_" + score.key(), score.value());
      } else if (field.key() != "truncated") {
        add(field.key(), field.value());
      }
    }
    add("truncated", result.contains("truncated"));
    if (std::exchange(has_header_, true)) table.erase(table.begin());
    print(format_csv(table));
  }

 private:
  bool has_header_ = false;
};

struct Predict {
  Positionals model;
  std::string input;
  int64_t tokens = 256;
  Strings keep;
  std::string format = "jsonl";

  Command describe() {
    return {"predict", "Print a line for each row: its labels, score, entities or answer",
            "runs/classify-1 --input tickets.csv --keep id --format csv > labels.csv",
            model.as_model(
                {{"--input", &input, "Rows like those of training, or a text on each line", true},
                 {"--keep", &keep, "Copy this column, such as an id, to the output. It may repeat"},
                 {"--format", &format, "jsonl, the default, or csv"},
                 {"--tokens", &tokens, "The most tokens in a chat model's answer", false, 1}})};
  }

  int run() const {
    if (format != "jsonl" && format != "csv")
      refuse("--format: expected jsonl or csv, but found '{}'", format);
    Predictor::Write write = [](const OrderedJson& result) { print(result.dump() + "\n"); };
    if (format == "csv") write = CsvPrinter();
    const Model loaded(open_for_answers(model.path, model.overrides));
    Predictor(loaded, {.tokens = tokens, .keep = keep}).run(input, loaded.stored().input, write);
    return 0;
  }
};

}  // namespace

Command predict_command() { return make_command<Predict>(); }

}  // namespace tapeformer::cli
