#include <fmt/ranges.h>

#include "train/cli/command.h"
#include "train/io/text.h"
#include "train/models/loading.h"

namespace tapeformer::cli {
namespace {

struct Tokenize {
  Positionals model;
  std::string file;

  Command describe() {
    return {"tokenize", "Print a file's token ids as a JSON array",
            "runs/shakespeare-1 --file line.txt",
            model.as_model({{"--file", &file, "A UTF-8 text file", true}})};
  }

  int run() const {
    const StoredModel stored = open_model(model.path, model.overrides);
    const Tokenizer& tokenizer = stored.text_tokenizer();
    print(fmt::format(
        "[{}]\n",
        fmt::join(tokenizer.framed(tokenizer.encode(read_text(file, stored.input.encoding))),
                  ", ")));
    return 0;
  }
};

}  // namespace

Command tokenize_command() { return make_command<Tokenize>(); }

}  // namespace tapeformer::cli
