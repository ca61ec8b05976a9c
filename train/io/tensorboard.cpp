#include "train/io/tensorboard.h"

#include <fmt/format.h>

#include <bit>
#include <chrono>

#include "events.pb.h"
#include "train/io/files.h"
#include "train/io/text.h"

namespace tapeformer {
namespace {

constexpr std::string_view kPrefix = "events.out.tfevents.";

// zlib has only the other CRC-32.
uint32_t masked_crc32c(std::string_view bytes) {
  uint32_t crc = UINT32_MAX;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82F63B78U);
  }
  return std::rotr(~crc, 15) + 0xA282EAD8U;
}

events::Event event_at(int64_t step) {
  events::Event event;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  event.set_wall_time(std::chrono::duration<double>(now).count());
  event.set_step(step);
  return event;
}

}  // namespace

std::string event_record(const std::string& message) {
  const std::string length = bytes_of_number(uint64_t{message.size()});
  return length + bytes_of_number(masked_crc32c(length)) + message +
         bytes_of_number(masked_crc32c(message));
}

EventFile::EventFile(const std::filesystem::path& folder, int64_t first_step) {
  // Files are read in order of name, so the count keeps two starts in one second apart.
  int earlier = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    earlier += entry.path().filename().string().starts_with(kPrefix) ? 1 : 0;
  }
  events::Event version = event_at(0);
  version.set_file_version("brain.Event:2");
  events::Event start = event_at(first_step);
  start.mutable_session_log()->set_status(1);
  path_ = folder / fmt::format("{}{}.tapeformer.{:05}", kPrefix,
                               static_cast<int64_t>(version.wall_time()), earlier);
  append_to_file(
      path_, event_record(version.SerializeAsString()) + event_record(start.SerializeAsString()));
}

void EventFile::write(int64_t step,
                      const std::vector<std::pair<std::string, double>>& scalars) const {
  events::Event event = event_at(step);
  for (const auto& [tag, value] : scalars) {
    events::Value* scalar = event.mutable_summary()->add_value();
    scalar->set_tag(tag);
    scalar->set_simple_value(static_cast<float>(value));
  }
  append_to_file(path_, event_record(event.SerializeAsString()));
}

// TensorBoard reads a text as Markdown, where an indented line is code.
void EventFile::write_text(int64_t step, const std::string& tag, std::string_view text) const {
  constexpr int kStringType = 7;
  std::string markdown;
  for (const std::string& line : split_lines(text)) markdown += "    " + printable(line) + "\n";
  events::Event event = event_at(step);
  events::Value* value = event.mutable_summary()->add_value();
  value->set_tag(tag);
  value->mutable_metadata()->mutable_plugin()->set_name("text");
  value->mutable_tensor()->set_dtype(kStringType);
  value->mutable_tensor()->set_string_val(markdown);
  append_to_file(path_, event_record(event.SerializeAsString()));
}

}  // namespace tapeformer
