#pragma once

// Reads files of any size as documents, in bounded memory.

#include <optional>

#include "train/config/config.h"
#include "train/io/text.h"

namespace tapeformer {

// In lower case, and past any ".gz".
std::string extension_of(const std::filesystem::path& file);
bool is_jsonl(const std::filesystem::path& file);

class JsonLines {
 public:
  JsonLines(const std::filesystem::path& file, const std::string& encoding)
      : name_(file.string()), reader_(file, encoding) {}

  // The text under each of `fields` in the next record, or nothing at the end of the file. If one
  // is missing, the error points to the config's `keys`.
  std::vector<std::string> next(const std::vector<std::string>& fields, std::string_view keys);
  int64_t line() const { return line_; }

 private:
  std::optional<std::string_view> next_line();

  std::string name_;
  TextReader reader_;
  std::string text_;
  size_t done_ = 0;
  int64_t line_ = 0;
};

// A document, or part of a long one. The cuts fall where a tokenizer would cut too.
struct Piece {
  std::string text;
  bool starts_document = true;
  const std::filesystem::path* file = nullptr;
  int64_t line = 1;        // where it starts
  bool is_record = false;  // of JSONL, and so all on that line
};

// Each file is a document, or in JSONL each record. The files must outlive the reader.
class DocumentReader {
 public:
  DocumentReader(const Paths& files, const DataConfig& config) : files_(files), config_(config) {}

  // Never an empty one.
  std::optional<Piece> next();

 private:
  std::optional<Piece> next_record();
  std::optional<Piece> next_part();

  const Paths& files_;
  const DataConfig& config_;
  size_t index_ = 0;
  std::optional<JsonLines> records_;
  std::optional<TextReader> reader_;
  Piece ahead_;  // what `reader_` has given beyond the last cut
};

}  // namespace tapeformer
