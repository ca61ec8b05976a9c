#include "train/models/export.h"
#include "train/cli/command.h"
#include "train/cli/terminal.h"

namespace tapeformer::cli {
namespace {

struct Export {
  Positionals model;
  std::string format, out;
  std::optional<std::string> dtype;
  bool kv_cache = false;

  Command describe() {
    return {"export", "Write a model for transformers, llama.cpp or ONNX Runtime",
            "runs/shakespeare-1 --format gguf --dtype q8_0 --out shakespeare.gguf",
            model.as_model(
                {{"--format", &format,
                  "hf, gguf, onnx, peft for a LoRA adapter, or whisper for whisper.cpp", true},
                 {"--out", &out, "A folder for hf and peft, and otherwise a file", true},
                 {"--dtype", &dtype, "f32 (the default), f16, bf16 or, for gguf, q8_0"},
                 {"--kv-cache", &kv_cache,
                  "For onnx: a graph with a key-value cache, to generate with"}})};
  }

  int run() const {
    const StoredModel stored = open_model(model.path, model.overrides);
    const StopSignals signals;
    export_model(stored, format, out, dtype, kv_cache);
    const std::string command = command_for_export(stored, format, out);
    if (!command.empty()) print(command + "\n");
    return 0;
  }
};

}  // namespace

Command export_command() { return make_command<Export>(); }

}  // namespace tapeformer::cli
