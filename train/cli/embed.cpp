#include "train/cli/command.h"
#include "train/io/npy.h"
#include "train/io/text.h"
#include "train/models/text_model.h"

namespace tapeformer::cli {
namespace {

struct Embed {
  Positionals model;
  std::string input, out;

  Command describe() {
    return {"embed", "Write one vector for each line of a file",
            "runs/bert-1 --input lines.txt --out vectors.npy",
            model.as_model({{"--input", &input, "A UTF-8 file", true},
                            {"--out", &out, "The .npy file, of [lines, width]", true}})};
  }

  int run() const {
    const StoredModel stored(model.path, model.overrides);
    const Strings lines = split_lines(read_text(input, stored.input_encoding()));
    write_npy(out, TextModel(stored).embed(lines));
    return 0;
  }
};

}  // namespace

Command embed_command() { return make_command<Embed>(); }

}  // namespace tapeformer::cli
