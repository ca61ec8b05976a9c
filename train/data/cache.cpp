#include "train/data/cache.h"

#include <fmt/ranges.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "core/check.h"
#include "core/platform.h"
#include "core/random.h"
#include "train/io/progress.h"
#include "train/io/unpacker.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kLeastCachedBytes = 4 << 20;
constexpr size_t kCheckedBytes = 16 << 20;  // to check all would be to read all, at every start

std::string hash_of(const std::string& text) {
  return fmt::format("{:016x}", Random(0).fork(text).bits());
}

// Follows an entry's contents. The digit is the version of all that entries hold.
std::string trailer(uint64_t size, std::string_view start) {
  return bytes_of_number(size) + bytes_of_number(checksum(start.substr(0, kCheckedBytes))) +
         "TAPECACHE2";
}

// The time of the last change, unlike that of the last write, is not put back by cp -p or tar.
std::string state_of(const fs::path& file) {
  struct stat status {};
  if (stat(file.c_str(), &status) != 0)
    refuse("cannot read {}: {}", file.string(), std::strerror(errno));
  if (!S_ISREG(status.st_mode))
    refuse("{} is not a regular file. Data is read more than once, so save it to one",
           file.string());
  const auto [written, changed] = platform::times_of(status);
  return fmt::format("{} {} {}.{} {}.{}\n", file.string(), status.st_size, written.tv_sec,
                     written.tv_nsec, changed.tv_sec, changed.tv_nsec);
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
  const auto is_taken = [&] {
    return flock(fileno(lock.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  };
  if (is_taken()) note("waiting for another process to prepare the data");
  while (is_taken()) {
    check_for_stop();
    usleep(20'000);
  }
  return lock;
}

}  // namespace

DataCache::DataCache(const Paths& paths, const DataFiles& files, const DataConfig& config)
    : reading_(fmt::format("2\n{}\n{}\n{}\n", config.format, config.encoding,
                           config.text_field.empty()
                               ? ""
                               : fmt::format("field {}", fmt::join(config.text_field, "\n")))) {
  std::string state;
  uintmax_t bytes = 0;
  for (const DataFile& file : files) {
    state += states_.emplace_back(state_of(files_.emplace_back(file.path)));
    bytes += fs::file_size(file.path);
  }
  stamp_ = hash_of(state);
  // A small packed file may hold a great deal.
  const auto is_packed = [](const fs::path& file) { return !Unpacker(file).packing().empty(); };
  if (bytes < kLeastCachedBytes && std::ranges::none_of(files_, is_packed)) return;
  std::string names;
  for (const fs::path& path : paths) names += fs::absolute(path).string() + "\n";
  folder_ = cache_root(config) / hash_of(names);
}

void DataCache::make_from_unchanged_files(const std::function<void(const Write&)>& make,
                                          const Write& write) const {
  const auto check_files = [&] {
    for (size_t i = 0; i < files_.size(); ++i) {
      if (state_of(files_[i]) == states_[i]) continue;
      refuse("{} changed while it was being read. Start again once nothing is writing to it",
             files_[i].string());
    }
  };
  try {
    make(write);
  } catch (const InputError&) {
    check_files();  // a change is the likelier cause of half a row or character
    throw;
  }
  check_files();
}

StoredBytes DataCache::get(const std::string& recipe,
                           const std::function<void(const Write&)>& make) const {
  if (folder_.empty()) {
    std::string contents;
    make_from_unchanged_files(make, [&](std::string_view bytes) { contents += bytes; });
    return StoredBytes::in_memory(std::move(contents));
  }
  const fs::path file = folder_ / fmt::format("{}-{}.cache", stamp_, hash_of(reading_ + recipe));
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
  make_from_unchanged_files(make, [&](std::string_view bytes) {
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

std::optional<StoredBytes> DataCache::read_entry(const fs::path& file) {
  if (!fs::is_regular_file(file)) return std::nullopt;
  const StoredBytes whole = StoredBytes::in_file(file);
  const int64_t size = std::max<int64_t>(0, whole.size() - std::ssize(trailer(0, "")));
  const std::string start = whole.read(0, std::min<int64_t>(size, kCheckedBytes));
  if (whole.read(size, whole.size() - size) != trailer(size, start)) return std::nullopt;
  return whole.part(0, size);
}

}  // namespace tapeformer
