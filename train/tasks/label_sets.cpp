#include "train/tasks/label_sets.h"

#include <algorithm>
#include <set>

#include "train/io/text.h"
#include "train/tasks/labels.h"
#include "train/tokenizers/unicode.h"

namespace tapeformer {
namespace {

// A label may hold a later one of these where an earlier one parts the labels.
constexpr std::string_view kSeparators = "|;\n,";

// The items of a list as JSON, Python or NumPy writes one: ["a", "b"], ['a' 'b'], [a, b] or [0 1].
OrderedJson items_of_written_list(const std::string& cell) {
  OrderedJson items = OrderedJson::parse(cell, nullptr, false);
  if (items.is_array()) return items;
  items = OrderedJson::array();
  const bool has_words =
      std::ranges::any_of(cell, [](uint8_t c) { return std::isalpha(c) != 0 || c >= 0x80; });
  const size_t end = cell.size() - 1;
  for (size_t at = 1; (at = cell.find_first_not_of(", \n", at)) < end;) {
    const bool is_quoted = cell[at] == '\'' || cell[at] == '"';
    const std::string closers = is_quoted ? std::string(1, cell[at++]) : has_words ? "," : ", \n";
    const size_t past = std::min(end, cell.find_first_of(closers, at));
    items.push_back(cell.substr(at, past - at));
    at = past + 1;
  }
  return items;
}

// Whether all are as long, and hold only 0 and 1. Then place n stands for label n.
bool are_indicator_vectors(std::span<OrderedJson* const> lists) {
  const auto is_bit = [](const OrderedJson& item) {
    const double number = item.is_primitive() ? score_in(label_text(item)).value_or(2) : 2;
    return number == 0 || number == 1;
  };
  return !lists.empty() && lists[0]->size() > 1 && std::ranges::all_of(lists, [&](auto* list) {
    return list->size() == lists[0]->size() && std::all_of(list->begin(), list->end(), is_bit);
  });
}

// The label of each row, by its form.
struct LabelCells {
  std::vector<OrderedJson*> lists, texts, blanks;
  LabelColumn column{"label"};  // of the texts
  bool has_set = false;         // a list that is not of one label
  bool are_numbers = true;      // then 2,5 may be one
  std::string separators;       // of kSeparators, that any text has

  void add(Row& row) {
    OrderedJson& value = row.values["label"];
    if (value.is_object())
      row.reject("a label is one name, one number or a list, and not a JSON object");
    const std::string text = value.is_null() || value.is_array() ? "" : label_text(value);
    if (value.is_array() || is_written_as_list(text)) {
      lists.push_back(&value);
      has_set |= !value.is_array() || value.size() != 1;
    } else if (text.empty()) {
      blanks.push_back(&value);
    } else {
      texts.push_back(&value);
      column.add(text, row.place);
      are_numbers &= score_in(text) || may_mean_no_label(text);
      for (const char separator : kSeparators) {
        if (text.find(separator) != std::string::npos &&
            separators.find(separator) == std::string::npos)
          separators += separator;
      }
    }
  }

  bool are_clearly_sets() const {
    if (has_set) return true;
    if (separators.empty() || are_numbers) return false;
    const std::optional<LabelColumn::Combination> found = column.combination();
    return found && kSeparators.find(found->separator) != std::string::npos;
  }

  // `trained` parted the labels of the model's training files, if any did.
  std::string separator(const std::string& trained) const {
    for (const char separator : kSeparators) {
      if (separators.find(separator) != std::string::npos || trained == std::string{separator})
        return {separator};
    }
    const std::optional<LabelColumn::Combination> found =
        trained.empty() ? column.combination() : std::nullopt;
    return found ? std::string{found->separator} : trained;
  }
};

OrderedJson split_cell(const std::string& text, const std::string& separator) {
  OrderedJson parts = OrderedJson::array();
  if (comparable(text) == "none" || text == "-") return parts;
  if (text != "NA" && may_mean_no_label(text)) return nullptr;
  for (size_t begin = 0; begin < text.size();) {
    const size_t end =
        separator.empty() ? text.size() : std::min(text.size(), text.find(separator, begin));
    parts.push_back(text.substr(begin, end - begin));
    begin = end + 1;
  }
  return parts;
}

// One semicolon in a column of commas would make a label of each other cell, such as "a, b".
void refuse_mixed_separators(std::span<OrderedJson* const> texts, const std::string& separator) {
  std::set<std::string> labels, keys;
  for (const OrderedJson* text : texts) {
    for (const OrderedJson& label : split_cell(label_text(*text), separator))
      labels.insert(label_text(label));
  }
  for (const std::string& label : labels) keys.insert(class_key(label));
  const auto is_label = [&](const OrderedJson& part) {
    return keys.contains(class_key(label_text(part)));
  };
  for (const std::string& label : labels) {
    for (const char other : kSeparators) {
      const OrderedJson parts = split_cell(label, {other});
      if (parts.size() < 2 || !std::all_of(parts.begin(), parts.end(), is_label)) continue;
      refuse(
          "some cells part their labels with {}, but {} also seems to be several labels. Use one "
          "separator throughout or, if that is one label, write each cell as a JSON list",
          OrderedJson(separator).dump(), OrderedJson(label).dump());
    }
  }
}

}  // namespace

std::optional<bool> asks_for_label_sets(const Config& config) {
  if (config.objective.loss != LabelLoss::kAuto)
    return config.objective.loss == LabelLoss::kMultiLabel;
  // A class such as "a,b" in model.labels shows that such a cell is one label.
  const bool has_such_a_class = std::ranges::any_of(config.model.labels, [](const auto& label) {
    return label.find_first_of(kSeparators) != std::string::npos || is_written_as_list(label);
  });
  return has_such_a_class && !config.data.roles.contains(kLabelSetRole) ? std::optional(false)
                                                                        : std::nullopt;
}

std::optional<std::string> read_label_sets(std::span<std::vector<Row>> files,
                                           const DataConfig& config) {
  constexpr std::string_view kMark = "parted by ";
  const Roles& roles = config.roles.empty() ? config.preferred_roles : config.roles;
  const auto mark = roles.find(kLabelSetRole);
  std::optional<bool> are_sets = config.has_label_sets;
  if (!are_sets && (mark != roles.end() || !config.roles.empty())) are_sets = mark != roles.end();
  if (are_sets == false) return std::nullopt;
  LabelCells cells;
  for (std::vector<Row>& rows : files) {
    for (Row& row : rows) {
      if (row.values.contains("label")) cells.add(row);
    }
  }
  if (!are_sets && !cells.are_clearly_sets()) return std::nullopt;

  for (OrderedJson* list : cells.lists) {
    if (!list->is_array()) *list = items_of_written_list(label_text(*list));
  }
  if (are_indicator_vectors(cells.lists)) {
    for (OrderedJson* list : cells.lists) {
      OrderedJson places = OrderedJson::array();
      for (size_t i = 0; i < list->size(); ++i) {
        if (score_in(label_text((*list)[i])) == 1) places.push_back(i);
      }
      *list = places;
    }
  }
  const bool has_trained = !config.roles.empty() && mark != roles.end() && !mark->second.empty() &&
                           mark->second[0].starts_with(kMark);
  const std::string separator =
      cells.separator(has_trained ? mark->second[0].substr(kMark.size()) : "");
  if (!separator.empty()) refuse_mixed_separators(cells.texts, separator);
  for (OrderedJson* text : cells.texts) *text = split_cell(label_text(*text), separator);
  // Lists have [] for none of the labels, so beside them an empty cell is a row with no answer.
  for (OrderedJson* blank : cells.blanks)
    *blank = cells.lists.empty() ? OrderedJson::array() : OrderedJson();
  return std::string(kMark) + separator;
}

std::function<std::string(const Row&)> rarest_label_among(std::span<const std::vector<Row>> files) {
  const auto keys_of = [](const Row& row) {
    Names keys;
    for (const OrderedJson& label : member(row.values, "label"))
      keys.push_back(label.is_primitive() ? class_key(label_text(label)) : "");
    return keys;
  };
  std::map<std::string, int64_t> counts;
  for (const std::vector<Row>& rows : files) {
    for (const Row& row : rows) {
      for (const std::string& key : keys_of(row)) ++counts[key];
    }
  }
  return [keys_of, counts](const Row& row) {
    const Names keys = keys_of(row);
    if (keys.empty()) return std::string();
    return std::ranges::min(keys, {},
                            [&](const std::string& key) { return std::pair(counts.at(key), key); });
  };
}

}  // namespace tapeformer
