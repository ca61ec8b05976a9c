#pragma once

// What a column of labels means: which classes it has, or that it holds scores. That is decided
// from the whole column, and never from one cell.

#include <unordered_map>

#include "train/config/config.h"
#include "train/io/json.h"

namespace tapeformer {

// A label as text, whether it was written as 1, 1.0, "1", " 1" or [1].
std::string label_text(const OrderedJson& value);
// What the spellings of one class share: those that differ in case, spacing or a full stop.
std::string class_key(const std::string& label);
// Its value as a score: 2.5, 2,5 or true.
std::optional<double> score_in(const std::string& label);
// Whether it is one of the marks, such as N/A or -1, that may stand for no label.
bool may_mean_no_label(const std::string& label);

// As JSON or Python writes one: ["a", "b"], ['a'], [0 1 0] or [].
bool is_written_as_list(const std::string& label);

// All the labels of a data set.
class LabelColumn {
 public:
  explicit LabelColumn(std::string name) : name_(std::move(name)) {}

  void add(const OrderedJson& value, const std::string& place);

  // Whether the model should learn one score, and not classes. Throws an InputError if only the
  // user can tell.
  bool holds_scores(const Request& config) const;

  // Sets model.labels, unless the user has. A model that `has_such_a_head` keeps its classes and
  // gains any new ones, unless the data has none of its own.
  void choose_classes(Request& config, bool has_such_a_head) const;

  // One spelling of each class, in order, without the marks for no label that are not `known`.
  std::vector<std::string> classes(const std::vector<std::string>& known) const;

  // A value that seems to be several labels, if there is one, and what parts them.
  struct Combination {
    std::string label;
    char separator;
  };
  std::optional<Combination> combination() const;

 private:
  struct Spelling {
    int64_t count = 0;
    std::string place;  // of the first row that has it
  };

  bool is_no_label(const std::string& label) const;
  bool minus_one_is_no_label() const;
  bool is_named(std::initializer_list<std::string_view> words) const;
  void refuse_combinations(const std::vector<std::string>& classes) const;

  std::string name_;
  std::map<std::string, Spelling> spellings_;
  bool has_floats_ = false;  // by their type, in JSON or Parquet
};

// The place of a label among model.labels.
class LabelIndex {
 public:
  explicit LabelIndex(const Config& config);

  // By its spelling in any case or, if the model's classes have an order of their own, its number.
  std::optional<int32_t> find(const std::string& label) const;
  // The same, but throws an InputError if there is none.
  int32_t at(const std::string& label) const;

 private:
  const std::vector<std::string>& labels_;
  std::unordered_map<std::string, int32_t> exact_, alike_;
  bool takes_numbers_;
};

// A role in DataConfig::roles that marks the label's column as holding names, which we sorted. The
// numbers of some other file then stand for no class of this model.
constexpr const char* kClassNameRole = "class_name";

}  // namespace tapeformer
