#include "train/data/cache.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>

#include "core/check.h"
#include "core/random.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLeastCachedBytes = 4 << 20;
constexpr size_t kCheckedBytes = 16 << 20;  // to check all would be to read all, at every start

std::string hash_of(const std::string& text) {
  return fmt::format("{:016x}", Random(0).fork(text).bits());
}

// Follows an entry's contents. The digit is the version of all that entries hold.
std::string trailer(uint64_t size, std::string_view start) {
  return bytes_of_number(size) + bytes_of_number(checksum(start.substr(0, kCheckedBytes))) +
         "TAPECACHE1";
}

fs::path cache_root(const DataConfig& config) {
  if (!config.cache_folder.empty()) return config.cache_folder.front();
  for (const auto& [variable, below] :
       {std::pair("XDG_CACHE_HOME", "tapeformer"), {"HOME", ".cache/tapeformer"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0') return fs::path(folder) / below;
  }
  return ".cache/tapeformer";
}

FileHandle wait_for_lock(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error)
    refuse("cannot make the token cache {}: {}. Set data.cache_folder", folder.string(),
           error.message());
  FileHandle lock(std::fopen((folder / "lock").c_str(), "ae"), std::fclose);
  if (!lock)
    refuse("cannot write in the token cache {}: {}. Set data.cache_folder", folder.string(),
           std::strerror(errno));
  if (flock(fileno(lock.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    note("waiting for another process to prepare the data");
    flock(fileno(lock.get()), LOCK_EX);
  }
  return lock;
}

}  // namespace

DataCache::DataCache(const Paths& paths, const Paths& files, const DataConfig& config) {
  std::string state;
  int64_t bytes = 0;
  for (const fs::path& file : files) {
    // The time of the last change, unlike that of the last write, is not put back by cp -p or tar.
    struct stat status {};
    if (stat(file.c_str(), &status) != 0)
      refuse("cannot read {}: {}", file.string(), std::strerror(errno));
    if (!S_ISREG(status.st_mode))
      refuse("{} is not a regular file. Data is read more than once, so save it to one",
             file.string());
    state +=
        fmt::format("{} {} {}.{} {}.{}\n", file.string(), status.st_size, status.st_mtim.tv_sec,
                    status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
    bytes += status.st_size;
  }
  stamp_ = hash_of(state);
  const auto is_gzip = [](const fs::path& file) { return starts_with(file, "\x1f\x8b"); };
  if (bytes < kLeastCachedBytes && std::ranges::none_of(files, is_gzip)) return;
  std::string names;
  for (const fs::path& path : paths) names += fs::absolute(path).string() + "\n";
  folder_ = cache_root(config) / hash_of(names);
}

SharedBytes DataCache::get(const std::string& recipe,
                           const std::function<void(const Write&)>& make) const {
  if (folder_.empty()) {
    const auto contents = std::make_shared<std::string>();
    make([&](std::string_view bytes) { *contents += bytes; });
    return {contents, *contents};
  }
  const fs::path file = folder_ / fmt::format("{}-{}.cache", stamp_, hash_of(recipe));
  if (const auto entry = read_entry(file)) return *entry;
  const FileHandle lock = wait_for_lock(folder_);
  if (const auto entry = read_entry(file)) return *entry;

  for (const fs::directory_entry& other : fs::directory_iterator(folder_)) {
    const std::string name = other.path().filename();
    if (name.ends_with(".partial") || (name.ends_with(".cache") && !name.starts_with(stamp_)))
      fs::remove(other);
  }
  AtomicFile out(file);
  uint64_t size = 0;
  std::string start;
  make([&](std::string_view bytes) {
    out.write(bytes);
    size += bytes.size();
    start += bytes.substr(0, kCheckedBytes - start.size());
  });
  out.write(trailer(size, start));
  out.commit();
  if (size > kCheckedBytes) note(fmt::format("cached {} MiB in {}", size >> 20, folder_.string()));
  const auto entry = read_entry(file);
  check(entry.has_value(), "{} does not read back as it was written", file.string());
  return *entry;
}

std::optional<SharedBytes> DataCache::read_entry(const fs::path& file) {
  if (!fs::is_regular_file(file)) return std::nullopt;
  const SharedBytes whole = map_file(file);
  const size_t size = whole.view.size() - std::min(whole.view.size(), trailer(0, "").size());
  const std::string_view contents = whole.view.substr(0, size);
  if (whole.view.substr(size) != trailer(size, contents)) return std::nullopt;
  return SharedBytes{whole.owner, contents};
}

}  // namespace tapeformer
