#include "train/tasks/partners.h"

#include <algorithm>

#include "train/data/records.h"
#include "train/io/progress.h"
#include "train/tasks/labels.h"
#include "train/tasks/row_task.h"

namespace tapeformer {
namespace {

// One text, or a list of them, which a table's cell holds as JSON.
Names texts_in(const Row& row, const char* role) {
  OrderedJson value = member(row.values, role);
  const std::string cell = value.is_string() ? value.get<std::string>() : "";
  if (cell.starts_with("['") && cell.ends_with("']"))
    refuse("the {} is a list as Python prints one. Write it as JSON, or a column for each", role);
  if (cell == "[]" || (cell.starts_with("[\"") && cell.ends_with("\"]")))
    value = parse_ordered_json(cell, row.place);
  Names texts;
  for (const OrderedJson& item : value) {
    if (item.is_structured()) refuse("the {} must be a text, or a list of texts", role);
    if (!item.is_null()) texts.push_back(item.is_string() ? item.get<std::string>() : item.dump());
  }
  return texts;
}

Columns columns_of_pairs(const DataConfig& config) {
  Column pair = pair_column(config, Column::kRequiredOrLast);
  pair.usual.push_back({"pos", "positives", "positive_passage", "answer"});
  Column score = label_column(config, Column::kOptional);
  score.usual.push_back({"sim", "similar", "is_similar", "relatedness", "relevant", "is_relevant",
                         "match", "is_match", "duplicate", "is_paraphrase", "cosine", "rating",
                         "scores", "value"});
  const Column negative{.role = "negative",
                        .key = "data.negative_field",
                        .named = names_in(config.negative_field),
                        .usual = {{"negative", "negatives", "hard_negative", "hard_negatives",
                                   "neg", "hard_neg", "negative_passage", "negative_passages"}},
                        .need = Column::kOptional,
                        .gathers = true};
  return {text_column(config), pair, score, negative};
}

// Its role is not "label", which is a pair's score.
Column class_column(const DataConfig& config) {
  Column column = label_column(config, Column::kRequiredOrLast);
  column.role = "class";
  column.usual = {{"label", "labels"},
                  {"class", "category", "intent", "topic", "label_text", "group", "cluster"}};
  return column;
}

// Whether a file has a class for each text, and no second text. A file of the other form than the
// model's training files is read by its own names.
bool has_classes(const DataFile& file, const DataConfig& config) {
  if (config.pair_field && config.pair_field != "none") return false;
  if (config.pair_field || !file.holds_rows() || !is_regular_file(file.path))
    return config.pair_field || config.roles.contains("class");
  Columns columns = columns_of_pairs(config);
  const Column classes = class_column(config);
  const Names present =
      columns_of(file, config, names_to_look_for({columns[0], columns[1], classes}, config.roles));
  const auto has_one_of = [&](const Names& names) {
    return std::ranges::find_first_of(present, names, same_name) != present.end();
  };
  for (const char* role : {"pair", "class"}) {
    if (config.roles.contains(role) && has_one_of(config.roles.at(role)))
      return role == classes.role;
  }
  if (!has_one_of(names_to_look_for({classes}, {}))) return false;
  columns[1].need = Column::kOptional;
  ColumnChoice choice = choose_columns(present, {columns[0], columns[1]}, {}, file.path.string());
  if (choice.roles.contains("pair")) return false;
  // Beside a text such as sentence1 or query, any further column may be the second text.
  const bool is_a_first_text = has_one_of(columns[0].usual[0]) || !columns[0].named.empty();
  std::erase_if(choice.unused, is_bookkeeping);
  return choice.unused.size() == 1 || !is_a_first_text;
}

std::string class_of_row(const Row& row) {
  if (!row.values.contains("class")) return "";
  if (row.values["class"].is_structured() && row.values["class"].size() != 1)
    row.reject("an embedder takes one class for each text");
  return class_key(label_text(row.values["class"]));
}

// Each text's partner is the next of its class. One that is alone in a validation split takes a
// training row, as those come before it.
std::vector<Partners> partners_by_class(const Split& split) {
  const std::span<const Row> rows = RowSource::of({split.name, split.source, 0, split.end});
  LabelColumn column("class");
  for (const Row& row : rows) column.add(row.values["class"], row.place);
  std::map<std::string, std::vector<int64_t>> members;
  for (const std::string& name : column.classes({})) members[class_key(name)] = {};
  for (int64_t i = 0; i < split.end; ++i) {
    if (const auto found = members.find(class_of_row(rows[i])); found != members.end())
      found->second.push_back(i);
  }
  std::vector<Partners> result;
  for (int64_t i = split.begin; i < split.end; ++i) {
    const auto found = members.find(class_of_row(rows[i]));
    if (found == members.end() || found->second.size() < 2) continue;
    const std::vector<int64_t>& all = found->second;
    auto partner = std::ranges::upper_bound(all, i);
    if (partner == all.end()) partner = std::ranges::lower_bound(all, split.begin);
    if (*partner == i) --partner;
    result.push_back({.row = i - split.begin,
                      .texts = {rows[i].text("text"), rows[*partner].text("text")},
                      .class_key = found->first});
  }
  if (const int64_t lost = split.end - split.begin - std::ssize(result); lost > 0) {
    note(fmt::format("left out {} of {} with no class, or no other text in its class",
                     counted(lost, "row"), split.name));
  }
  return result;
}

class FreshPartners : public Dataset {
 public:
  explicit FreshPartners(std::unique_ptr<Dataset> data) : data_(std::move(data)) {
    const std::vector<double> classes = first_values(*data_, "class");
    for (int64_t i = 0; i < std::ssize(classes); ++i) members_[classes[i]].push_back(i);
  }

  int64_t size() const override { return data_->size(); }
  Example at(int64_t index) const override { return data_->at(index); }
  int64_t length(int64_t index) const override { return data_->length(index); }
  std::vector<Example> draw(uint64_t seed, int64_t step, int64_t batch_size) const override {
    return data_->draw(seed, step, batch_size);
  }

  Example drawn(int64_t index, Random random) const override {
    Example example = at(index);
    const std::vector<int64_t>& all = members_.at(example.value("class"));
    if (all.size() < 2) return example;
    const int64_t other = all[random.below(std::ssize(all) - 1)];
    const Example partner = at(other == index ? all.back() : other);
    example.others[0].tokens = partner.tokens;
    example.others[0].targets = partner.targets;
    example.others[0].types = partner.types;
    return example;
  }

 private:
  std::unique_ptr<Dataset> data_;
  std::map<double, std::vector<int64_t>> members_;
};

}  // namespace

std::shared_ptr<Source> open_partners(const Paths& /*paths*/, const Paths& files,
                                      const DataConfig& config) {
  const auto read = [&](const DataFile& file) {
    const bool by_class = has_classes(file, config);
    DataConfig own = config;
    if (by_class != config.roles.contains("class")) own.roles.clear();
    return stream_rows(
        file, own,
        by_class ? Columns{text_column(config), class_column(config)} : columns_of_pairs(config));
  };
  return std::make_shared<RowSource>(identify_rows(files, config), config, read,
                                     RowRules{.class_of = class_of_row,
                                              .ignored_in_copies = {"label", "negative", "class"},
                                              .keeps_queries_whole = true});
}

std::vector<Partners> partners_in(const Split& split) {
  if (split.source->roles().contains("class")) return partners_by_class(split);
  const bool has_scores = std::ranges::any_of(
      RowSource::of(split), [](const Row& row) { return row.values.contains("label"); });
  std::vector<Partners> result;
  int64_t unscored = 0;
  for_rows(split, [&](const Row& row, int64_t number) {
    const std::string label = row.values.contains("label") ? label_text(row.values["label"]) : "";
    const std::optional<double> score = score_in(label);
    if (has_scores && !score) {
      if (!may_mean_no_label(label))
        refuse(
            "a pair's score must be a number, and this is {}. To take every pair as belonging "
            "together, set data.label_field to none",
            list_of_names({label}));
      ++unscored;
      return;
    }
    const Names negatives = texts_in(row, "negative");
    for (const std::string& partner : texts_in(row, "pair")) {
      Names& texts =
          result.emplace_back(Partners{number, {row.text("text"), partner}, score}).texts;
      texts.insert(texts.end(), negatives.begin(), negatives.end());
    }
  });
  if (unscored > 0)
    note(fmt::format("left out {} of {} with no score", counted(unscored, "row"), split.name));
  return result;
}

std::unique_ptr<Dataset> with_fresh_partners(std::unique_ptr<Dataset> examples) {
  return std::make_unique<FreshPartners>(std::move(examples));
}

}  // namespace tapeformer
