#pragma once

// Reads files of any size as documents, in bounded memory.

#include <optional>
#include <set>

#include "train/data/records.h"

namespace tapeformer {

// A document, or part of a long one. The cuts fall where a tokenizer would cut too.
struct Piece {
  std::string text;
  bool starts_document = true;
  const std::filesystem::path* file = nullptr;
  int64_t line = 1;        // where it starts
  bool is_record = false;  // a row, whose line ends are not those of its file
};

// Whether the first row of a file of rows has a field that documents are read from.
bool has_text_column(const DataFile& file, const DataConfig& config);

// Each file is a document, or else each of its rows. The files must outlive the reader.
class DocumentReader {
 public:
  DocumentReader(const DataFiles& files, const DataConfig& config)
      : files_(files), config_(config) {}

  // Never an empty one.
  std::optional<Piece> next();

  const ReadCounts& counts() const { return counts_; }
  // The other columns of the rows so far, or the first hundred of them.
  const std::set<std::string>& unused_columns() const { return unused_columns_; }

 private:
  std::optional<Piece> next_record();
  std::string text_of_record();
  void meet_column(const std::string& name);
  std::optional<Piece> next_part();

  const DataFiles& files_;
  const DataConfig& config_;
  size_t index_ = 0;
  ReadCounts counts_;
  std::set<std::string> unused_columns_;
  bool file_has_text_ = false;
  std::optional<Records> records_;
  std::set<std::string> fields_not_met_;  // in the rows of this file so far
  std::optional<TextReader> reader_;
  Piece ahead_;  // what `reader_` has given beyond the last cut
};

}  // namespace tapeformer
