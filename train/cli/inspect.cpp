#include "train/cli/command.h"
#include "train/io/json.h"
#include "train/lab/inspection.h"

namespace tapeformer::cli {
namespace {

struct Inspect {
  Positionals model;
  std::string prompt, out;
  std::optional<std::string> answer;
  bool json = false;

  Command describe() {
    return {
        "inspect", "Show how a model reaches one prediction",
        "runs/shakespeare-1 --prompt 'ROMEO: I lov' --out inside.html",
        model.as_model({{"--prompt", &prompt,
                         "The text before the prediction; for an encoder, with a [MASK]", true},
                        {"--answer", &answer, "The token to explain; by default the likeliest"},
                        {"--out", &out, "The HTML file", true},
                        {"--json", &json, "Also print the answer's logit and its contributions"}})};
  }

  int run() const {
    const StoredModel stored(model.path, model.overrides);
    const Inspection result = inspect(stored, prompt, answer);
    inspection_page(result, stored.tokenizer(), prompt).save(out);
    OrderedJson summary = {{"answer", stored.tokenizer().decode({&result.answer, 1})},
                           {"answer_id", result.answer},
                           {"logit", result.logit},
                           {"probability", result.probability}};
    for (const auto& [part, value] : result.contributions) summary["contributions"][part] = value;
    if (json) print(format_result(summary, true));
    return 0;
  }
};

}  // namespace

Command inspect_command() { return make_command<Inspect>(); }

}  // namespace tapeformer::cli
