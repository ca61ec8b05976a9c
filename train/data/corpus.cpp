#include "train/data/corpus.h"

#include <strings.h>

#include <algorithm>

#include "core/check.h"
#include "train/data/special_tokens.h"
#include "train/data/text.h"
#include "train/files.h"
#include "train/json.h"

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

bool is_blank(const std::string& line) {
  return line.find_first_not_of(" \t") == std::string::npos;
}

bool is_jsonl(const fs::path& file) {
  return strcasecmp(file.extension().c_str(), ".jsonl") == 0 ||
         strcasecmp(file.extension().c_str(), ".ndjson") == 0;
}

void read_jsonl_pairs(const fs::path& file, const DataConfig& config, Texts& texts) {
  const std::vector<std::string> lines = split_lines(read_text(file, config.encoding));
  for (size_t i = 0; i < lines.size(); ++i) {
    if (is_blank(lines[i])) continue;
    const std::string place = fmt::format("{}:{}", file.string(), i + 1);
    const Json record = parse_json(lines[i], place);
    for (const std::string& field : {config.source_field, config.target_field}) {
      if (!member(record, field).is_string()) {
        refuse(
            "{}: there is no text under \"{}\". data.source_field and data.target_field name "
            "the fields",
            place, field);
      }
      texts.items.push_back(record.at(field));
    }
  }
}

void read_aligned_pairs(const Paths& files, const DataConfig& config, Texts& texts) {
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
  for (size_t i = 0; i < sources.size(); ++i) {
    if (is_blank(sources[i]) && is_blank(targets[i])) continue;
    texts.items.push_back(std::move(sources[i]));
    texts.items.push_back(std::move(targets[i]));
  }
}

int64_t kept_for_training(int64_t total, const DataConfig& config) {
  return static_cast<int64_t>((1 - config.validation_fraction) * static_cast<double>(total));
}

// Cuts the documents after a share of their characters, and returns how many lie before the cut.
// Characters, unlike tokens, give every tokenizer the same validation text.
int64_t cut_documents(std::vector<std::string>& documents, const DataConfig& config) {
  int64_t total = 0;
  for (const std::string& text : documents) total += std::ranges::count_if(text, starts_character);
  int64_t left = kept_for_training(total, config);
  for (int64_t index = 0; index < std::ssize(documents); ++index) {
    std::string& text = documents[index];
    for (size_t i = 0; i < text.size(); ++i) {
      if (!starts_character(text[i]) || left-- > 0) continue;
      if (i == 0) return index;
      std::string rest = text.substr(i);
      text.resize(i);
      documents.insert(documents.begin() + index + 1, std::move(rest));
      return index + 1;
    }
  }
  return std::ssize(documents);
}

}  // namespace

Texts read_texts(const Paths& paths, const Config& config) {
  const Paths files = list_files(paths);
  Texts texts{paths.front().string() + (paths.size() > 1 ? " and the rest" : "")};
  if (config.objective_kind() != ObjectiveKind::kPairs) {
    for (const fs::path& file : files) texts.items.push_back(read_text(file, config.data.encoding));
  } else if (std::ranges::all_of(files, is_jsonl)) {
    for (const fs::path& file : files) read_jsonl_pairs(file, config.data, texts);
  } else if (paths.size() == 2 && files == paths) {
    read_aligned_pairs(files, config.data, texts);
  } else {
    refuse(
        "{}: objective.kind: pairs reads two aligned files, as [source.txt, target.txt], or "
        ".jsonl files",
        texts.name);
  }
  if (std::ranges::all_of(texts.items, &std::string::empty)) {
    refuse(
        "{} is empty: it has 0 tokens, and the training and validation splits each need more "
        "than model.context ({})",
        texts.name, config.model.context);
  }
  return texts;
}

uint32_t Corpus::fingerprint() const {
  uint32_t sum = 0;
  for (const Texts* texts : {&training, &validation}) {
    sum = checksum(bytes_of_number(texts->items.size()), sum);
    for (const std::string& item : texts->items) {
      sum = checksum(item, checksum(bytes_of_number(item.size()), sum));
    }
  }
  return sum;
}

Corpus read_corpus(const Config& config) {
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
  Corpus corpus{read_texts(data.path, config)};
  if (data.validation_path.empty()) {
    std::vector<std::string>& items = corpus.training.items;
    const int64_t kept = config.objective_kind() == ObjectiveKind::kPairs
                             ? 2 * kept_for_training(std::ssize(items) / 2, data)
                             : cut_documents(items, data);
    corpus.validation = {
        corpus.training.name,
        {std::make_move_iterator(items.begin() + kept), std::make_move_iterator(items.end())}};
    items.resize(kept);
  } else {
    corpus.validation = read_texts(data.validation_path, config);
  }
  corpus.training.name.insert(0, "the training split of ");
  corpus.validation.name.insert(0, "the validation split of ");
  return corpus;
}

Tokenizer make_tokenizer(const Config& config, const Corpus& corpus) {
  const std::string& kind = config.data.tokenizer;
  std::vector<std::string_view> texts(corpus.training.items.begin(), corpus.training.items.end());
  if (kind == "char") {
    texts.insert(texts.end(), corpus.validation.items.begin(), corpus.validation.items.end());
    return with_tokens_for(config, Tokenizer::characters(texts));
  }
  if (kind == "byte") return with_tokens_for(config, Tokenizer::bytes());
  if (kind != "bpe") return with_tokens_for(config, Tokenizer::from_file(kind));
  const int64_t specials = with_tokens_for(config, Tokenizer::bytes()).size() - 256;
  if (config.data.vocab_size < 256 + specials) {
    config.refuse_keys({"data.vocab_size"},
                       fmt::format("data.vocab_size must be at least {}: the 256 bytes and this "
                                   "objective's {} special tokens",
                                   256 + specials, specials));
  }
  return with_tokens_for(config,
                         Tokenizer::bpe(train_bpe(texts, config.data.vocab_size - specials)));
}

}  // namespace tapeformer
