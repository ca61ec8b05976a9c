#include "train/data/listing.h"

#include <algorithm>

#include "core/check.h"
#include "train/data/cache.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

bool holds(const fs::path& folder, const char* name) {
  std::error_code absent;
  return fs::exists(folder / name, absent);
}

// Sweeps of earlier releases have no marker, and are known by their cells.
bool is_sweep_folder(const fs::path& folder) {
  return holds(folder, ".tapeformer-sweep") ||
         std::any_of(fs::directory_iterator(folder), {}, [](const fs::directory_entry& entry) {
           return entry.is_directory() && holds(entry, "cell.yaml");
         });
}

// Null for a file to read, or a folder to enter.
const char* reason_to_skip(const fs::directory_entry& entry, const DataConfig& config) {
  if (entry.path().filename().string().starts_with('.')) return "hidden";
  std::error_code broken;
  if (entry.is_regular_file(broken)) return nullptr;
  if (entry.is_symlink()) return entry.is_directory(broken) ? "linked folder(s)" : "broken link(s)";
  if (!entry.is_directory()) return "pipe(s) or device(s)";
  if (holds(entry, "metrics.jsonl")) return "run folder(s)";
  if (config.as_format_1) return nullptr;
  if (holds(entry, "cell.yaml") || holds(entry, "last.ckpt") || holds(entry, "best.ckpt"))
    return "run folder(s)";
  if (is_sweep_folder(entry)) return "sweep folder(s)";
  return fs::equivalent(entry, cache_root(config), broken) ? "token cache" : nullptr;
}

}  // namespace

FileListing::FileListing(const Paths& paths, const DataConfig& config) {
  for (const fs::path& path : paths) {
    if (!fs::is_directory(path)) {
      files.push_back(path);
      continue;
    }
    const int64_t first = std::ssize(files);
    try {
      for (fs::recursive_directory_iterator entry(path), end; entry != end; ++entry) {
        check_for_stop();
        if (const char* reason = reason_to_skip(*entry, config)) {
          skipped[reason].push_back(entry->path().lexically_relative(path));
          entry.disable_recursion_pending();
        } else if (entry->is_regular_file()) {
          files.push_back(entry->path());
        }
      }
    } catch (const fs::filesystem_error& error) {
      refuse("cannot list the folder {}: {}",
             (error.path1().empty() ? path : error.path1()).string(), error.code().message());
    }
    if (std::ssize(files) == first)
      refuse("the folder {} holds no files{}", path.string(), what_was_skipped());
    std::sort(files.begin() + first, files.end());
  }
}

std::string FileListing::what_was_skipped() const {
  std::string text;
  for (auto [reason, names] : skipped) {
    std::ranges::sort(names);
    text += fmt::format("{} {} {} ({})", text.empty() ? "; skipped" : ",", names.size(), reason,
                        first_few(names));
  }
  return text;
}

}  // namespace tapeformer
