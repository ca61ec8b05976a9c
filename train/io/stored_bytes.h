#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <memory>
#include <string>

namespace tapeformer {

// Bytes that are read a part at a time, from memory or from a file. The file is not mapped, because
// reading a mapped file that someone has cut short ends the process with SIGBUS.
class StoredBytes {
 public:
  static StoredBytes in_memory(std::string bytes);
  // A file that is kept open may be renamed or deleted meanwhile, but takes a descriptor.
  static StoredBytes in_file(const std::filesystem::path& path, bool keep_open = true);

  int64_t size() const { return size_; }
  StoredBytes part(int64_t first, int64_t size) const;
  // Throws an InputError if the file has been cut short or written to since it was opened.
  std::string read(int64_t first, int64_t size) const;
  std::string read() const { return read(0, size_); }

 private:
  std::shared_ptr<const std::string> memory_;
  std::shared_ptr<FILE> file_;
  std::string path_;
  struct stat when_opened_ {};
  int64_t first_ = 0, size_ = 0;
};

}  // namespace tapeformer
