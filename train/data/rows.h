#pragma once

// Data that is a list of rows, each with a few named values, such as a text and its label. It is
// held in memory.

#include "train/data/source.h"
#include "train/io/json.h"

namespace tapeformer {

// A value that an objective wants of each row, and how to find its column.
struct Column {
  enum Need {
    kRequired,
    kOptional,
    kRequiredOrLast,  // with none of the usual names, the only column that is left will do
  };

  std::string role;                  // its name in a Row, and in messages
  std::string key;                   // of the config, which can name the column
  std::optional<std::string> named;  // that key's value
  std::vector<std::string> usual;    // the names to look for if it has none
  Need need = kRequired;
};
using Columns = std::vector<Column>;

struct Row {                     // NOLINT(bugprone-exception-escape): destroying Json allocates
  Json values;                   // by role. An optional one that the file lacks is missing
  std::string place;             // such as "tickets.csv:12"
  std::filesystem::path folder;  // of its file, from which any paths in it start

  // A number is taken as its digits, and null as no text.
  std::string text(const char* role) const;
  [[noreturn]] void reject(const std::string& cause) const;
};

struct RowFile {
  std::vector<Row> rows;  // in order, without the blank ones
  std::string columns;    // such as `text from "query", label from "category"`
};

// Like `identify`, but the name of a field says nothing of a file's format.
DataFiles identify_rows(const Paths& files, DataConfig config);

// Each line of a plain text file is a row's first column.
RowFile read_rows(const DataFile& file, const DataConfig& config, const Columns& columns);
// The same for a row that is at hand, as an object or as its first column alone.
Row row_of(const Json& record, const Columns& columns, std::string place);

// The rows of a data set, less those that lack a value. They are shuffled, the same way every time
// and evenly by `class_of`, so that their end is a fair validation split.
class RowSource : public Source {
 public:
  using Read = std::function<RowFile(const DataFile&)>;
  using ClassOf = std::function<std::string(const Row&)>;

  // `more_text` is any that the objective puts around the rows' own.
  RowSource(const DataFiles& files, const Read& read, const ClassOf& class_of = {},
            std::string_view more_text = "");

  static std::span<const Row> of(const Split& split);
  Tokenizer learn_bpe(int64_t end, int64_t size) const override;
  void visit_texts(const Tokenizer::VisitText& visit) const override;

 private:
  void shuffle(const ClassOf& class_of);

  std::vector<Row> rows_;
};

}  // namespace tapeformer
