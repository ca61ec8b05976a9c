#include "train/models/export.h"
#include "train/cli/command.h"
#include "train/cli/terminal.h"
#include "train/formats/hugging_face_files.h"
#include "train/io/progress.h"
#include "train/io/text.h"

namespace tapeformer::cli {
namespace {

std::string shell_quoted(const std::string& text) {
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

// One that the tokenizer can read.
std::string example_prompt(const Tokenizer& tokenizer) {
  try {
    tokenizer.encode("The");
    return "The";
  } catch (const InputError&) {
    int32_t id = static_cast<int32_t>(tokenizer.size()) - 1;
    while (id > 0 && tokenizer.is_special(id)) --id;
    return tokenizer.bytes_of(id);
  }
}

void print_llama_command(const StoredModel& stored, const std::string& file) {
  constexpr int64_t kSmallestLlamaContext = 256;
  const ModelConfig& model = stored.config.model;
  const Tokenizer& tokenizer = stored.text_tokenizer();
  std::string prompt = example_prompt(tokenizer);
  const Ids ids = task_of(stored)->prompting().prompt(tokenizer.encode(prompt)).tokens;
  if (!task_of(stored)->prompting().answers() && !chat_template_of(stored).empty())
    return print(fmt::format("llama-cli -m {}\n", shell_quoted(file)));
  if (task_of(stored)->prompting().answers()) prompt += tokenizer.bytes_of(ids.back());
  const int64_t room = model.context - std::ssize(ids);
  if (model.positions == Positions::kLearned && model.context < kSmallestLlamaContext) {
    note(
        fmt::format("warning: this model has {0} learned positions, but llama.cpp rounds its "
                    "context up to {1} and aborts "
                    "past position {0}. Keep the prompt's tokens plus -n at or under {0}",
                    model.context, kSmallestLlamaContext));
  }
  print(fmt::format("llama-completion -m {} -p {} -n {} -no-cnv --no-escape\n", shell_quoted(file),
                    shell_quoted(prompt), std::clamp<int64_t>(room, 0, 200)));
}

struct Export {
  Positionals model;
  std::string format, out;
  std::optional<std::string> dtype;

  Command describe() {
    return {"export", "Write a model for transformers, llama.cpp or ONNX Runtime",
            "runs/shakespeare-1 --format gguf --dtype q8_0 --out shakespeare.gguf",
            model.as_model(
                {{"--format", &format,
                  "hf, gguf, onnx, peft for a LoRA adapter, or whisper for whisper.cpp", true},
                 {"--out", &out, "A folder for hf and peft, and otherwise a file", true},
                 {"--dtype", &dtype, "f32 (the default), f16, bf16 or, for gguf, q8_0"}})};
  }

  int run() const {
    const StoredModel stored = open_model(model.path, model.overrides);
    const StopSignals signals;
    export_model(stored, format, out, dtype);
    if (case_folded(format) == "gguf" && stored.tokenizer) print_llama_command(stored, out);
    if (case_folded(format) == "whisper") {
      print(fmt::format("whisper-cli -m {} -l {} -f speech.wav\n", shell_quoted(out),
                        trained_language(stored).value_or("auto")));
    }
    return 0;
  }
};

}  // namespace

Command export_command() { return make_command<Export>(); }

}  // namespace tapeformer::cli
