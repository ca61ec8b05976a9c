#pragma once

// Kinds of file that are not text, known by their first bytes.

#include <optional>
#include <string>

namespace tapeformer {

// How many of a file's first bytes it takes to know them all.
constexpr size_t kSignatureBytes = 512;

struct BinaryFormat {
  std::string_view name;    // such as "Parquet"
  std::string_view remedy;  // how to get text out of it

  // A message that names the file, this format and the remedy.
  std::string refusal(const std::string& file) const;
  // Throws that as an InputError.
  [[noreturn]] void refuse_file(const std::string& file) const;
};

std::optional<BinaryFormat> binary_format_of(std::string_view start);

}  // namespace tapeformer
