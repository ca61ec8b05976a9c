#include "train/data/columns.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "train/data/records.h"

namespace tapeformer {
namespace {

bool is_among(const std::string& name, const Names& names) {
  return std::ranges::any_of(names,
                             [&](const std::string& other) { return same_name(name, other); });
}

class Chooser {
 public:
  Chooser(const Names& present, const Columns& columns, const Roles& trained,
          const std::string& place, const KeepLabels& keep_labels)
      : present_(present),
        columns_(columns),
        trained_(trained),
        place_(place),
        keep_labels_(keep_labels) {
    choice_.unused = present;
  }

  // The surer a sign is, the earlier it is used.
  ColumnChoice choose() && {
    for (const auto step : {&Chooser::take_named, &Chooser::take_trained, &Chooser::take_usual,
                            &Chooser::take_last, &Chooser::take_answer}) {
      for (const Column& column : columns_) {
        if (!settled_.contains(column.role)) (this->*step)(column);
      }
    }
    Names layout;
    for (const Column& column : columns_) {
      const auto found = choice_.roles.find(column.role);
      if (found == choice_.roles.end() && is_required(column)) refuse_missing(column);
      if (found == choice_.roles.end() || column.need == Column::kOptional) continue;
      layout.push_back(column.role);
      if (taken_last_ == column.role)
        layout.back() += " from " + list_of_names({case_folded(found->second.front())});
    }
    choice_.layout = fmt::format("{}", fmt::join(layout, ", "));
    std::erase(choice_.unused, "");
    return std::move(choice_);
  }

 private:
  void take_named(const Column& column) {
    if (column.named.empty()) return;
    const Names found = find_all(column.named);
    const bool may_lack = column.need == Column::kOptional && !trained_.empty();
    if (found.empty() && !may_lack && column.named != Names{"none"}) refuse_missing(column);
    take(column, found);
    settled_.insert(column.role);
  }

  // A file that has some of the training files' columns must have them all. Only one with none of
  // them, such as a public test set, is read by its own names.
  void take_trained(const Column& column) {
    if (trained_.empty() || column.gathers) return;
    const auto before = trained_.find(column.role);
    if (before == trained_.end()) {
      if (column.need == Column::kAsTrained) settled_.insert(column.role);
      return;
    }
    take(column, find_all(before->second));
    settled_.insert(column.role);
    if (choice_.roles.contains(column.role)) return;
    const bool has_some = std::ranges::any_of(columns_, [&](const Column& other) {
      return other.need != Column::kOptional && trained_.contains(other.role) &&
             !find_all(trained_.at(other.role)).empty();
    });
    if (column.need == Column::kOptional || !has_some) settled_.erase(column.role);
  }

  void take_usual(const Column& column) {
    for (const Names& names : column.usual) {
      const Names found = unused_among(names, column.gathers);
      if (found.size() > 1 && !column.gathers) refuse_rivals(column, found);
      if (!found.empty()) return take(column, found);
    }
  }

  void take_last(const Column& column) {
    if (column.need != Column::kRequiredOrLast || choice_.roles.contains(column.role) ||
        !trained_.empty())
      return;
    Names left = choice_.unused;
    std::erase_if(left, is_bookkeeping);
    const LabelCandidates found = left.size() > 1 && column.repeats && keep_labels_
                                      ? keep_labels_(left)
                                      : LabelCandidates{left};
    if (found.names.size() != 1 && !(found.are_flags && column.takes_flags)) return;
    take(column, found.names);
    taken_last_ = column.role;
  }

  void take_answer(const Column& column) {
    const Column& first = columns_.front();
    Names found = unused_among(column.after_question, false);
    if (found.empty() || !choice_.roles.contains(first.role)) return;
    const std::string& first_name = choice_.roles[first.role].front();
    if (!is_among(first_name, {"query", "question", "prompt", "claim"})) {
      // Then a column called "text" could as well be the first.
      for (const std::string& name : found) {
        if (!settled_.contains(first.role) && is_among(name, first.usual.back()))
          refuse_rivals(first, {first_name, name});
      }
      return;
    }
    if (choice_.roles.contains(column.role)) {
      const std::string& taken = choice_.roles[column.role].front();
      if (same_name(taken, column.usual.front().front())) return;  // the role's own name
      found.push_back(taken);
    }
    if (found.size() > 1) refuse_rivals(column, found);
    take(column, found);
  }

  void take(const Column& column, const Names& names) {
    if (!names.empty()) choice_.roles[column.role] = names;
    for (const std::string& name : names) std::erase(choice_.unused, name);
  }

  // The file's spelling of each of these, or nothing if it lacks one.
  Names find_all(const Names& names) const {
    Names found;
    for (const std::string& name : names) {
      auto place = std::ranges::find(present_, name);
      if (place == present_.end())
        place = std::ranges::find_if(present_, [&](auto& other) { return same_name(name, other); });
      if (place == present_.end()) return {};
      found.push_back(*place);
    }
    return found;
  }

  Names unused_among(const Names& names, bool may_be_numbered) const {
    Names found;
    for (const std::string& name : choice_.unused) {
      const std::string stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
      if (is_among(may_be_numbered ? stem : name, names)) found.push_back(name);
    }
    return found;
  }

  bool is_required(const Column& column) const {
    if (column.need == Column::kAsTrained) return trained_.contains(column.role);
    return column.need != Column::kOptional;
  }

  [[noreturn]] void refuse_missing(const Column& column) const {
    const std::string start =
        fmt::format("{} has no column for the {}: it has {}", place_, column.role,
                    present_.empty() ? "only a text in each row" : list_of_names(present_));
    if (present_.empty() && trained_.empty())
      refuse("{}. If it is a table or JSON, set data.format to csv, tsv or json", start);
    if (column.named.empty() && trained_.contains(column.role)) {
      refuse("{}, and the model was trained with {}. Rename its column, or name it in {}", start,
             list_of_names(trained_.at(column.role)), column.key);
    }
    Names examples = column.named;
    for (size_t i = 0; column.named.empty() && i < column.usual.size(); ++i)
      examples.push_back(column.usual[i].front());
    refuse("{}, and not {}{}. Name the column{} in {}, or add a header row if there is none", start,
           list_of_names(examples), column.named.empty() ? " or the like" : "",
           column.takes_flags ? ", or one for each label," : "", column.key);
  }

  [[noreturn]] void refuse_rivals(const Column& column, const Names& names) const {
    refuse("{}: the {} could be in any of the columns {}. {}", place_, column.role,
           list_of_names(names),
           column.key.empty() ? "Keep one of them" : "Name the right one in " + column.key);
  }

  const Names& present_;
  const Columns& columns_;
  const Roles& trained_;
  const std::string& place_;
  const KeepLabels& keep_labels_;
  ColumnChoice choice_;
  std::set<std::string> settled_;  // the roles that no search may fill
  std::string taken_last_;         // the role that got the only column left
};

}  // namespace

bool is_bookkeeping(const std::string& name) {
  static const std::set<std::string> kinds = {"id",   "idx",  "index",     "uid",      "uuid",
                                              "guid", "key",  "no",        "nr",       "number",
                                              "date", "time", "timestamp", "datetime", "at",
                                              "url",  "link", "created",   "updated",  "split"};
  static const std::set<std::string> classes = {"label", "class", "category", "intent", "topic"};
  const Names words = words_of_name(name);
  if (words.empty()) return true;
  if (classes.contains(words.front())) return false;
  return kinds.contains(words.back()) || words.front() == "unnamed" || words.front() == "index" ||
         words.front() == "date";
}

ColumnChoice choose_columns(const Names& present, const Columns& columns, const Roles& trained,
                            const std::string& place, const KeepLabels& keep_labels) {
  return Chooser(present, columns, trained, place, keep_labels).choose();
}

std::string ColumnChoice::text() const {
  Names parts;
  for (const auto& [role, names] : roles)
    parts.push_back(fmt::format("{} from {}", role, list_of_names(names)));
  return fmt::format("{}{}", fmt::join(parts, ", "),
                     unused.empty() ? "" : fmt::format(" (unused: {})", list_of_names(unused)));
}

Columns preferring(const Roles& roles, const Names& present, Columns columns) {
  const auto is_free = [&](const std::string& name) {
    return is_among(name, present) && std::ranges::none_of(columns, [&](const Column& other) {
             return is_among(name, other.named);
           });
  };
  for (Column& column : columns) {
    const auto before = roles.find(column.role);
    if (column.named.empty() && !column.gathers && before != roles.end() &&
        std::ranges::all_of(before->second, is_free))
      column.named = before->second;
  }
  return columns;
}

Names names_to_look_for(const Columns& columns, const Roles& trained) {
  std::set<std::string> all;
  for (const Column& column : columns) {
    all.insert(column.named.begin(), column.named.end());
    if (!column.named.empty()) continue;
    for (const Names& names : column.usual) all.insert(names.begin(), names.end());
  }
  for (const auto& [role, names] : trained) all.insert(names.begin(), names.end());
  return {all.begin(), all.end()};
}

Names words_of_name(std::string_view name) {
  Names words;
  uint8_t last = ' ';
  const auto is_letter = [](uint8_t byte) { return byte >= 0x80 || std::isalnum(byte) != 0; };
  for (const uint8_t byte : name) {
    if (is_letter(byte)) {
      if (!is_letter(last) || (std::islower(last) != 0 && std::isupper(byte) != 0))
        words.emplace_back();
      words.back() += static_cast<char>(std::tolower(byte));
    }
    last = byte;
  }
  return words;
}

}  // namespace tapeformer
