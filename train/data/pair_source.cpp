// Pairs, from two aligned files or from files of rows. They are held in memory.

#include <algorithm>

#include "core/check.h"
#include "train/data/records.h"
#include "train/data/source.h"
#include "train/data/toys.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

using Sides = std::vector<std::string>;  // source, target, source, target, ...

// A side that is null, or an empty cell, is missing. An empty string in JSON is a text.
Sides read_pairs_in_rows(const DataFiles& files, const DataConfig& config, Tally& tally) {
  const Fields fields{{config.source_field, config.target_field},
                      "data.source_field or data.target_field"};
  Sides sides;
  for (const DataFile& file : files) {
    const size_t before = sides.size();
    for (Records rows(file, config, fields); rows.next();) {
      std::optional<std::string> source = rows.text(0), target = rows.text(1);
      if (source && target) {
        sides.push_back(std::move(*source));
        sides.push_back(std::move(*target));
      } else {
        ++tally.rows_left_out;
      }
    }
    if (sides.size() == before) ++tally.empty_files;
  }
  return sides;
}

std::vector<std::string> lines_of(const DataFile& file, const DataConfig& config) {
  TextReader reader(file.path, config.encoding, config.as_format_1);
  std::string text;
  while (reader.read_more(text)) check_for_stop();
  return split_lines(text);
}

Sides read_aligned_pairs(const DataFiles& files, const DataConfig& config, Tally& tally) {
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
  Sides sides;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (is_blank(sources[i]) && is_blank(targets[i])) {
      ++tally.rows_left_out;
      continue;
    }
    sides.push_back(std::move(sources[i]));
    sides.push_back(std::move(targets[i]));
  }
  return sides;
}

class PairSource : public TextRows {
 public:
  PairSource(Sides sides, const Tally& counted, const std::string& origin)
      : sides_(std::move(sides)) {
    Tally& tally = survey_.tally = counted;
    int64_t characters = 0;
    Alphabet alphabet;
    for (const std::string& side : sides_) {
      survey_.fingerprint =
          checksum(side, checksum(bytes_of_number(side.size()), survey_.fingerprint));
      alphabet.add(side);
      characters += std::ranges::count_if(side, starts_character);
      check_for_stop();
    }
    survey_.units = tally.rows = std::ssize(sides_) / 2;
    survey_.alphabet = alphabet.text();
    description_ = origin + ", " + tally.text(characters);
  }

  Tokenizer learn_bpe(int64_t end, int64_t size) const override {
    return Tokenizer::bpe(train_bpe({sides_.begin(), sides_.begin() + 2 * end}, size));
  }

  void visit_texts(const Tokenizer::VisitText& visit) const override {
    for (const std::string& side : sides_) visit(side);
  }

  std::span<const std::string> row(int64_t index) const override {
    return std::span(sides_).subspan(2 * index, 2);
  }

 private:
  Sides sides_;
};

}  // namespace

std::shared_ptr<Source> open_pairs(const Paths& paths, const Paths& files,
                                   const DataConfig& config) {
  if (is_toy(paths[0])) return std::make_shared<PairSource>(toy_pairs(paths[0]), Tally(), paths[0]);
  DataConfig for_pairs = config;
  for_pairs.text_field.clear();  // which would make rows of every file
  const DataFiles known = identify(files, for_pairs);
  const bool are_aligned =
      paths.size() == 2 && files == paths && std::ranges::none_of(known, &DataFile::holds_rows);
  if (!are_aligned && !std::ranges::all_of(known, &DataFile::holds_rows)) {
    refuse(
        "{}: objective.kind: pairs reads two aligned files, as [source.txt, target.txt], or "
        ".jsonl, "
        ".json, .csv or .tsv files. Set data.format if their names do not say which",
        paths.front().string());
  }
  Tally tally;
  Sides sides = (are_aligned ? read_aligned_pairs : read_pairs_in_rows)(known, config, tally);
  return std::make_shared<PairSource>(std::move(sides), tally, describe(known));
}

}  // namespace tapeformer
