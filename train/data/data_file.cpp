#include "train/data/data_file.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "train/data/records.h"
#include "train/io/progress.h"
#include "train/io/unpacker.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// In lower case, and before any that names a packing.
std::string extension_of(const fs::path& file) {
  std::string extension = case_folded(file.extension().string());
  for (const char* packing : {".gz", ".gzip", ".zst", ".zstd"}) {
    if (extension == packing) return extension_of(file.stem());
  }
  return extension;
}

std::string format_by_name(const fs::path& file) {
  static const std::map<std::string, std::string> formats = {
      {".jsonl", "json"},     {".ndjson", "json"}, {".json", "json"},
      {".jsonlines", "json"}, {".ldjson", "json"}, {".csv", "csv"},
      {".tsv", "tsv"},        {".tab", "tsv"},     {".bin", "ids"}};
  const auto found = formats.find(extension_of(file));
  return found != formats.end() ? found->second : "text";
}

bool starts_as_json(std::string_view start) {
  const size_t first = start.find_first_not_of("\xEF\xBB\xBF[ \t\r\n");
  return first != std::string::npos && start.substr(first).starts_with("{\"");
}

// Text in UTF-8 may have control characters, and text in an older encoding is not valid UTF-8, but
// only UTF-16 and UTF-32 are like binary data in both ways.
bool looks_binary(const std::string& start, const std::string& encoding) {
  const std::string name = case_folded(encoding);
  if ((name.starts_with("u") && !name.ends_with('8')) || start.starts_with("\xFF\xFE") ||
      start.starts_with("\xFE\xFF"))
    return false;
  const auto is_control = [](uint8_t byte) { return byte < '\b'; };
  return std::ranges::any_of(start, is_control) && !start.starts_with(Utf8Stream().feed(start));
}

DataFile identify_file(const fs::path& path, const DataConfig& config) {
  const bool is_auto = config.format == "auto";
  DataFile file{path, is_auto ? format_by_name(path) : config.format};
  if (file.format == "jsonl") file.format = "json";
  if (file.holds_ids()) return file;

  std::string start;
  if (fs::is_regular_file(path)) {  // a pipe can be read only once
    Unpacker bytes(path);
    start = bytes.read(kSignatureBytes);
    if (!bytes.packing().empty()) file.remark = " in " + bytes.packing();
  }
  if (config.format == "text") return file;
  if (const std::optional<BinaryFormat> binary = binary_format_of(start)) {
    file.format = binary->name;
    if (!row_formats().contains(file.format)) binary->refuse_file(path);
  } else if (is_auto && !config.text_field.empty() &&
             (file.format == "text" || starts_as_json(start))) {
    file.format = "json";
  } else if (file.format == "text" && starts_as_json(start)) {
    file.remark += " that looks like JSON, which data.format=json would read";
  }
  return file;
}

}  // namespace

DataFiles identify(const Paths& files, const DataConfig& config) {
  DataFiles identified;
  for (const fs::path& file : files) {
    check_for_stop();
    identified.push_back(identify_file(file, config));
  }
  return identified;
}

std::optional<BinaryFormat> unreadable_format_of(const fs::path& file, const DataConfig& config) {
  const std::string format = config.format == "auto" ? format_by_name(file) : config.format;
  const bool holds_ids = format.starts_with("ids");
  const std::string start =
      holds_ids ? start_of_file(file, kSignatureBytes) : Unpacker(file).read(kSignatureBytes);
  if (const std::optional<BinaryFormat> binary = binary_format_of(start))
    return row_formats().contains(std::string(binary->name)) ? std::nullopt : binary;
  // Rows that are named as such are data, however they are encoded.
  if (holds_ids || format_by_name(file) != "text" || !looks_binary(start, config.encoding))
    return std::nullopt;
  return BinaryFormat{"unknown binary", "If it is text in UTF-16, set data.encoding"};
}

std::string describe(const DataFiles& files) {
  std::map<std::string, int64_t> counts;
  std::vector<std::string> names, kinds;
  for (const DataFile& file : files) {
    ++counts[file.format + file.remark];
    names.push_back(file.path.filename());
  }
  if (files.size() == 1) return fmt::format("{} ({})", names[0], counts.begin()->first);
  kinds.reserve(counts.size());
  for (const auto& [kind, count] : counts) kinds.push_back(with_commas(count) + " " + kind);
  return fmt::format("{} ({}: {})", counted(std::ssize(files), "file"), fmt::join(kinds, ", "),
                     first_few(names));
}

std::string ReadCounts::text(int64_t characters) const {
  std::string line =
      (rows > 0 ? counted(rows, "row") + ", " : "") + counted(characters, "character");
  if (rows_left_out > 0)
    line += fmt::format("; left out {} with no text", counted(rows_left_out, "row"));
  if (empty_files > 0) line += fmt::format("; {} had no text", counted(empty_files, "file"));
  return line;
}

std::string counted(int64_t count, const std::string& noun) {
  return fmt::format("{} {}{}", with_commas(count), noun, count == 1 ? "" : "s");
}

}  // namespace tapeformer
