#include "train/cli/command.h"
#include "train/config/config_file.h"
#include "train/io/npy.h"
#include "train/models/prediction.h"

namespace tapeformer::cli {
namespace {

struct Embed {
  Positionals model;
  std::string input, out;

  Command describe() {
    return {"embed", "Write one vector for each row of a file",
            "runs/bert-1 --input lines.txt --out vectors.npy",
            model.as_model(
                {{"--input", &input, "A text on each line, or rows like those of training", true},
                 {"--out", &out, "The .npy file, of [rows, width]", true}})};
  }

  int run() const {
    const Model loaded(open_model(model.path, model.overrides));
    NpyRows vectors(out, loaded.config().model.width);
    Predictor(loaded, {.use = Use::kEmbed})
        .run(input, loaded.stored().input, [&](const OrderedJson& result) {
          vectors.add(result["embedding"].get<std::vector<float>>());
        });
    vectors.commit();
    return 0;
  }
};

}  // namespace

Command embed_command() { return make_command<Embed>(); }

}  // namespace tapeformer::cli
