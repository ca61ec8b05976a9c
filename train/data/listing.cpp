#include "train/data/listing.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "core/check.h"
#include "train/data/cache.h"
#include "train/data/stray_files.h"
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

// Whether a pattern matches some consecutive parts of the path: "*.md", "drafts" and "drafts/a*"
// all match 2024/drafts/a.md.
bool matches_part_of(const std::vector<std::string>& patterns, const fs::path& relative) {
  return std::ranges::any_of(patterns, [&](std::string pattern) {
    for (const std::string_view start : {"./", "**/"}) {
      if (pattern.starts_with(start)) pattern.erase(0, start.size());
    }
    if (pattern.ends_with('/')) pattern.pop_back();
    const std::string path = "/" + relative.string();
    return fnmatch(("*/" + pattern).c_str(), path.c_str(), FNM_LEADING_DIR) == 0;
  });
}

// Lists the files under one folder of data.path.
class FolderWalk {
 public:
  FolderWalk(const fs::path& root, const DataConfig& config, FileListing& listing)
      : root_(root), config_(config), listing_(listing) {
    // A link to the folder itself, or to one above it, would lead out of the data.
    fs::path folder = fs::canonical(root);
    while (entered_.insert(folder).second) folder = folder.parent_path();
    enter(root);
  }

  void skip(const std::string& reason, const fs::path& path) {
    listing_.skipped[reason].push_back(path.lexically_relative(root_));
  }

  Paths files;

 private:
  void enter(const fs::path& folder) {
    for (const fs::directory_entry& entry : std::set(fs::directory_iterator(folder), {})) {
      check_for_stop();
      if (const char* reason = reason_to_skip(entry)) {
        skip(reason, entry);
      } else if (!entry.is_directory()) {
        files.push_back(entry);
      } else if (entered_.insert(fs::canonical(entry)).second) {
        enter(entry);
      } else {
        skip("repeated folder(s)", entry);
      }
    }
  }

  // Null for a file to read, or a folder to enter.
  const char* reason_to_skip(const fs::directory_entry& entry) const {
    if (entry.path().filename().string().starts_with('.')) return "hidden";
    const fs::path relative = entry.path().lexically_relative(root_);
    if (matches_part_of(config_.exclude, relative)) return "in data.exclude";
    std::error_code broken;
    if (entry.is_regular_file(broken)) {
      const bool is_wanted = config_.include.empty() || matches_part_of(config_.include, relative);
      return is_wanted ? nullptr : "outside data.include";
    }
    if (!entry.is_directory(broken))
      return entry.is_symlink() ? "broken link(s)" : "pipe(s) or device(s)";
    for (const char* name : {"metrics.jsonl", "cell.yaml", "last.ckpt", "best.ckpt"}) {
      if (holds(entry, name)) return "run folder(s)";
    }
    if (is_sweep_folder(entry)) return "sweep folder(s)";
    return fs::equivalent(entry, cache_root(config_), broken) ? "token cache" : nullptr;
  }

  const fs::path& root_;
  const DataConfig& config_;
  FileListing& listing_;
  std::set<fs::path> entered_;  // by their real names
};

Paths data_in_folder(const fs::path& folder, const DataConfig& config, FileListing& listing) try {
  FolderWalk walk(folder, config, listing);
  if (walk.files.empty())
    refuse("the folder {} holds no files{}", folder.string(), listing.what_was_skipped());
  if (listing.kind == DataKind::kClips) return walk.files;
  for (const fs::path& stray :
       take_stray_files(folder, walk.files, config, listing.kind == DataKind::kRunningText))
    walk.skip("not data", stray);
  return walk.files;
} catch (const fs::filesystem_error& error) {
  refuse("cannot list the folder {}: {}", (error.path1().empty() ? folder : error.path1()).string(),
         error.code().message());
}

// For each file, a text that only its links and its copies share. A table of clips has no copies,
// as the same names in another folder are other recordings.
std::vector<std::string> identities_of(const Paths& files, DataKind kind) {
  constexpr size_t kStartBytes = 4096;
  const std::hash<std::string_view> hash;
  std::vector<std::string> identities;
  std::map<std::string, int64_t> counts;
  for (const fs::path& file : files) {
    check_for_stop();
    std::error_code error;
    const std::string start = kind == DataKind::kClips ? "" : start_of_file(file, kStartBytes);
    identities.push_back(start.empty() ? fs::weakly_canonical(file, error).string()
                                       : fmt::format("{} {}", fs::file_size(file), hash(start)));
    if (!start.empty()) ++counts[identities.back()];
  }
  // Only files that are alike in their size and start are read to the end.
  for (size_t i = 0; i < files.size(); ++i) {
    if (counts[identities[i]] < 2) continue;
    check_for_stop();
    identities[i] += fmt::format(" {}", hash(map_file(files[i]).view));
  }
  return identities;
}

// Skips each file i for which `is_unwanted(i)`.
void skip_files(FileListing& listing, const std::string& reason,
                const std::function<bool(size_t)>& is_unwanted) {
  const Paths all = std::exchange(listing.files, {});
  for (size_t i = 0; i < all.size(); ++i) {
    if (is_unwanted(i)) {
      listing.skipped[reason].push_back(all[i].filename());
    } else {
      listing.files.push_back(all[i]);
    }
  }
}

}  // namespace

FileListing::FileListing(const Paths& paths, const DataConfig& config, DataKind kind) : kind(kind) {
  for (const fs::path& path : paths) {
    const Paths found = fs::is_directory(path) ? data_in_folder(path, config, *this) : Paths{path};
    files.insert(files.end(), found.begin(), found.end());
  }
  if (kind == DataKind::kAlignedFiles || files.size() == 1) return;
  const std::vector<std::string> identities = identities_of(files, kind);
  std::set<std::string> seen;
  skip_files(*this, "repeated file(s)",
             [&](size_t i) { return !seen.insert(identities[i]).second; });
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

bool separate(FileListing& training, FileListing& validation) {
  Paths both = training.files;
  both.insert(both.end(), validation.files.begin(), validation.files.end());
  const std::vector<std::string> identities = identities_of(both, training.kind);
  const std::span of_training = std::span(identities).first(training.files.size());
  const std::span of_validation = std::span(identities).last(validation.files.size());
  const std::set in_training(of_training.begin(), of_training.end());
  const std::set in_validation(of_validation.begin(), of_validation.end());
  if (in_training == in_validation) return false;
  if (training.kind == DataKind::kAlignedFiles || validation.kind == DataKind::kAlignedFiles)
    return true;  // they are read together or not at all
  if (std::ranges::includes(in_validation, in_training)) {
    skip_files(validation, "training file(s)",
               [&](size_t i) { return in_training.contains(of_validation[i]); });
  } else {
    skip_files(training, "validation file(s)",
               [&](size_t i) { return in_validation.contains(of_training[i]); });
  }
  return true;
}

}  // namespace tapeformer
