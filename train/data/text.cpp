#include "train/data/text.h"

#include <iconv.h>
#include <utf8proc.h>

#include <algorithm>

#include "core/check.h"
#include "train/files.h"

namespace tapeformer {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

std::string decode(std::string bytes, const std::string& encoding, const std::string& name) {
  iconv_t handle = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(handle) == -1) {
    refuse("data.encoding: '{}' is not an encoding. 'iconv -l' lists them", encoding);
  }
  const std::unique_ptr<void, int (*)(iconv_t)> closer(handle, iconv_close);
  std::string text;
  std::vector<char> block(1 << 16);
  char* in = bytes.data();
  for (size_t in_left = bytes.size(); in_left > 0;) {
    char* out = block.data();
    size_t out_left = block.size();
    if (iconv(handle, &in, &in_left, &out, &out_left) == SIZE_MAX && errno != E2BIG) {
      refuse(
          "{}: the byte 0x{:02X} at offset {} is not valid {}. Set data.encoding to the file's "
          "encoding, such as windows-1251 or utf-16",
          name, static_cast<uint8_t>(*in), in - bytes.data(), encoding);
    }
    text.append(block.data(), out);
  }
  return text;
}

// The length of the character that `text` starts with, or a negative number if there is none.
int64_t read_character(std::string_view text, int32_t& character) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text),
                          &character);
}

bool could_become_a_character(std::string_view bytes) {
  const int length = utf8proc_utf8class[static_cast<uint8_t>(bytes[0])];
  return std::ssize(bytes) < length &&
         std::none_of(bytes.begin() + 1, bytes.end(), starts_character);
}

}  // namespace

std::string read_text(const std::filesystem::path& path, const std::string& encoding) {
  std::string text = decode(read_file(path), encoding, path.string());
  // Without its byte-order mark, UTF-16 of Latin letters is also valid UTF-8.
  if (text.size() >= 16 && 3 * std::ranges::count(text, '\0') > std::ssize(text)) {
    refuse(
        "{}: over a third of it is NUL, first at offset {}, as in UTF-16. Set data.encoding to "
        "utf-16le or utf-16be",
        path.string(), text.find('\0'));
  }
  size_t kept = 0;
  for (size_t i = text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0; i < text.size();
       ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i];
  }
  text.resize(kept);
  return text;
}

std::vector<std::string> split_lines(std::string_view text) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    const std::string& line = lines.emplace_back(text.substr(0, text.find('\n')));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
  }
  return lines;
}

char32_t take_character(std::string_view& text) {
  int32_t character = 0;
  const int64_t length = read_character(text, character);
  if (length <= 0) {
    refuse("the text is not valid UTF-8 at the byte 0x{:02X}", static_cast<uint8_t>(text[0]));
  }
  text.remove_prefix(length);
  return character;
}

std::string to_utf8(char32_t character) {
  std::array<uint8_t, 4> bytes{};
  const auto length = utf8proc_encode_char(static_cast<int32_t>(character), bytes.data());
  return {bytes.begin(), bytes.begin() + length};
}

std::string Utf8Stream::feed(std::string_view bytes) {
  waiting_ += bytes;
  std::string text;
  std::string_view rest = waiting_;
  while (!rest.empty() && !could_become_a_character(rest)) {
    int32_t character = 0;
    const int64_t length = read_character(rest, character);
    text += length > 0 ? rest.substr(0, length) : kReplacement;
    rest.remove_prefix(std::max<int64_t>(1, length));
  }
  waiting_ = std::string(rest);
  return text;
}

std::string Utf8Stream::finish() {
  return std::string(std::exchange(waiting_, {}).empty() ? "" : kReplacement);
}

std::string valid_utf8(std::string_view bytes) {
  Utf8Stream stream;
  const std::string text = stream.feed(bytes);
  return text + stream.finish();
}

}  // namespace tapeformer
