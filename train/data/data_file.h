#pragma once

// What each data file is.

#include "train/config/config.h"
#include "train/io/signatures.h"

namespace tapeformer {

struct DataFile {
  std::filesystem::path path;
  // A value of data.format, a name in row_formats(), or "ids" where the file's bytes tell the
  // width.
  std::string format;
  std::string remark;  // for the line that says what was read, such as " in gzip"

  bool holds_ids() const { return format.starts_with("ids"); }
  bool holds_rows() const { return format != "text" && !holds_ids(); }
};
using DataFiles = std::vector<DataFile>;

// By data.format, or else by each file's name. Throws an InputError that names the format of a file
// which cannot be read, such as a PDF.
DataFiles identify(const Paths& files, const DataConfig& config);

// The format of a file that holds neither text, rows nor ids, such as a picture or a program.
std::optional<BinaryFormat> unreadable_format_of(const std::filesystem::path& file,
                                                 const DataConfig& config);

// Such as "a.csv (csv)" or "3 files (2 json in gzip, 1 text: a.json.gz, b.json.gz, c.txt)".
std::string describe(const DataFiles& files);

// What a pass over some files has read, and left out.
struct ReadCounts {
  int64_t rows = 0, rows_left_out = 0, empty_files = 0;

  // Such as "9 rows, 1,200 characters; left out 1 row with no text".
  std::string text(int64_t characters) const;
};

// Such as "1 row" or "1,200 rows".
std::string counted(int64_t count, const std::string& noun);

}  // namespace tapeformer
