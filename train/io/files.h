#pragma once

// Reading and writing files, with errors that name the file and the cause.

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

namespace tapeformer {

using FileHandle = std::unique_ptr<FILE, int (*)(FILE*)>;

// Throws an InputError if the file cannot be read, or holds more than `limit` bytes.
std::string read_file(const std::filesystem::path& path, int64_t limit = INT64_MAX);

// Bytes, and whatever keeps them in memory.
struct SharedBytes {
  std::shared_ptr<const void> owner;
  std::string_view view;
};

// Maps a file into memory, to be read as it is needed. Throws an InputError if it cannot.
SharedBytes map_file(const std::filesystem::path& path);

// Writes beside `path`, which keeps its old contents until the new ones are whole and on disk.
// Without `commit`, nothing is left behind.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::string_view bytes);
  // `keep_old_as`, if given, is where the file that is replaced goes.
  void commit(const std::filesystem::path& keep_old_as = {});

 private:
  std::filesystem::path path_, temporary_;
  FileHandle file_;
};

// Up to `count` bytes. None if `path` is not a regular file.
std::string start_of_file(const std::filesystem::path& path, size_t count);
// Whether a file starts with these bytes.
bool starts_with(const std::filesystem::path& path, std::string_view signature);
// Throws an InputError if `path` holds anything, unless the caller can tell that it is an earlier
// output of ours. So a slip in the `option` that named it costs nobody a file.
void check_replaceable(const std::filesystem::path& path, bool is_ours, std::string_view kind,
                       std::string_view option = "--out");

void write_file(const std::filesystem::path& path, std::string_view bytes);
void append_to_file(const std::filesystem::path& path, std::string_view bytes);
// Writes `bytes` over the file's last `count` bytes, and on past its end.
void replace_end_of_file(const std::filesystem::path& path, int64_t count, std::string_view bytes);

// The memory of these values. Every format here is little-endian, as the supported processors are.
template <typename T>
std::string_view bytes_of(std::span<T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}
template <typename T>
std::string bytes_of_number(T value) {
  return std::string(bytes_of(std::span(&value, 1)));
}

template <typename T>
T number_from_bytes(std::string_view bytes) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

uint32_t checksum(std::string_view bytes, uint32_t so_far = 0);  // CRC-32

}  // namespace tapeformer
