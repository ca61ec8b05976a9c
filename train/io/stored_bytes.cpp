#include "train/io/stored_bytes.h"

#include <unistd.h>

#include <cstring>

#include "core/check.h"
#include "core/platform.h"

namespace tapeformer {
namespace {

std::shared_ptr<FILE> open_to_read(const std::string& path) {
  FILE* file = std::fopen(path.c_str(), "rbe");
  if (file == nullptr) refuse("cannot read {}: {}", path, std::strerror(errno));
  return {file, std::fclose};
}

struct stat status_of(FILE* file, const std::string& path) {
  struct stat status {};
  if (fstat(fileno(file), &status) != 0) refuse("cannot read {}: {}", path, std::strerror(errno));
  return status;
}

}  // namespace

StoredBytes StoredBytes::in_memory(std::string bytes) {
  StoredBytes stored;
  stored.size_ = std::ssize(bytes);
  stored.memory_ = std::make_shared<const std::string>(std::move(bytes));
  return stored;
}

StoredBytes StoredBytes::in_file(const std::filesystem::path& path, bool keep_open) {
  StoredBytes stored;
  stored.path_ = path.string();
  stored.file_ = open_to_read(stored.path_);
  stored.when_opened_ = status_of(stored.file_.get(), stored.path_);
  stored.size_ = stored.when_opened_.st_size;
  if (!keep_open) stored.file_.reset();
  return stored;
}

StoredBytes StoredBytes::part(int64_t first, int64_t size) const {
  StoredBytes stored = *this;
  stored.first_ += first;
  stored.size_ = size;
  return stored;
}

std::string StoredBytes::read(int64_t first, int64_t size) const {
  if (memory_) return memory_->substr(first_ + first, size);
  const std::shared_ptr<FILE> file = file_ ? file_ : open_to_read(path_);
  std::string bytes(size, '\0');
  int64_t done = 0;
  for (int64_t count = 1; count > 0 && done < size; done += count) {
    count = pread(fileno(file.get()), bytes.data() + done, size - done, first_ + first + done);
    if (count < 0) refuse("cannot read {}: {}", path_, std::strerror(errno));
  }
  const struct stat now = status_of(file.get(), path_);
  const bool is_shorter = done < size || now.st_size < when_opened_.st_size;
  const timespec written = platform::times_of(now).written;
  const timespec before = platform::times_of(when_opened_).written;
  if (is_shorter || written.tv_sec != before.tv_sec || written.tv_nsec != before.tv_nsec) {
    refuse(
        "{} was {} while it was in use. Restore it, unless it is of the token cache, and go on "
        "from the last save with --resume",
        path_, is_shorter ? "cut short" : "changed");
  }
  return bytes;
}

}  // namespace tapeformer
