#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tapeformer {

// Writes scalars and texts where `tensorboard --logdir` finds them.
class EventFile {
 public:
  // Each start gets a new file, since a reader loses all that follows a record cut off by a crash.
  // It tells the reader to drop what earlier files hold from `first_step` on.
  EventFile(const std::filesystem::path& folder, int64_t first_step);

  void write(int64_t step, const std::vector<std::pair<std::string, double>>& scalars) const;
  // It is shown as it is, and never as Markdown or HTML.
  void write_text(int64_t step, const std::string& tag, std::string_view text) const;

 private:
  std::filesystem::path path_;
};

// A message's length and bytes, each followed by its masked CRC-32C.
std::string event_record(const std::string& message);

}  // namespace tapeformer
