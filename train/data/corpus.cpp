#include "train/data/corpus.h"

#include <algorithm>

#include "core/check.h"
#include "train/data/documents.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// A folder stands for all the files under it but hidden ones and those of runs, in order of name.
Paths list_files(const Paths& paths) {
  Paths files;
  for (const fs::path& path : paths) {
    if (!fs::is_directory(path)) {
      files.push_back(path);
      continue;
    }
    const int64_t first = std::ssize(files);
    for (fs::recursive_directory_iterator entry(path), end; entry != end; ++entry) {
      if (entry->path().filename().string().starts_with('.') ||
          fs::exists(entry->path() / "metrics.jsonl")) {
        entry.disable_recursion_pending();
      } else if (entry->is_regular_file()) {
        files.push_back(entry->path());
      }
    }
    if (std::ssize(files) == first) refuse("the folder {} holds no files", path.string());
    std::sort(files.begin() + first, files.end());
  }
  return files;
}

// For token files, `char` has no text to take an alphabet from, so each token is its own number.
Tokenizer own_alphabet(const Corpus& corpus) {
  const Source::Survey& training = corpus.training.source->survey();
  const Source::Survey& validation = corpus.validation.source->survey();
  const int64_t bound = std::max(training.id_bound, validation.id_bound);
  if (bound == 0) return Tokenizer::characters({training.alphabet, validation.alphabet});
  return Tokenizer::numbers(bound);
}

}  // namespace

Split open_data(const Paths& paths, const Config& config, OpenSource open) {
  const Paths files = list_files(paths);
  Split all{paths.front().string() + (paths.size() > 1 ? " and the rest" : "")};
  all.source = open(paths, files, config.data);
  all.end = all.source->survey().units;
  if (all.end == 0) {
    refuse(
        "{} is empty: it has 0 tokens, and the training and validation splits each need more "
        "than model.context ({})",
        all.name, config.model.context);
  }
  return all;
}

uint32_t Corpus::fingerprint() const {
  uint32_t sum = 0;
  for (const Split* split : {&training, &validation}) {
    const std::array<int64_t, 3> facts = {split->source->survey().fingerprint, split->begin,
                                          split->end};
    sum = checksum(bytes_of(std::span<const int64_t>(facts)), sum);
  }
  return sum;
}

Corpus read_corpus(const Config& config, OpenSource open) {
  const DataConfig& data = config.data;
  if (data.path.empty())
    refuse("data.path is not set. Give it as data.path=FILE, or in the config");
  for (const auto& [key, paths] :
       {std::pair("data.path", data.path), {"data.validation_path", data.validation_path}}) {
    for (const fs::path& path : paths) {
      if (fs::exists(path)) continue;
      config.refuse_keys({key},
                         fmt::format("{0}: there is no file {1}. Name your own with {0}=FILE", key,
                                     path.string()));
    }
  }
  Corpus corpus{open_data(data.path, config, open)};
  if (data.validation_path.empty()) {
    // Characters, unlike tokens, give every tokenizer the same validation text.
    corpus.validation = corpus.training;
    corpus.training.end = corpus.validation.begin = static_cast<int64_t>(
        (1 - data.validation_fraction) * static_cast<double>(corpus.training.end));
  } else {
    corpus.validation = open_data(data.validation_path, config, open);
  }
  corpus.training.name.insert(0, "the training split of ");
  corpus.validation.name.insert(0, "the validation split of ");
  return corpus;
}

Tokenizer plain_tokenizer(const Config& config, const Corpus& corpus, int64_t specials) {
  const std::string& kind = config.data.tokenizer;
  if (kind == "char") return own_alphabet(corpus);
  if (kind == "byte") return Tokenizer::bytes();
  if (kind != "bpe") return Tokenizer::from_file(kind);
  if (config.data.vocab_size < 256 + specials) {
    config.refuse_keys({"data.vocab_size"},
                       fmt::format("data.vocab_size must be at least {}: the 256 bytes and this "
                                   "objective's {} special tokens",
                                   256 + specials, specials));
  }
  return corpus.training.source->learn_bpe(corpus.training.end, config.data.vocab_size - specials);
}

}  // namespace tapeformer
