#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

namespace tapeformer {

// Starts `command` as one of several workers, with its standard error appended to `log`. It may run
// on any of this process's cores, whatever binding the environment asks of OpenMP.
pid_t spawn(std::vector<std::string> command, const std::filesystem::path& log);

}  // namespace tapeformer
