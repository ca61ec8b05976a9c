#pragma once

#include <set>

#include "train/data/row_split.h"
#include "train/data/rows.h"
#include "train/data/source.h"

namespace tapeformer {

// How an objective's rows are kept.
struct RowRules {
  // The validation split has its share of each class. Without this, there is one.
  std::function<std::string(const Row&)> class_of;
  // Rows that differ in these roles alone are copies, and stay on one side of the split.
  Names ignored_in_copies;
  // Where a row has the first of these roles, they alone decide which are its copies.
  Names only_in_copies;
  // Whether the judged passages of one query are held out together, so that they can be ranked.
  bool keeps_queries_whole = false;
  Roles more_roles;       // that stand for no column, and are stored with the model
  std::string more_text;  // any that the objective puts around the rows' own
  // For a source and its target, of which either may be an empty text. Such rows are not shuffled,
  // and validation is the end of each file.
  bool are_pairs = false;
};

// The rows of a data set, in memory, less those that lack a value. The validation split comes last.
class RowSource : public Source {
 public:
  using Read = std::function<RowStream(const DataFile&)>;

  RowSource(const DataFiles& files, const DataConfig& config, const Read& read,
            const RowRules& rules = {});
  // Rows that come from no file of their own. `origin` describes them.
  RowSource(std::vector<Row> rows, const std::string& origin, const DataConfig& config,
            const RowRules& rules);

  static std::span<const Row> of(const Split& split);
  // The role of each column of the files, which is empty if it has none.
  const std::map<std::string, std::string>& columns() const { return columns_; }
  // DataConfig::learnt, for a run that trains on this split.
  static std::vector<uint32_t> learnt_with(const Split& training, const DataConfig& config);
  // How many rows are left if copies count once.
  int64_t distinct_rows() const;

  Tokenizer learn_bpe(int64_t end, int64_t size, BpePattern pattern) const override;
  void visit_texts(const Tokenizer::VisitText& visit) const override;
  int64_t validation_start(const DataConfig& /*config*/) const override { return training_rows_; }
  void leave_out_copies_of(const Source& training) override;

 private:
  void add(Row row, size_t file_number, const RowRules& rules);
  void finish(const std::string& origin, const DataConfig& config, const RowRules& rules);
  void split(std::vector<size_t>& order, const DataConfig& config, const RowRules& rules);
  std::vector<bool> hold_out(std::span<const size_t> order, const RowRules& rules) const;
  void keep(const std::vector<size_t>& order);

  std::vector<Row> rows_;
  std::vector<RowKind> kinds_;  // of each row
  std::map<std::string, std::string> columns_;
  std::set<std::string> missing_roles_;  // for lack of which rows were left out
  int64_t training_rows_ = 0;
};

}  // namespace tapeformer
