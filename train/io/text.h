#pragma once

// Text is UTF-8 with "\n" line ends everywhere past this file.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "train/io/unpacker.h"

namespace tapeformer {

// A file's text, a block at a time: unpacked if it is gzip or zstd, decoded, without a byte-order
// mark, and with CRLF as LF unless it `keeps_returns`. Nothing else changes.
class TextReader {
 public:
  TextReader(const std::filesystem::path& path, std::string encoding, bool keeps_returns = false);

  // Appends to `text`. Returns false if the file has ended.
  bool read_more(std::string& text);

 private:
  std::string decode(bool ended);

  std::string name_, encoding_;
  Unpacker file_;
  std::shared_ptr<void> decoder_;
  std::string undecoded_;  // the bytes from `offset_` on
  int64_t offset_ = 0;
  bool keeps_returns_;
  bool holds_return_ = false;  // the last block ended in CR
};

// With each CRLF as LF.
std::string with_plain_line_ends(std::string_view text);

// All of it at once.
std::string read_text(const std::filesystem::path& path, const std::string& encoding = "utf-8");

inline bool is_blank(std::string_view line) {
  return line.find_first_not_of(" \t") == std::string::npos;
}

// Nothing unless the whole text is a finite number.
std::optional<double> number_in_text(const std::string& text);

// For comparing names whatever their case.
std::string case_folded(std::string_view text);

// A final newline is optional, and makes no further line.
std::vector<std::string> split_lines(std::string_view text);

// Removes the first character from `text` and returns it. Throws on invalid UTF-8.
char32_t take_character(std::string_view& text);
std::string to_utf8(char32_t character);
inline bool starts_character(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) != 0x80; }

// The distinct characters of some texts.
class Alphabet {
 public:
  void add(std::string_view text);
  std::string text() const;  // in order of code point

 private:
  std::vector<char> seen_ = std::vector<char>(0x110000);
};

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

// Valid text in which no character can act on a terminal or reorder a line. Those that could are
// written as in JSON: \n, \t, \u001b.
std::string printable(std::string_view bytes);
// The same between double quotes, with any of its own quotes and backslashes escaped.
std::string printable_in_quotes(std::string_view bytes);

}  // namespace tapeformer
