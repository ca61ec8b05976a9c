#include "train/io/text.h"

#include <fast_float/fast_float.h>
#include <iconv.h>
#include <utf8proc.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/check.h"
#include "train/io/signatures.h"

namespace tapeformer {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

constexpr size_t kTextBlock = 1 << 16;

// The length of the character that `text` starts with, or a negative number if there is none.
int64_t read_character(std::string_view text, int32_t& character) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text),
                          &character);
}

bool could_become_a_character(std::string_view bytes) {
  const auto length = static_cast<uint8_t>(utf8proc_utf8class[static_cast<uint8_t>(bytes[0])]);
  return std::ssize(bytes) < length &&
         std::none_of(bytes.begin() + 1, bytes.end(), starts_character);
}

}  // namespace

TextReader::TextReader(const std::filesystem::path& path, std::string encoding, bool keeps_returns)
    : name_(path.string()),
      encoding_(std::move(encoding)),
      file_(path),
      keeps_returns_(keeps_returns) {
  iconv_t decoder = iconv_open("UTF-8", encoding_.c_str());
  if (reinterpret_cast<intptr_t>(decoder) == -1) {
    refuse("data.encoding: '{}' is not an encoding. 'iconv -l' lists them", encoding_);
  }
  decoder_.reset(decoder, iconv_close);
}

bool TextReader::read_more(std::string& text) {
  const bool is_first = offset_ == 0;
  const size_t held = undecoded_.size();
  undecoded_ += file_.read(kTextBlock);
  const bool ended = undecoded_.size() == held;
  const std::string decoded = (std::exchange(holds_return_, false) ? "\r" : "") + decode(ended);
  std::string_view rest = decoded;
  // Without its byte-order mark, UTF-16 of Latin letters is also valid UTF-8.
  if (is_first && rest.size() >= 16 && 3 * std::ranges::count(rest, '\0') > std::ssize(rest)) {
    refuse(
        "{}: over a third of it is NUL, first at offset {}, as in UTF-16. Set data.encoding to "
        "utf-16le or utf-16be",
        name_, rest.find('\0'));
  }
  if (is_first && rest.starts_with(kByteOrderMark)) rest.remove_prefix(kByteOrderMark.size());
  holds_return_ = !ended && rest.ends_with('\r');
  if (holds_return_) rest.remove_suffix(1);
  text += keeps_returns_ ? std::string(rest) : with_plain_line_ends(rest);
  return !ended || !rest.empty();
}

std::string with_plain_line_ends(std::string_view text) {
  std::string plain;
  plain.reserve(text.size());
  for (size_t end = 0; (end = text.find("\r\n")) != std::string::npos;
       text.remove_prefix(end + 1)) {
    plain += text.substr(0, end);
  }
  plain += text;
  return plain;
}

// Half a character at the end of a block waits for the next.
std::string TextReader::decode(bool ended) {
  std::string text;
  std::array<char, kTextBlock / 4> block;
  char* in = undecoded_.data();
  for (size_t in_left = undecoded_.size(); in_left > 0;) {
    char* out = block.data();
    size_t out_left = block.size();
    const int error =
        iconv(static_cast<iconv_t>(decoder_.get()), &in, &in_left, &out, &out_left) == SIZE_MAX
            ? errno
            : 0;
    text.append(block.data(), out - block.data());
    if (error == EINVAL && !ended) break;
    if (error == 0 || error == E2BIG) continue;
    if (const auto binary = binary_format_of(undecoded_); binary && offset_ == 0)
      binary->refuse_file(name_);
    refuse(
        "{}: the byte 0x{:02X} at offset {} is not valid {}. Set data.encoding to the file's "
        "encoding, such as windows-1252 or utf-16, or leave the file out if it is not text",
        name_, static_cast<uint8_t>(*in), offset_ + (in - undecoded_.data()), encoding_);
  }
  if (ended) {
    // Encodings such as windows-1258 hold a letter back, in case an accent follows it.
    char* out = block.data();
    size_t out_left = block.size();
    iconv(static_cast<iconv_t>(decoder_.get()), nullptr, nullptr, &out, &out_left);
    text.append(block.data(), out - block.data());
  }
  offset_ += in - undecoded_.data();
  undecoded_.erase(0, in - undecoded_.data());
  return text;
}

std::string read_text(const std::filesystem::path& path, const std::string& encoding) {
  TextReader reader(path, encoding);
  std::string text;
  while (reader.read_more(text)) {
  }
  return text;
}

// macOS's standard library has no from_chars for floating point.
std::optional<double> number_in_text(const std::string& text) {
  double value = 0;
  const auto [end, error] = fast_float::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() && std::isfinite(value)
             ? std::optional(value)
             : std::nullopt;
}

std::string case_folded(std::string_view text) {
  const std::string valid = valid_utf8(text);
  std::string folded;
  for (std::string_view rest = valid; !rest.empty();)
    folded += to_utf8(utf8proc_tolower(static_cast<int32_t>(take_character(rest))));
  return folded;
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

void Alphabet::add(std::string_view text) {
  char* const seen = seen_.data();
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    if (byte < 0x80) seen[byte] = 1;
    if (byte < 0xC0) continue;
    std::string_view rest = text.substr(i);
    seen[take_character(rest)] = 1;
  }
}

std::string Alphabet::text() const {
  std::string all;
  const std::string_view seen(seen_.data(), seen_.size());
  for (size_t at = seen.find('\1'); at < seen.size(); at = seen.find('\1', at + 1))
    all += to_utf8(static_cast<char32_t>(at));
  return all;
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

std::string printable(std::string_view bytes) {
  const std::string text = valid_utf8(bytes);
  std::string result;
  for (std::string_view rest = text; !rest.empty();) {
    const char32_t code = take_character(rest);
    const bool is_control = code < 0x20 || (code >= 0x7F && code < 0xA0);
    // Unicode's own line breaks, and its overrides of the direction of writing.
    const bool moves_text =
        (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
    if (code == '\n' || code == '\t') {
      result += code == '\n' ? "\\n" : "\\t";
    } else if (is_control || moves_text) {
      result += fmt::format("\\u{:04x}", static_cast<uint32_t>(code));
    } else {
      result += to_utf8(code);
    }
  }
  return result;
}

std::string printable_in_quotes(std::string_view bytes) {
  std::string inner;
  for (const char byte : bytes) {
    if (byte == '"' || byte == '\\') inner += '\\';
    inner += byte;
  }
  return '"' + printable(inner) + '"';
}

}  // namespace tapeformer
