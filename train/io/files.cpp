#include "train/io/files.h"

#include <sys/mman.h>
#include <unistd.h>
#include <zlib.h>

#include <bit>
#include <cstring>
#include <vector>

#include "core/check.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

FileHandle open_file(const fs::path& path, const char* mode) {
  return {std::fopen(path.c_str(), mode), std::fclose};
}

void check_write(bool succeeded, const fs::path& path) {
  if (!succeeded) fail("cannot write {}: {}", path.string(), std::strerror(errno));
}

}  // namespace

std::string read_file(const fs::path& path, int64_t limit) {
  const FileHandle file = open_file(path, "rb");
  std::string bytes;
  std::vector<char> block(1 << 16);
  while (file && std::feof(file.get()) == 0 && std::ferror(file.get()) == 0) {
    bytes.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
    if (std::ssize(bytes) > limit) {
      refuse("{} is over {} MiB, the limit for a file of its kind", path.string(), limit >> 20);
    }
  }
  if (!file || std::ferror(file.get()) != 0) {
    refuse("cannot read {}: {}", path.string(), std::strerror(errno));
  }
  return bytes;
}

SharedBytes map_file(const fs::path& path) {
  const FileHandle file = open_file(path, "rb");
  if (!file) refuse("cannot read {}: {}", path.string(), std::strerror(errno));
  const size_t size = fs::file_size(path);
  if (size == 0) return {};
  void* address = mmap(nullptr, size, PROT_READ, MAP_SHARED, fileno(file.get()), 0);
  if (address == MAP_FAILED) refuse("cannot map {}: {}", path.string(), std::strerror(errno));
  return {{address, [size](void* mapped) { munmap(mapped, size); }},
          {static_cast<const char*>(address), size}};
}

AtomicFile::AtomicFile(fs::path path)
    : path_(std::move(path)),
      temporary_(path_.string() + ".partial"),
      file_(open_file(temporary_, "wb")) {
  check_write(file_ != nullptr, path_);
}

AtomicFile::~AtomicFile() {
  std::error_code ignored;
  fs::remove(temporary_, ignored);
}

void AtomicFile::write(std::string_view bytes) {
  if (bytes.empty()) return;
  check_write(std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size(), path_);
}

void AtomicFile::commit(const fs::path& keep_old_as) {
  check_write(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0, path_);
  if (!keep_old_as.empty() && fs::exists(path_)) {
    check_write(std::rename(path_.c_str(), keep_old_as.c_str()) == 0, keep_old_as);
  }
  check_write(std::rename(temporary_.c_str(), path_.c_str()) == 0, path_);
  // The new name survives a power cut only once its folder is on disk. Not every file system can
  // say.
  const FileHandle folder = open_file(fs::absolute(path_).parent_path(), "re");
  check_write(!folder || fsync(fileno(folder.get())) == 0 || errno == EINVAL, path_);
}

std::string start_of_file(const fs::path& path, size_t count) {
  if (!fs::is_regular_file(path)) return "";
  const FileHandle file = open_file(path, "rb");
  std::string start(count, '\0');
  start.resize(file ? std::fread(start.data(), 1, count, file.get()) : 0);
  return start;
}

bool starts_with(const fs::path& path, std::string_view signature) {
  return fs::is_regular_file(path) && start_of_file(path, signature.size()) == signature;
}

void check_replaceable(const fs::path& path, bool is_ours, std::string_view kind,
                       std::string_view option) {
  if (is_ours || !fs::exists(path) || (fs::is_regular_file(path) && fs::is_empty(path))) return;
  refuse("{} exists and is not {} of tapeformer's, so it is left as it is. Choose another {}",
         path.string(), kind, option);
}

void write_file(const fs::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

void append_to_file(const fs::path& path, std::string_view bytes) {
  const FileHandle file = open_file(path, "ab");
  check_write(file && std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() &&
                  std::fflush(file.get()) == 0,
              path);
}

void replace_end_of_file(const fs::path& path, int64_t count, std::string_view bytes) {
  const FileHandle file = open_file(path, "r+b");
  check_write(file && std::fseek(file.get(), -count, SEEK_END) == 0 &&
                  std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() &&
                  std::fflush(file.get()) == 0,
              path);
}

uint32_t checksum(std::string_view bytes, uint32_t so_far) {
  if (bytes.empty()) return so_far;  // zlib takes a null pointer as a request to start afresh
  return crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

}  // namespace tapeformer
