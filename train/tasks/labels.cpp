#include "train/tasks/labels.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "train/data/records.h"
#include "train/data/rows.h"
#include "train/io/progress.h"
#include "train/tokenizers/unicode.h"

namespace tapeformer {
namespace {

std::string unpadded(std::string_view text) {
  return std::string(without_trailing_space(without_leading_space(text)));
}

bool is_whole(double number) { return number == std::floor(number); }

Names parts_of(const std::string& label, char separator) {
  Names parts;
  for (size_t begin = 0; begin <= label.size();) {
    const size_t end = std::min(label.size(), label.find(separator, begin));
    if (std::string part = class_key(label.substr(begin, end - begin)); !part.empty())
      parts.push_back(std::move(part));
    begin = end + 1;
  }
  return parts;
}

bool has_classes_given(const Request& config) {
  return config.sets("model.labels") && !config.model.labels.empty();
}

}  // namespace

std::string label_text(const OrderedJson& value) {
  if (value.is_array() && value.size() == 1 && value[0].is_primitive()) return label_text(value[0]);
  if (value.is_structured())
    refuse("a label is one name or one number, and not a JSON {}{}", value.type_name(),
           value.is_array() ? ". For several in a row, set objective.loss to multi_label" : "");
  std::string text = unpadded(value.is_string() ? value.get<std::string>() : value.dump());
  if (text.ends_with(".0") && number_in_text(text)) text.resize(text.size() - 2);
  return text;
}

std::string class_key(const std::string& label) {
  std::string key = comparable(label);
  if (key.size() > 3 && key.ends_with('.') && !key.ends_with("..")) key.pop_back();
  return key;
}

std::optional<double> score_in(const std::string& label) {
  if (const std::optional<double> number = number_in_text(label)) return number;
  const std::string word = case_folded(label);
  if (word == "true" || word == "false") return word == "true" ? 1 : 0;
  // A decimal comma, unless it could part thousands, as in 1,250.
  const size_t comma = label.find(',');
  if (comma == std::string::npos || (comma + 4 == label.size() && !label.starts_with("0,")))
    return std::nullopt;
  return number_in_text(std::string(label).replace(comma, 1, "."));
}

bool is_written_as_list(const std::string& label) {
  return label.starts_with('[') && label.ends_with(']') &&
         (label.size() == 2 || label.find_first_of("\"',0123456789") != std::string::npos);
}

bool may_mean_no_label(const std::string& label) {
  static const std::set<std::string> marks = {
      "",          "n/a",   "n.a.",    "#n/a",    "<na>",   "nan",   "null",  "\\n",
      "na",        "none",  "-",       "--",      "?",      "-1",    "-100",  "unlabelled",
      "unlabeled", "#ref!", "#value!", "#div/0!", "#name?", "#num!", "#null!"};
  return marks.contains(comparable(label));
}

void LabelColumn::add(const OrderedJson& value, const std::string& place) {
  Spelling& spelling = spellings_[label_text(value)];
  if (spelling.count++ == 0) spelling.place = place;
  has_floats_ |= value.is_number_float();
}

bool LabelColumn::is_named(std::initializer_list<std::string_view> words) const {
  const Names own = words_of_name(name_);
  return std::ranges::find_first_of(own, words) != own.end();
}

bool LabelColumn::holds_scores(const Request& config) const {
  if (config.objective.loss != LabelLoss::kAuto)
    return config.objective.loss != LabelLoss::kCrossEntropy;
  if (has_classes_given(config)) return config.model.labels.size() == 1;
  const LabelIndex known(config);
  int64_t numbers = 0, others = 0, values = 0;
  bool has_fraction = false, are_known = config.model.labels.size() > 1;
  const std::string* with_comma = nullptr;
  const std::string* dressed = nullptr;  // such as 40% or $1,200
  for (const auto& [label, spelling] : spellings_) {
    const std::optional<double> score = score_in(label);
    if (!score && may_mean_no_label(label)) continue;
    const bool is_number = score && std::isalpha(static_cast<uint8_t>(label[0])) == 0;
    if (!score && label.find_first_not_of("0123456789.,-% $€£") == std::string::npos)
      dressed = &label;
    (is_number ? numbers : others) += spelling.count;
    values += is_number && label != "-1" ? 1 : 0;
    has_fraction |= is_number && !is_whole(*score);
    are_known &= known.find(label).has_value();
    if (is_number && !number_in_text(label)) with_comma = &label;
  }
  const bool of_scores = is_named({"score", "scores", "similarity", "relevance", "relatedness",
                                   "rating", "stars", "price", "amount"});
  if (dressed != nullptr && of_scores) {
    refuse(
        "{}: the score \"{}\" is not a plain number. Write it as one or, for classes, set "
        "objective.loss to cross_entropy",
        spellings_.at(*dressed).place, *dressed);
  }
  if (numbers <= others) return false;
  if (with_comma != nullptr && !of_scores) {
    refuse(
        "{}: \"{}\" could be a decimal number or several labels. If it is a number, set "
        "objective.loss to squared_error, and otherwise to multi_label",
        spellings_.at(*with_comma).place, *with_comma);
  }
  if (config.model.labels.size() == 1) return others == 0;
  if (of_scores && (has_fraction || values > 2)) return true;
  if (is_named({"class", "category", "intent", "topic", "type", "kind", "code", "id", "tag"}))
    return false;
  if (has_fraction) return true;
  if (others > 0 || values <= 2 || are_known ||
      is_named({"label", "labels", "target", "sentiment", "polarity", "stance", "emotion"}))
    return false;
  if (has_floats_) return true;
  refuse(
      "the labels in the column {} are whole numbers, which could be classes or scores. Set "
      "objective.loss to cross_entropy for classes, or to squared_error for scores",
      list_of_names({name_}));
}

// Among class ids it marks a row with no label. Beside 1 alone, or other negatives, it is a class.
bool LabelColumn::minus_one_is_no_label() const {
  bool has_zero = false, has_more = false;
  for (const auto& [label, spelling] : spellings_) {
    if (may_mean_no_label(label)) continue;
    const double number = number_in_text(label).value_or(2);
    if (number < 0) return false;
    has_zero |= number == 0;
    has_more |= number > 1;
  }
  if (has_more || !has_zero) return has_more;
  if (is_named({"sentiment", "polarity", "stance"})) return false;
  refuse(
      "{}: the label -1 could be a class, or mark a row with no label. Set model.labels to "
      "[-1, 0, 1] or to [0, 1]",
      spellings_.at("-1").place);
}

bool LabelColumn::is_no_label(const std::string& label) const {
  if (!may_mean_no_label(label)) return false;
  if (label == "-1") return minus_one_is_no_label();
  const auto others_are = [&](const auto& test) {
    return std::ranges::all_of(spellings_, [&](const auto& entry) {
      return may_mean_no_label(entry.first) || test(entry.first);
    });
  };
  const auto is_number = [](const std::string& other) { return score_in(other).has_value(); };
  const auto is_code = [](const std::string& other) {
    return other.size() <= 5 &&
           std::ranges::all_of(other, [](uint8_t c) { return std::isupper(c); });
  };
  // "none" is a class beside other words, NA beside EU and APAC, and - beside +.
  if (comparable(label) == "none") return others_are(is_number);
  if (label == "NA")
    return !others_are(is_code) || spellings_.contains("YES") || spellings_.contains("TRUE");
  return !label.starts_with('-') || !spellings_.contains("+");
}

std::vector<std::string> LabelColumn::classes(const Names& known) const {
  std::map<std::string, std::string> commonest;  // spelling, by its key
  for (const auto& [label, spelling] : spellings_) {
    if (may_mean_no_label(label) && std::ranges::count(known, label) == 0 && is_no_label(label))
      continue;
    std::string& best = commonest.try_emplace(class_key(label), label).first->second;
    if (spelling.count > spellings_.at(best).count) best = label;
  }
  Names result;
  for (const auto& [form, label] : commonest) result.push_back(label);
  std::ranges::sort(result, {}, [](const std::string& label) {
    return std::pair(number_in_text(label).value_or(INFINITY), std::string_view(label));
  });
  return result;
}

// "billing,login" is two labels if its parts are classes themselves, or turn up in other
// combinations and places. "Cards, debit or credit" is one.
std::optional<LabelColumn::Combination> LabelColumn::combination() const {
  Names classes;
  std::set<std::string> whole;
  for (const auto& [label, spelling] : spellings_) {
    if (!may_mean_no_label(label) && whole.insert(class_key(label)).second)
      classes.push_back(label);
  }
  for (const char separator : std::string_view(",;|\n/+& ")) {
    std::map<std::string, std::multiset<size_t>> places;  // of each part, in all the labels
    for (const std::string& label : classes) {
      const Names parts = parts_of(label, separator);
      for (size_t i = 0; i < parts.size(); ++i) places[parts[i]].insert(i);
    }
    const bool parts_lists = std::string_view(",;|\n").find(separator) != std::string::npos;
    const auto stands_alone = [&](const std::string& part) { return whole.contains(part); };
    const auto recurs = [&](const std::string& part) { return places[part].size() > 1; };
    const auto moves = [&](const std::string& part) {
      return *places[part].begin() != *places[part].rbegin();
    };
    for (const std::string& label : classes) {
      const Names parts = parts_of(label, separator);
      if (parts.size() > 1 && (std::ranges::all_of(parts, stands_alone) ||
                               (parts_lists && std::ranges::all_of(parts, recurs) &&
                                std::ranges::any_of(parts, moves))))
        return Combination{label, separator};
    }
  }
  return std::nullopt;
}

void LabelColumn::refuse_combinations(const Names& classes) const {
  const auto written = std::ranges::find_if(classes, is_written_as_list);
  const std::optional<Combination> found =
      written != classes.end() ? Combination{*written, ','} : combination();
  if (!found) return;
  refuse(
      "{}: {} is a list of several labels. To learn those, set objective.loss to multi_label. If "
      "it is one class, "
      "list the classes in model.labels",
      spellings_.at(found->label).place, list_of_names({found->label}));
}

void LabelColumn::choose_classes(Request& config, bool has_such_a_head) const {
  Names& labels = config.model.labels;
  if (has_classes_given(config)) {
    config.data.roles.erase(kClassNameRole);
    return;
  }
  if (!has_such_a_head) labels.clear();
  std::set<std::string> names;
  std::erase_if(labels,
                [&](const std::string& label) { return !names.insert(class_key(label)).second; });
  const Names found = classes(labels);
  const LabelIndex index(config);
  Names fresh;
  bool shares_a_class = false;
  for (const std::string& label : found) {
    // Numbers stand for a model's own classes only if there are as many.
    const bool is_known =
        names.contains(class_key(label)) || (found.size() == labels.size() && index.find(label));
    shares_a_class |= is_known && label != "O";  // which every tagger has
    if (!is_known) fresh.push_back(label);
  }
  if (fresh.empty() && !labels.empty()) return;
  if (config.objective.loss != LabelLoss::kMultiLabel) refuse_combinations(found);
  if (!labels.empty() && (shares_a_class || found.size() == 1)) {
    note(fmt::format("the model keeps its classes, and gains {}", first_few(fresh)));
    labels.insert(labels.end(), fresh.begin(), fresh.end());
    return;
  }
  if (!labels.empty()) {
    note(fmt::format("the data has none of the model's classes ({}), so it gets a new head",
                     first_few(labels)));
  }
  labels = found;
  config.data.roles[kClassNameRole] = {name_};
}

LabelIndex::LabelIndex(const Config& config)
    : labels_(config.model.labels),
      takes_numbers_(!labels_.empty() && !number_in_text(labels_[0]) &&
                     !config.data.roles.contains(kClassNameRole)) {
  for (int32_t i = 0; i < std::ssize(labels_); ++i) {
    exact_.emplace(labels_[i], i);
    alike_.emplace(class_key(labels_[i]), i);
  }
}

std::optional<int32_t> LabelIndex::find(const std::string& label) const {
  if (const auto found = exact_.find(label); found != exact_.end()) return found->second;
  if (const auto found = alike_.find(class_key(label)); found != alike_.end()) return found->second;
  const double number = number_in_text(label).value_or(-1);
  if (!takes_numbers_ || number < 0 || number >= static_cast<double>(labels_.size()) ||
      !is_whole(number))
    return std::nullopt;
  return static_cast<int32_t>(number);
}

int32_t LabelIndex::at(const std::string& label) const {
  if (const std::optional<int32_t> index = find(label)) return *index;
  refuse("the label \"{}\" is not among the model's: {}{}", label, first_few(labels_),
         number_in_text(label) && !number_in_text(labels_.at(0))
             ? ". It was trained on their names, so write those"
             : "");
}

}  // namespace tapeformer
