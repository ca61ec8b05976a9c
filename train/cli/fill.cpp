#include "train/cli/command.h"
#include "train/io/json.h"
#include "train/models/loading.h"
#include "train/models/model.h"

namespace tapeformer::cli {
namespace {

struct Fill {
  Positionals model;
  std::string prompt;
  int64_t top = 5;

  Command describe() {
    return {"fill", "Fill each [MASK], with a BERT-, T5- or GLM-style model",
            "runs/bert-1 --prompt 'My good [MASK], I thank you.'",
            model.as_model(
                {{"--prompt", &prompt, "Text with at least one [MASK]", true},
                 {"--top", &top, "Candidates to list, where a blank is one token", false, 1}})};
  }

  int run() const {
    int blank = 0;
    for (const auto& candidates :
         Model(open_for_answers(model.path, model.overrides)).fill(prompt, top)) {
      print(fmt::format("[MASK] {}\n", ++blank));
      for (const Candidate& candidate : candidates) {
        print(fmt::format("  {:5.1f}%  {}\n", 100 * candidate.probability,
                          Json(candidate.text).dump()));
      }
    }
    return 0;
  }
};

}  // namespace

Command fill_command() { return make_command<Fill>(); }

}  // namespace tapeformer::cli
