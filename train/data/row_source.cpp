#include "train/data/row_source.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>
#include <unordered_set>

#include "train/io/files.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

template <typename Visit>
void for_texts(const OrderedJson& value, const Visit& visit) {
  if (value.is_string()) visit(value.get_ref<const std::string&>());
  for (auto part = value.begin(); value.is_structured() && part != value.end(); ++part)
    for_texts(*part, visit);
}

void append_comparable(const OrderedJson& value, std::string& text) {
  if (value.is_primitive())
    text += (value.is_string() ? comparable(value.get<std::string>()) : value.dump()) + '\n';
  for (auto part = value.begin(); value.is_structured() && part != value.end(); ++part)
    append_comparable(*part, text);
}

std::string identity_of(const Row& row, const RowRules& rules) {
  std::string text;
  const Names& only = rules.only_in_copies;
  const bool takes_all = only.empty() || !row.values.contains(only.front());
  for (const auto& entry : row.values.items()) {
    if (!takes_all && std::ranges::count(only, entry.key()) == 0) continue;
    if (std::ranges::count(rules.ignored_in_copies, entry.key()) == 0)
      append_comparable(entry.value(), text);
  }
  return text;
}

bool has_queries(const Roles& roles) {
  if (!roles.contains("text") || !roles.contains("pair") || !roles.contains("label")) return false;
  const Names words = words_of_name(roles.at("text").front());
  return std::ranges::count(words, "query") > 0 || words == Names{"question"};
}

uint32_t checksum_of(const Row& row, const RowRules& rules, uint32_t sum) {
  if (!rules.are_pairs) return checksum(Json(row.values).dump(), sum);
  for (const char* role : {"source", "target"}) {
    const std::string side = row.text(role);
    sum = checksum(side, checksum(bytes_of_number(side.size()), sum));
  }
  return sum;
}

}  // namespace

RowSource::RowSource(const DataFiles& files, const DataConfig& config, const Read& read,
                     const RowRules& rules) {
  std::set<std::string> choices;
  std::pair<std::string, std::string> first;  // a file's name, and its layout
  for (const DataFile& file : files) {
    const RowStream stream = read(file);
    const ColumnChoice& columns = stream.columns;
    if (!columns.roles.empty()) {
      if (choices.empty()) first = {file.path.string(), columns.layout};
      if (columns.layout != first.second) {
        refuse("{} has the {}, but {} has the {}. Give all the files the same columns", first.first,
               first.second, file.path.string(), columns.layout);
      }
      choices.insert(columns.text());
      roles_.insert(columns.roles.begin(), columns.roles.end());
    }
    for (const std::string& name : columns.unused) columns_.emplace(name, "");
    for (const auto& [role, names] : columns.roles) {
      for (const std::string& name : names) columns_[name] = role;
    }
    const size_t before = rows_.size();
    while (std::optional<Row> row = stream.next())
      add(std::move(*row), &file - files.data(), rules);
    if (rows_.size() == before) ++stats_.counts.empty_files;
  }
  roles_.insert(rules.more_roles.begin(), rules.more_roles.end());
  finish(fmt::format("{}{}{}", describe(files), choices.empty() ? "" : ", ",
                     fmt::join(choices, " or ")),
         config, rules);
}

RowSource::RowSource(std::vector<Row> rows, const std::string& origin, const DataConfig& config,
                     const RowRules& rules) {
  for (Row& row : rows) add(std::move(row), 0, rules);
  finish(origin, config, rules);
}

void RowSource::add(Row row, size_t file_number, const RowRules& rules) {
  check_for_stop();
  const auto is_missing = [&](const OrderedJson& value) {
    return value.is_null() ||
           (!rules.are_pairs && value.is_string() && is_blank(value.get<std::string>()));
  };
  const auto missing = std::find_if(row.values.begin(), row.values.end(), is_missing);
  if (row.values.empty() || missing != row.values.end()) {
    if (missing != row.values.end()) missing_roles_.insert(missing.key());
    ++stats_.counts.rows_left_out;
    return;
  }
  stats_.fingerprint = checksum_of(row, rules, stats_.fingerprint);
  const size_t stratum = rules.class_of    ? std::hash<std::string>()(rules.class_of(row))
                         : rules.are_pairs ? file_number
                                           : 0;
  const std::string identity = identity_of(row, rules);
  kinds_.push_back({stratum, std::hash<std::string>()(identity), checksum(identity)});
  rows_.push_back(std::move(row));
}

void RowSource::finish(const std::string& origin, const DataConfig& config, const RowRules& rules) {
  if (rows_.empty()) {
    refuse("there is no row to read{}: {}",
           missing_roles_.empty()
               ? ""
               : fmt::format(" that has a {}", fmt::join(missing_roles_, " and a ")),
           valid_utf8(origin));
  }
  Alphabet alphabet;
  alphabet.add(rules.more_text);
  int64_t characters = 0;
  RowSource::visit_texts([&](std::string_view text) {
    alphabet.add(text);
    characters += std::ranges::count_if(text, starts_character);
  });
  stats_.alphabet = alphabet.text();
  stats_.units = stats_.counts.rows = std::ssize(rows_);
  description_ = origin + ", " + stats_.counts.text(characters);
  if (const size_t place = description_.rfind("with no text");
      place != std::string::npos && !missing_roles_.empty()) {
    description_.replace(place, std::strlen("with no text"),
                         fmt::format("with no {}", fmt::join(missing_roles_, " or no ")));
  }

  for (RowKind& kind : kinds_)
    kind.is_learnt = std::ranges::binary_search(config.learnt_before, kind.checksum);
  std::vector<size_t> order(rows_.size());
  std::iota(order.begin(), order.end(), 0);
  if (!rules.are_pairs) order = stratified_order(kinds_);
  split(order, config, rules);
  keep(order);
}

// A few large groups cannot be shared out, so their rows are.
std::vector<bool> RowSource::hold_out(std::span<const size_t> order, const RowRules& rules) const {
  const int64_t wanted = stats_.units - training_rows_;
  if (!rules.keeps_queries_whole || !has_queries(roles_))
    return hold_out_rows(kinds_, order, wanted);
  std::vector<RowKind> grouped = kinds_;
  std::unordered_set<size_t> learnt;
  for (size_t i = 0; i < rows_.size(); ++i) {
    grouped[i].identity = std::hash<std::string>()(comparable(rows_[i].text("text")));
    if (grouped[i].is_learnt) learnt.insert(grouped[i].identity);
  }
  for (RowKind& kind : grouped) kind.is_learnt = learnt.contains(kind.identity);
  std::vector<bool> is_held = hold_out_rows(grouped, order, wanted);
  const bool suffices = 2 * std::count(is_held.begin(), is_held.end(), true) >= wanted;
  return suffices ? is_held : hold_out_rows(kinds_, order, wanted);
}

// Moves the rows that are held out to the end of `order`.
void RowSource::split(std::vector<size_t>& order, const DataConfig& config, const RowRules& rules) {
  training_rows_ = Source::validation_start(config);
  if (training_rows_ == std::ssize(rows_)) return;
  const int64_t share = stats_.units - training_rows_;
  training_rows_ =
      stats_.units - std::clamp(config.enough_validation_rows.value_or(share), share / 2, share);
  const std::vector<bool> is_held = hold_out(order, rules);
  const int64_t held = std::count(is_held.begin(), is_held.end(), true);
  if (std::ranges::all_of(kinds_, &RowKind::is_learnt)) {
    description_ += "; init_from was trained on all of them, so validation has no new row";
    return;
  }
  if (held == 0) {
    description_ += fmt::format("; with only {}, validation holds copies of training rows",
                                counted(distinct_rows(), "distinct row"));
    return;
  }
  training_rows_ = stats_.units - held;
  const auto trains = [&](size_t index) { return !is_held[index]; };
  if (std::ranges::is_partitioned(order, trains)) return;
  std::stable_partition(order.begin(), order.end(), trains);
  // The order decides the batches, so a resumed run must find the same.
  stats_.fingerprint = checksum(bytes_of(std::span(order)), stats_.fingerprint);
}

void RowSource::keep(const std::vector<size_t>& order) {
  std::vector<Row> rows;
  std::vector<RowKind> kinds;
  rows.reserve(order.size());
  kinds.reserve(order.size());
  for (const size_t index : order) {
    rows.push_back(std::move(rows_[index]));
    kinds.push_back(kinds_[index]);
  }
  rows_ = std::move(rows);
  kinds_ = std::move(kinds);
  stats_.units = std::ssize(rows_);
}

void RowSource::leave_out_copies_of(const Source& training) {
  std::unordered_set<size_t> seen;
  for (const RowKind& kind : dynamic_cast<const RowSource&>(training).kinds_)
    seen.insert(kind.identity);
  std::vector<size_t> fresh;
  for (size_t i = 0; i < rows_.size(); ++i) {
    if (!seen.contains(kinds_[i].identity) && !kinds_[i].is_learnt) fresh.push_back(i);
  }
  if (fresh.size() == rows_.size()) return;
  if (fresh.empty()) {
    description_ += "; all of them are training rows too";
    return;
  }
  description_ += fmt::format("; left out {} that training has too",
                              counted(std::ssize(rows_) - std::ssize(fresh), "row"));
  keep(fresh);
}

std::vector<uint32_t> RowSource::learnt_with(const Split& training, const DataConfig& config) {
  const std::vector<RowKind>& kinds = dynamic_cast<const RowSource&>(*training.source).kinds_;
  std::set<uint32_t> all(config.learnt_before.begin(), config.learnt_before.end());
  for (int64_t i = training.begin; i < training.end; ++i) all.insert(kinds[i].checksum);
  return {all.begin(), all.end()};
}

int64_t RowSource::distinct_rows() const {
  std::unordered_set<size_t> seen;
  for (const RowKind& kind : kinds_) seen.insert(kind.identity);
  return std::ssize(seen);
}

std::span<const Row> RowSource::of(const Split& split) {
  const auto* source = dynamic_cast<const RowSource*>(split.source.get());
  if (source == nullptr)
    refuse("this objective reads rows from files, and takes no ready-made examples");
  return std::span(source->rows_).subspan(split.begin, split.end - split.begin);
}

void RowSource::visit_texts(const Tokenizer::VisitText& visit) const {
  for (const Row& row : rows_) for_texts(row.values, [&](const std::string& text) { visit(text); });
}

Tokenizer RowSource::learn_bpe(int64_t end, int64_t size, BpePattern pattern) const {
  std::vector<std::string_view> texts;
  for (const Row& row : std::span(rows_).first(end))
    for_texts(row.values, [&](const std::string& text) { texts.emplace_back(text); });
  return Tokenizer::bpe(train_bpe(texts, size, pattern));
}

}  // namespace tapeformer
