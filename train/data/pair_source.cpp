// Pairs, from two aligned files or from JSONL. They are held in memory.

#include <algorithm>

#include "core/check.h"
#include "train/data/documents.h"
#include "train/data/source.h"

namespace tapeformer {
namespace {

using Sides = std::vector<std::string>;  // source, target, source, target, ...

Sides read_jsonl_pairs(const Paths& files, const DataConfig& config) {
  Sides sides;
  for (const std::filesystem::path& file : files) {
    JsonLines lines(file, config.encoding);
    for (Sides pair; !(pair = lines.next({config.source_field, config.target_field},
                                         "data.source_field or data.target_field"))
                          .empty();) {
      sides.insert(sides.end(), pair.begin(), pair.end());
    }
  }
  return sides;
}

Sides read_aligned_pairs(const Paths& files, const DataConfig& config) {
  std::vector<std::string> sources = split_lines(read_text(files[0], config.encoding));
  std::vector<std::string> targets = split_lines(read_text(files[1], config.encoding));
  for (std::vector<std::string>* lines : {&sources, &targets}) {
    const size_t common = std::min(sources.size(), targets.size());
    while (lines->size() > common && is_blank(lines->back())) lines->pop_back();
  }
  if (sources.size() != targets.size()) {
    refuse("{} has {} lines, but {} has {}. Line n of one must pair with line n of the other",
           files[0].string(), sources.size(), files[1].string(), targets.size());
  }
  Sides sides;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (is_blank(sources[i]) && is_blank(targets[i])) continue;
    sides.push_back(std::move(sources[i]));
    sides.push_back(std::move(targets[i]));
  }
  return sides;
}

class PairSource : public TextRows {
 public:
  explicit PairSource(Sides sides) : sides_(std::move(sides)) {
    Alphabet alphabet;
    for (const std::string& side : sides_) {
      survey_.fingerprint =
          checksum(side, checksum(bytes_of_number(side.size()), survey_.fingerprint));
      alphabet.add(side);
    }
    survey_.units = std::ssize(sides_) / 2;
    survey_.alphabet = alphabet.text();
  }

  Tokenizer learn_bpe(int64_t end, int64_t size) const override {
    return Tokenizer::bpe(train_bpe({sides_.begin(), sides_.begin() + 2 * end}, size));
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
  if (std::ranges::all_of(files, is_jsonl))
    return std::make_shared<PairSource>(read_jsonl_pairs(files, config));
  if (paths.size() != 2 || files != paths) {
    refuse(
        "{}: objective.kind: pairs reads two aligned files, as [source.txt, target.txt], or .jsonl "
        "files",
        paths.front().string());
  }
  return std::make_shared<PairSource>(read_aligned_pairs(files, config));
}

}  // namespace tapeformer
