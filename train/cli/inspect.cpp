#include "train/cli/command.h"
#include "train/io/json.h"
#include "train/lab/inspection.h"
#include "train/models/compute.h"

namespace tapeformer::cli {
namespace {

struct Inspect {
  Positionals model;
  std::string prompt, out;
  std::optional<std::string> answer, against;
  bool json = false, no_removal = false;

  Command describe() {
    return {
        "inspect", "Show how a model reaches one prediction",
        "runs/shakespeare-1 --prompt 'ROMEO: I lov' --out inside.html",
        model.as_model(
            {{"--prompt", &prompt, "The text before the prediction; for an encoder, with a [MASK]",
              true},
             {"--answer", &answer, "The token to explain; by default the likeliest"},
             {"--against", &against, "A second prompt of the same length, for the patching map"},
             {"--no-removal", &no_removal,
              "Skip removing each head and FFN, which takes a pass for each"},
             {"--out", &out, "The HTML file", true},
             {"--json", &json, "Also print the answer's logit and what each part does"}})};
  }

  int run() const {
    const StoredModel stored = open_for_answers(model.path, model.overrides);
    const UseCompute in_use(choose_compute(stored.config).in_f32());
    Page::check_replaceable(out);
    const Inspection result = inspect(stored, prompt, {answer, against, !no_removal});
    inspection_page(result, stored.text_tokenizer(), prompt).save(out);
    OrderedJson summary = {{"answer", stored.text_tokenizer().decode({&result.answer, 1})},
                           {"answer_id", result.answer},
                           {"logit", result.logit},
                           {"probability", result.probability}};
    for (const Inspection::Part& part : result.parts) {
      OrderedJson entry = {{"kind", part.kind}, {"direct", part.direct}, {"removed", part.removed}};
      if (part.layer >= 0) entry["layer"] = part.layer;
      if (part.head >= 0) entry["head"] = part.head;
      summary["parts"].push_back(entry);
    }
    if (result.patching) {
      summary["unpatched"] = result.patching->unpatched;
      summary["patched"] = result.patching->probabilities;
    }
    if (json) print(format_result(summary, true));
    return 0;
  }
};

}  // namespace

Command inspect_command() { return make_command<Inspect>(); }

}  // namespace tapeformer::cli
