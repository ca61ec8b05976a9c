#include "train/data/corpus.h"

#include <algorithm>
#include <set>

#include "core/check.h"
#include "train/data/listing.h"
#include "train/data/toys.h"
#include "train/io/progress.h"
#include "train/io/text.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// For token files, `char` has no text to take an alphabet from, so each token is its own number.
Tokenizer own_alphabet(const Corpus& corpus) {
  const Source::CorpusStats& training = corpus.training.source->stats();
  const Source::CorpusStats& validation = corpus.validation.source->stats();
  const int64_t bound = std::max(training.id_bound, validation.id_bound);
  if (bound == 0) return Tokenizer::characters({training.alphabet, validation.alphabet});
  return Tokenizer::numbers(bound);
}

template <typename Function>
bool is_the(Function* function, const OpenSource& open) {
  return open.target<Function*>() != nullptr && *open.target<Function*>() == function;
}

DataKind kind_of_data(const Paths& paths, const Config& config, const OpenSource& open) {
  if (is_the(open_running_text, open)) return DataKind::kRunningText;
  if (config.model.input() == InputKind::kAudio) return DataKind::kClips;
  DataConfig by_name = config.data;
  by_name.text_field.clear();
  const auto is_plain_file = [&](const fs::path& path) {
    return fs::is_regular_file(path) && !identify({path}, by_name).front().holds_rows();
  };
  return is_the(open_pairs, open) && paths.size() == 2 && std::ranges::all_of(paths, is_plain_file)
             ? DataKind::kAlignedFiles
             : DataKind::kRows;
}

FileListing list_data(const Paths& paths, const Config& config, const OpenSource& open) {
  const bool has_toy = std::ranges::any_of(paths, is_toy);
  if (has_toy && (paths.size() > 1 || !is_the(open_pairs, open)))
    refuse("a toy goes alone in data.path, and needs objective.kind: pairs");
  return {has_toy ? Paths() : paths, config.data, kind_of_data(paths, config, open)};
}

// Appends what was read, and what was not, to `account`.
Split open_and_account(const Paths& paths, const FileListing& listing, const Config& config,
                       const OpenSource& open, std::string& account,
                       const Source* training = nullptr) {
  Split all{paths.front().string() + (paths.size() > 1 ? " and the rest" : "")};
  const std::shared_ptr<Source> source = open(paths, listing.files, config.data);
  if (training != nullptr) source->leave_out_copies_of(*training);
  all.source = source;
  all.end = all.source->stats().units;
  const std::string read = valid_utf8(all.source->description() + listing.what_was_skipped());
  if (all.end == 0) {
    refuse(
        "{} is empty: it has 0 tokens, and the training and validation splits each need more "
        "than model.context ({}). Read {}",
        all.name, config.model.context, read);
  }
  // So that a message about too little text names this cause.
  if (source->description().find("(data.deduplicate)") != std::string::npos)
    all.name += " (without the duplicates that data.deduplicate drops)";
  account += read;
  return all;
}

Config unsplit(Config config) {
  config.data.validation_fraction = 0;
  return config;
}

// Data that is only scored is taken as it is given.
Config as_given(const Config& config) {
  Config plain = unsplit(config);
  plain.data.deduplicate = false;
  plain.data.weights.clear();
  return plain;
}

void check_weights(const Config& config, const OpenSource& open) {
  constexpr size_t kMostWeights = 100;  // each source keeps two files of the cache open
  const DataConfig& data = config.data;
  const auto refuse_weights = [&](const std::string& cause) {
    config.refuse_keys({"data.weights"}, "data.weights " + cause);
  };
  if (!is_the(open_running_text, open))
    refuse_weights("mixes running text, and this objective reads rows. Set it to null");
  if (data.weights.size() != data.path.size()) {
    refuse_weights(fmt::format("has {}, but data.path names {}. Give one for each, in order",
                               counted(std::ssize(data.weights), "number"),
                               counted(std::ssize(data.path), "source")));
  }
  if (data.weights.size() > kMostWeights)
    refuse_weights(fmt::format("can mix up to {} sources. Put some in one folder", kMostWeights));
  if (std::ranges::max(data.weights) == 0) refuse_weights("are all 0. Make one of them positive");
  if (config.train.epochs) {
    refuse_weights(
        "gives each source its own number of passes, so train.epochs cannot apply. Set "
        "train.steps");
  }
}

// For logs and messages: the last part of each path, or as many parts as tell them all apart.
std::vector<std::string> names_of_sources(const Paths& paths) {
  std::vector<std::string> names(paths.size());
  Paths rest;
  for (const fs::path& path : paths)
    rest.push_back(path.has_filename() ? path : path.parent_path());
  const auto are_distinct = [&] {
    return std::set(names.begin(), names.end()).size() == names.size();
  };
  do {
    for (size_t i = 0; i < paths.size(); ++i) {
      if (!rest[i].has_filename()) continue;
      names[i] = printable(rest[i].filename().string()) + (names[i].empty() ? "" : "/" + names[i]);
      rest[i] = rest[i].parent_path();
    }
  } while (!are_distinct() && std::ranges::any_of(rest, &fs::path::has_filename));
  if (are_distinct()) return names;
  for (size_t i = 0; i < names.size(); ++i) names[i] += fmt::format(" ({})", i + 1);
  return names;
}

// `paths` are those that `split` was read from.
void divide_by_source(Split& split, const char* purpose, const Paths& paths, const Config& config) {
  const std::vector<double>& weights = config.data.weights;
  const std::vector<std::string> names = names_of_sources(config.data.path);
  const std::vector<int64_t> starts =
      dynamic_cast<const RunningText&>(*split.source).starts_of_paths(split);
  const double largest = std::ranges::max(weights);  // their plain sum could overflow
  double total = 0;
  for (const double weight : weights) total += weight / largest;
  for (size_t i = 0; i < paths.size(); ++i) {
    if (starts[i] == starts[i + 1]) {
      config.refuse_keys(
          {"data.weights"},
          fmt::format("data.weights: {} has no text of its own for {}. It is empty, or another "
                      "source has the same text. Leave it out, or add text",
                      printable(paths[i].string()), purpose));
    }
    split.parts.push_back({names[i], weights[i] / largest / total, starts[i], starts[i + 1]});
  }
}

}  // namespace

Split open_data(const Paths& paths, const Config& config, const OpenSource& open) {
  std::string account = "data: ";
  Split all =
      open_and_account(paths, list_data(paths, config, open), as_given(config), open, account);
  note(account);
  return all;
}

uint32_t Corpus::fingerprint() const {
  uint32_t sum = 0;
  for (const Split* split : {&training, &validation}) {
    const std::array<int64_t, 3> facts = {split->source->stats().fingerprint, split->begin,
                                          split->end};
    sum = checksum(bytes_of(std::span<const int64_t>(facts)), sum);
    for (const Split::Part& part : split->parts) sum = checksum(bytes_of_number(part.end), sum);
  }
  return sum;
}

Corpus read_corpus(const Config& config, const OpenSource& open) {
  const DataConfig& data = config.data;
  if (data.path.empty())
    refuse("data.path is not set. Give it as data.path=FILE, or in the config");
  const bool has_weights = !data.weights.empty();
  if (has_weights) check_weights(config, open);
  for (const auto& [key, paths] :
       {std::pair("data.path", data.path), {"data.validation_path", data.validation_path}}) {
    for (const fs::path& path : paths) {
      if (is_toy(path) || fs::exists(path)) continue;
      const std::string remedy = path.string().find_first_of("*?") != std::string::npos
                                     ? "Name the folder, and give the pattern as data.include"
                                     : fmt::format("Name your own with {}=FILE", key);
      config.refuse_keys({key},
                         fmt::format("{}: there is no file {}. {}", key, path.string(), remedy));
    }
  }
  std::string account = "data: ";
  Corpus corpus;
  FileListing training = list_data(data.path, config, open);
  FileListing validation = list_data(data.validation_path, config, open);
  // A toy has no files, and is known by its name.
  const bool has_own_validation =
      !data.validation_path.empty() &&
      (training.files.empty() ? data.validation_path != data.path : separate(training, validation));
  // Validation files belong to the sources if there is an entry for each.
  const Paths& held_out = has_own_validation ? data.validation_path : data.path;
  const bool scores_each_source = has_weights && held_out.size() == data.path.size();
  if (has_own_validation) {
    corpus.training = open_and_account(data.path, training, unsplit(config), open, account);
    Config whole = as_given(config);
    if (scores_each_source) whole.data.weights = data.weights;
    whole.data.roles = corpus.training.source->roles();
    account += ". Validation: ";
    corpus.validation = open_and_account(data.validation_path, validation, whole, open, account,
                                         corpus.training.source.get());
  } else {
    corpus.validation = corpus.training =
        open_and_account(data.path, training, config, open, account);
    corpus.training.end = corpus.validation.begin = corpus.training.source->validation_start(data);
  }
  if (!has_own_validation && !data.validation_path.empty()) {
    // To give a handful of rows for both is the usual check that a model can learn at all.
    constexpr int64_t kFewestToSplit = 100;
    const bool is_a_check = corpus.validation.end < kFewestToSplit;
    if (is_a_check) {
      account = "data: ";
      corpus.validation = corpus.training =
          open_and_account(data.path, training, unsplit(config), open, account);
    }
    account += fmt::format(". data.validation_path has the same data, so {}",
                           is_a_check ? "the scores show only what was memorised"
                                      : "data.validation_fraction of it is held out");
  }
  if (has_weights && !scores_each_source)
    account += ". It is scored as one text, since it has not one entry for each source";
  note(account);
  if (has_weights) divide_by_source(corpus.training, "training", data.path, config);
  if (scores_each_source) divide_by_source(corpus.validation, "validation", held_out, config);
  corpus.training.name.insert(0, "the training split of ");
  corpus.validation.name.insert(0, "the validation split of ");
  return corpus;
}

Tokenizer plain_tokenizer(const Config& config, const Corpus& corpus, int64_t specials) {
  const std::string& kind = config.data.tokenizer;
  if (kind == "char") return own_alphabet(corpus);
  if (kind == "byte") return Tokenizer::bytes();
  if (kind == "word") {
    return Tokenizer::words([&](const Tokenizer::VisitText& visit) {
      corpus.training.source->visit_texts(visit);
      if (corpus.validation.source != corpus.training.source)
        corpus.validation.source->visit_texts(visit);
    });
  }
  if (kind != "bpe") return Tokenizer::from_file(kind);
  if (config.data.vocab_size < 256 + specials) {
    config.refuse_keys({"data.vocab_size"},
                       fmt::format("data.vocab_size must be at least {}: the 256 bytes and this "
                                   "objective's {} special tokens",
                                   256 + specials, specials));
  }
  Tokenizer bpe = corpus.training.source->learn_bpe(
      corpus.training.end, config.data.vocab_size - specials, config.data.bpe_pattern);
  if (bpe.size() + specials < config.data.vocab_size) {
    note(fmt::format(
        "the BPE has {} of the {} tokens that data.vocab_size asks for, as no more pairs repeat. "
        "The text is short, or has few spaces: only the first 256 bytes of a word count",
        with_commas(bpe.size() + specials), with_commas(config.data.vocab_size)));
  }
  return bpe;
}

}  // namespace tapeformer
