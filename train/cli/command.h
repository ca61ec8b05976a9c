#pragma once

// A command, described as data. Only program.cpp knows the parser, which is slow to compile.

#include <cmath>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/check.h"
#include "train/config/config.h"

namespace tapeformer::cli {

using Strings = std::vector<std::string>;

// Exit statuses, besides 0.
constexpr int kFailed = 1;
constexpr int kBadInput = 2;
constexpr int kDiverged = 3;
constexpr int kSignalled = 128;  // plus the signal

struct Option {
  std::string name;  // "--flag", or a positional's name in capitals
  std::variant<bool*, int64_t*, double*, std::string*, std::optional<std::string>*, Strings*> value;
  std::string help;
  bool required = false;
  double least = 0, most = INFINITY;  // of a number
};

struct Command {
  std::string name, summary, example;
  std::vector<Option> options;
  std::function<int()> run;  // returns the exit status
};

// A command is a struct of its arguments, with `describe` and `run`.
template <typename Arguments>
Command make_command() {
  const auto arguments = std::make_shared<Arguments>();
  Command command = arguments->describe();
  command.run = [arguments] { return arguments->run(); };
  return command;
}

// The two positionals that most commands start with.
struct Positionals {
  std::string path;
  Strings overrides;

  std::vector<Option> as_config(std::vector<Option> more);
  std::vector<Option> as_model(std::vector<Option> more);
};

// A config with its vocabulary: model.vocab_size if that is set, or else that of its data.
Config load_sized_config(const Positionals& given);

// Writes to standard output at once, and throws if that fails.
void print(std::string_view text);
// The same, for the last words of a command that has done its work, whose reader may have gone.
void print_unless_closed(std::string_view text);

// "1,2,3", with or without brackets and spaces.
Strings split_list(std::string text);

Command train_command();
Command preview_command();
Command eval_command();
Command sample_command();
Command info_command();
Command tokenize_command();
Command logits_command();
Command bench_command();
Command translate_command();
Command fill_command();
Command embed_command();
Command probe_command();
Command sweep_command();
Command cell_command();  // what a sweep's workers run; --help does not list it
Command report_command();
Command inspect_command();
Command neurons_command();
Command layers_command();
Command export_command();
Command keys_command();
Command doctor_command();
Command chat_command();
Command predict_command();
Command transcribe_command();

}  // namespace tapeformer::cli
