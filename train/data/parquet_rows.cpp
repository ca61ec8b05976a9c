// Parquet, through pyarrow. It has no lines, so a row's number stands for its line.

#include "train/data/records.h"
#include "train/io/libraries.h"

namespace tapeformer {
namespace {

class ParquetRows : public RowReader {
 public:
  ParquetRows(const DataFile& file, const Fields& fields)
      : path_(file.path), columns_(fields.optional ? fields.needed : fields.names) {}

  std::optional<OrderedJson> next() override {
    while (used_ == batch_.size()) {
      const std::optional<std::string> text = next_batch();
      if (!text) return std::nullopt;
      batch_ = parse_ordered_json(*text, path_);
      used_ = 0;
    }
    ++number_;
    return std::optional<OrderedJson>(std::in_place, std::move(batch_[used_++]));
  }

  int64_t line() const override { return number_; }

 private:
  std::optional<std::string> next_batch() try {
    if (!rows_) rows_ = libraries().open_parquet(path_, columns_);
    return rows_->next_batch();
  } catch (const InputError& error) {
    refuse("{} is in the Parquet format, but {}", path_.string(), error.what());
  }

  std::filesystem::path path_;
  std::vector<std::string> columns_;
  std::unique_ptr<LibraryRows> rows_;
  OrderedJson batch_ = OrderedJson::array();
  size_t used_ = 0;
  int64_t number_ = 0;
};

}  // namespace

std::unique_ptr<RowReader> open_parquet_rows(const DataFile& file, const DataConfig& /*config*/,
                                             const Fields& fields) {
  return std::make_unique<ParquetRows>(file, fields);
}

}  // namespace tapeformer
