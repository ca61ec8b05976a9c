// Files of token ids. They are read where they lie.

#include <algorithm>

#include "core/check.h"
#include "train/data/cache.h"
#include "train/data/holdout.h"
#include "train/data/id_file.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

class TokenSource : public RunningText {
 public:
  TokenSource(const Paths& paths, DataFiles files, const DataConfig& config)
      : name_(paths.front()) {
    constexpr size_t kMostOpenFiles = 128;  // a process may often have only 1,024
    const DataCache cache(paths, files, config);
    for (DataFile& file : files)
      files_.push_back(open_id_file(file, files_.size() < kMostOpenFiles));
    const auto make = [&](const DataCache::Write& write) { write(gather_stats(files).json()); };
    stats_ = CorpusStats::from_json(cache.get("ids", make).read());
    description_ = fmt::format("{}, {}", describe(files), counted(stats_.units, "token"));
    const double fraction = config.validation_fraction;
    const Documents all = documents(sources_of(paths, files, config));
    if (!config.weights.empty()) of_paths_ = ranges_of_sources(all, paths.size());
    holdout_ = Holdout(stats_.units, fraction > 0 ? choose_held_out(all, fraction) : Ranges());
    stats_.fingerprint = holdout_.fingerprint(stats_.fingerprint);
  }

  int64_t validation_start(const DataConfig& /*config*/) const override {
    return holdout_.kept_size();
  }

  std::vector<int64_t> starts_of_paths(const Split& split) const override {
    return holdout_.starts_of(of_paths_, split);
  }

  Tokenizer learn_bpe(int64_t /*end*/, int64_t /*size*/, BpePattern /*pattern*/) const override {
    refuse(
        "{} holds ids, and no text to learn a BPE from. Set data.tokenizer to the tokenizer.json "
        "that made it, or leave that key out to work from ids",
        name_);
  }

  Tokens tokens(const Split& split, const Tokenizer& tokenizer,
                const Ids& /*between*/) const override {
    if (stats_.id_bound > tokenizer.size()) {
      refuse(
          "{} has the id {}, but the tokenizer has {} tokens. Set data.tokenizer to the "
          "tokenizer.json that made it",
          name_, stats_.id_bound - 1, tokenizer.size());
    }
    Tokens tokens;
    auto file = files_.begin();
    int64_t first = 0;  // where that file starts
    for (auto [begin, end] : holdout_.places_of({split.begin, split.end})) {
      while (begin < end) {
        while (first + file->size() <= begin) first += file++->size();
        const int64_t reached = std::min(end, first + file->size());
        tokens.append(file->part(begin - first, reached - first));
        begin = reached;
      }
    }
    return tokens;
  }

 private:
  // Each file is one. None is a copy of another, since those were listed only once.
  Documents documents(const std::vector<int32_t>& sources) const {
    Documents documents;
    documents.reserve(files_.size());
    for (uint32_t i = 0; i < files_.size(); ++i)
      documents.push_back({files_[i].size(), i, sources[i]});
    return documents;
  }

  // The same ids have the same fingerprint, in whichever width they are stored.
  CorpusStats gather_stats(const DataFiles& names) const {
    constexpr int64_t kBlockIds = 1 << 18, kLargestVocabulary = 1 << 24;
    CorpusStats stats;
    uint32_t of_wide_ids = 0;
    for (size_t i = 0; i < files_.size(); ++i) {
      const PackedIds& file = files_[i];
      for (int64_t first = 0; first < file.size(); first += kBlockIds) {
        check_for_stop();
        Ids ids;
        file.read(first, std::min(file.size(), first + kBlockIds), ids);
        stats.id_bound = std::max(stats.id_bound, int64_t{std::ranges::max(ids)} + 1);
        if (stats.id_bound > kLargestVocabulary) {
          refuse(
              "{}, read as {}, has an id that is negative or over {}. Set data.format to the "
              "width of its ids: ids16, ids32 or ids64",
              names[i].path.string(), names[i].format, with_commas(kLargestVocabulary));
        }
        std::string narrow;
        Tokens::pack(ids, 2, narrow);
        stats.fingerprint = checksum(narrow, stats.fingerprint);
        if (file.width > 2) of_wide_ids = checksum(bytes_of(std::span(ids)), of_wide_ids);
      }
      stats.units += file.size();
    }
    if (stats.id_bound > 1 << 16)
      stats.fingerprint = checksum(bytes_of_number(of_wide_ids), stats.fingerprint);
    return stats;
  }

  std::string name_;
  std::vector<PackedIds> files_;
  Ranges of_paths_;  // under data.weights, where each lies in the text
  Holdout holdout_;
};

}  // namespace

std::shared_ptr<Source> open_token_files(const Paths& paths, const DataFiles& files,
                                         const DataConfig& config) {
  return std::make_shared<TokenSource>(paths, files, config);
}

}  // namespace tapeformer
