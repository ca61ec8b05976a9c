#pragma once

// Text is UTF-8 with "\n" line ends everywhere past this file.

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace tapeformer {

// A file's text, without a byte-order mark and with CRLF as LF. Nothing else changes.
std::string read_text(const std::filesystem::path& path, const std::string& encoding = "utf-8");

// A final newline is optional, and makes no further line.
std::vector<std::string> split_lines(std::string_view text);

// Removes the first character from `text` and returns it. Throws on invalid UTF-8.
char32_t take_character(std::string_view& text);
std::string to_utf8(char32_t character);
inline bool starts_character(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) != 0x80; }

// Turns the bytes of tokens into valid text as they come: half a character waits for its other
// half, and bytes that can form none become U+FFFD.
class Utf8Stream {
 public:
  std::string feed(std::string_view bytes);
  std::string finish();

 private:
  std::string waiting_;
};
std::string valid_utf8(std::string_view bytes);

}  // namespace tapeformer
