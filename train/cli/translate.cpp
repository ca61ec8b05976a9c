#include "train/cli/command.h"
#include "train/io/text.h"
#include "train/models/text_model.h"

namespace tapeformer::cli {
namespace {

struct Translate {
  Positionals model;
  std::string input;
  int64_t beam = 4;

  Command describe() {
    return {"translate", "Answer each line of a file, with a model trained on pairs",
            "runs/translate-1 --input test.en > test.de",
            model.as_model({{"--input", &input, "A UTF-8 file with one source on each line", true},
                            {"--beam", &beam, "Hypotheses kept; 1 is greedy", false, 1, 256}})};
  }

  int run() const {
    const StoredModel stored(model.path, model.overrides);
    const Strings lines = split_lines(read_text(input, stored.input_encoding()));
    for (const std::string& line : TextModel(stored).translate(lines, beam)) {
      print(line + "\n");
    }
    return 0;
  }
};

}  // namespace

Command translate_command() { return make_command<Translate>(); }

}  // namespace tapeformer::cli
