#include <dlfcn.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "core/machine.h"
#include "train/cli/command.h"
#include "train/cli/terminal.h"
#include "train/config/config_value.h"
#include "train/engine/ranks.h"
#include "train/tapeformer.h"

namespace tapeformer::cli {
namespace {

// Numbers are read as a config reads them, with the same messages.
template <typename T>
CLI::Option* add_number(CLI::App& app, const Option& option, T* value, const Codec<T>& codec) {
  const auto read = [=](const std::string& word) {
    try {
      *value = codec.read({{word}});
    } catch (const InputError& error) {
      refuse("{}: {}", option.name, error.what());
    }
  };
  CLI::Option* added = app.add_option_function<std::string>(option.name, read, option.help);
  if (static_cast<double>(*value) < 1e18) added->default_str(fmt::format("{}", *value));
  return added->type_name("N");
}

CLI::Option* add_option(CLI::App& app, const Option& option) {
  return std::visit(
      [&]<typename T>(T* value) {
        if constexpr (std::is_same_v<T, bool>) {
          return app.add_flag(option.name, *value, option.help);
        } else if constexpr (std::is_same_v<T, int64_t>) {
          const int64_t most = std::isfinite(option.most) ? std::llround(option.most) : INT64_MAX;
          return add_number(app, option, value, integer(std::llround(option.least), most));
        } else if constexpr (std::is_same_v<T, double>) {
          return add_number(app, option, value, number(option.least, option.most));
        } else if constexpr (std::is_same_v<T, Strings>) {
          // A flag takes one value each time, and leaves the words after it to the positionals.
          return app.add_option(option.name, *value, option.help)
              ->allow_extra_args(!option.name.starts_with('-'));
        } else {
          return app.add_option_function<std::string>(
              option.name, [value](const std::string& word) { *value = word; }, option.help);
        }
      },
      option.value);
}

std::string version() {
  return fmt::format(
      "tapeformer {}\nprocessor: {} cores, {} kernels, {}\nlibraries: {}, {}\nMPI: {}",
      TAPEFORMER_VERSION, available_cores(), vector_target(),
      bf16_support() == Bf16Support::kNative ? "bf16" : "no bf16", matmul_library(),
      TAPEFORMER_LIBRARIES, Job::library());
}

// Many builds of MPI load UCX, which takes SIGHUP for its debugging, and so undoes nohup.
void take_back_sighup() {
  if (void* restore = dlsym(RTLD_DEFAULT, "ucs_debug_disable_signal"))
    reinterpret_cast<void (*)(int)>(restore)(SIGHUP);
}

int run(int argc, char** argv) {
  const std::vector<Command> commands = {
      train_command(),    preview_command(), eval_command(),       sample_command(),
      chat_command(),     predict_command(), transcribe_command(), info_command(),
      tokenize_command(), logits_command(),  bench_command(),      translate_command(),
      fill_command(),     embed_command(),   probe_command(),      sweep_command(),
      report_command(),   inspect_command(), neurons_command(),    export_command(),
      layers_command(),   keys_command(),    doctor_command(),     cell_command()};
  CLI::App app("Trains small transformers from YAML files.", "tapeformer");
  app.require_subcommand(0, 1);
  app.footer("Example:\n  tapeformer train configs/quickstart.yaml data.path=book.txt");
  app.set_version_flag("--version", version, "Print the version, and what the program runs on");
  for (const Command& command : commands) {
    CLI::App* parser = app.add_subcommand(command.name, command.summary);
    if (command.summary.empty()) parser->group("");
    parser->footer(fmt::format("Example:\n  tapeformer {} {}", command.name, command.example));
    for (const Option& option : command.options)
      add_option(*parser, option)->required(option.required);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadInput;
  }
  for (const Command& command : commands) {
    if (app.got_subcommand(command.name)) return command.run();
  }
  note(app.help());
  return kBadInput;
}

}  // namespace
}  // namespace tapeformer::cli

int tapeformer::run_program(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // a file size limit is then an error to report, like a full disk
  cli::take_back_sighup();
  const cli::Terminal terminal;
  try {
    return cli::run(argc, argv);
  } catch (const Stopped&) {
    std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C may have ended the reader of this line too
    note("stopped, with nothing to save");
    return cli::kSignalled +
           (cli::StopSignals::received() != 0 ? cli::StopSignals::received() : SIGTERM);
  } catch (const InputError& error) {
    note(std::string("error: ") + error.what());
    return cli::kBadInput;
  } catch (const std::exception& error) {
    note(std::string("error: ") + error.what());
    return cli::kFailed;
  }
}
