#include "train/lab/spawn.h"

#include <fcntl.h>
#include <spawn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "core/binding.h"
#include "core/check.h"
#include "core/platform.h"

namespace tapeformer {
namespace {

// With these variables, every worker would bind itself to the same first core.
std::vector<char*> environment_without_binding(std::string& added) {
  constexpr std::array kBinding = {
      "OMP_PROC_BIND=", "OMP_PLACES=", "GOMP_CPU_AFFINITY=", "KMP_AFFINITY="};
  std::vector<char*> kept;
  if (!added.empty()) kept.push_back(added.data());
  const std::string replaced = added.substr(0, added.find('=')) + '=';
  for (char** entry = platform::environment(); *entry != nullptr; ++entry) {
    const auto is_set = [&](const char* name) {
      return std::string_view(*entry).starts_with(name);
    };
    if (std::ranges::none_of(kBinding, is_set) && !is_set(replaced.c_str())) kept.push_back(*entry);
  }
  kept.push_back(nullptr);
  return kept;
}

}  // namespace

std::vector<std::string>& own_command() {
  static std::vector<std::string> words = {platform::own_program().string()};
  return words;
}

pid_t spawn(std::vector<std::string> command, const std::filesystem::path& log,
            std::string variable) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const std::vector<char*> environment = environment_without_binding(variable);
  const UnboundThread for_the_worker_to_inherit;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(),
                                   O_WRONLY | O_CREAT | O_APPEND, 0666);
  pid_t process = 0;
  const int error =
      posix_spawn(&process, arguments[0], &actions, nullptr, arguments.data(), environment.data());
  posix_spawn_file_actions_destroy(&actions);
  check(error == 0, "cannot start {}: {}", command[0], std::strerror(error));
  return process;
}

}  // namespace tapeformer
