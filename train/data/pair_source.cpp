// Rows of a source and its target: from two aligned files, from files of rows, or from a toy.

#include <algorithm>

#include "core/check.h"
#include "train/data/pair_source.h"
#include "train/data/row_source.h"
#include "train/data/toys.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

const RowRules& pair_rules() {
  static const RowRules rules{.are_pairs = true};
  return rules;
}

Row pair_row(std::string source, std::string target, std::string place) {
  Row row{.place = std::move(place)};
  row.values["source"] = std::move(source);
  row.values["target"] = std::move(target);
  return row;
}

std::vector<std::string> lines_of(const DataFile& file, const DataConfig& config) {
  TextReader reader(file.path, config.encoding);
  std::string text;
  while (reader.read_more(text)) check_for_stop();
  return split_lines(text);
}

std::vector<Row> aligned_rows(const DataFiles& files, const DataConfig& config) {
  std::vector<std::string> sources = lines_of(files[0], config);
  std::vector<std::string> targets = lines_of(files[1], config);
  for (std::vector<std::string>* lines : {&sources, &targets}) {
    const size_t common = std::min(sources.size(), targets.size());
    while (lines->size() > common && is_blank(lines->back())) lines->pop_back();
  }
  if (sources.size() != targets.size()) {
    refuse("{} has {} lines, but {} has {}. Line n of one must pair with line n of the other",
           files[0].path.string(), sources.size(), files[1].path.string(), targets.size());
  }
  std::vector<Row> rows(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    if (is_blank(sources[i]) && is_blank(targets[i])) continue;
    rows[i] = pair_row(std::move(sources[i]), std::move(targets[i]),
                       fmt::format("{}:{}", files[0].path.filename().string(), i + 1));
  }
  return rows;
}

std::vector<Row> toy_rows(const std::string& name) {
  std::vector<std::string> sides = toy_pairs(name);
  std::vector<Row> rows;
  for (size_t i = 0; i < sides.size(); i += 2)
    rows.push_back(pair_row(std::move(sides[i]), std::move(sides[i + 1]), name));
  return rows;
}

}  // namespace

Columns pair_columns(const DataConfig& config) {
  return {{.role = "source", .key = "data.source_field", .named = {config.source_field}},
          {.role = "target", .key = "data.target_field", .named = {config.target_field}}};
}

std::shared_ptr<Source> open_pairs(const Paths& paths, const Paths& files,
                                   const DataConfig& config) {
  if (is_toy(paths[0]))
    return std::make_shared<RowSource>(toy_rows(paths[0]), paths[0], config, pair_rules());
  const DataFiles known = identify_rows(files, config);
  if (paths.size() == 2 && files == paths && std::ranges::none_of(known, &DataFile::holds_rows)) {
    return std::make_shared<RowSource>(aligned_rows(known, config), describe(known), config,
                                       pair_rules());
  }
  if (!std::ranges::all_of(known, &DataFile::holds_rows)) {
    refuse(
        "{}: objective.kind: pairs reads two aligned files, as [source.txt, target.txt], or "
        ".jsonl, .json, .csv or .tsv files. Set data.format if their names do not say which",
        paths.front().string());
  }
  return std::make_shared<RowSource>(
      known, config,
      [&](const DataFile& file) { return stream_rows(file, config, pair_columns(config)); },
      pair_rules());
}

}  // namespace tapeformer
