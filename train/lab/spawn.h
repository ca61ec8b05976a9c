#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

namespace tapeformer {

// The words that start this program again. A front end that runs inside an interpreter sets them.
std::vector<std::string>& own_command();

// Starts `command` as one of several workers, with its standard error appended to `log`. It may run
// on any of this process's cores, whatever binding the environment asks of OpenMP. `variable`,
// unless empty, is a NAME=value for its environment.
pid_t spawn(std::vector<std::string> command, const std::filesystem::path& log,
            std::string variable = {});

}  // namespace tapeformer
