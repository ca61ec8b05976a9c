// libFuzzer's way into the readers. READER names one. Each must return or throw an InputError.

#include <unistd.h>

#include <cstdlib>
#include <map>

#include "nn/transformer.h"
#include "train/config/config_file.h"
#include "train/data/cache.h"
#include "train/data/conll.h"
#include "train/data/source.h"
#include "train/engine/zero_shot_rows.h"
#include "train/formats/checkpoint.h"
#include "train/formats/generation_config.h"
#include "train/formats/hugging_face_settings.h"
#include "train/formats/safetensors.h"
#include "train/formats/tokenizer_config.h"
#include "train/io/files.h"
#include "train/io/text.h"
#include "train/tasks/dialogue.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

fs::path saved(const char* name, std::string_view bytes) {
  const fs::path folder = fs::temp_directory_path() / ("fuzz-" + std::to_string(getpid()));
  fs::create_directories(folder);
  std::ofstream(folder / name, std::ios::binary) << bytes;
  return folder / name;
}

void read_config(const std::string& bytes) { load_config(saved("config.yaml", bytes)); }

// The checksums are put right first, or no mutation would get past them.
void read_checkpoint(const std::string& mutated) {
  std::string bytes = mutated;
  for (size_t at = 16; at + 8 <= bytes.size();) {
    const size_t end = at + 4 + number_from_bytes<uint32_t>(bytes.substr(at, 4));
    if (end + 4 > bytes.size()) break;
    bytes.replace(end, 4, bytes_of_number(checksum(bytes.substr(at, end - at))));
    at = end + 4;
  }
  CheckpointReader reader(saved("last.ckpt", bytes));
  const ModelConfig& config = reader.header().config.model;
  if (config.layers + config.source_layers() + config.experts > 100) return;  // slow, not wrong
  Transformer model(config);
  reader.read(model.parameters());
}

void read_safetensors(const std::string& bytes) {
  for (const auto& entry : list_safetensors(saved("model.safetensors", bytes).parent_path()))
    entry.second.read();
}

void read_tokenizer(const std::string& bytes) {
  const Tokenizer tokenizer(bytes, "tokenizer.json");
  tokenizer.framed({0}, {0});
  tokenizer.decode(tokenizer.framed(tokenizer.encode("the cat,  it's 42 <|endoftext|> мир\n")));
}

// One object stands for a folder's JSON files, by name.
void read_model_settings(const std::string& bytes) {
  const Json files = parse_json(bytes, "fuzz");
  ModelMetadata metadata;
  for (const std::string& name : model_files()) {
    if (files.contains(name)) metadata.files[name] = files[name].dump();
  }
  Json json = metadata.json("config.json");
  for (const auto& entry : json.items()) {
    if (entry.value().is_number() && entry.value() > 4096) return;  // slow, not wrong
  }
  read_folder_settings("model", json, metadata, {});
  if (const auto rules = decoding_rules_of(metadata)) {
    std::vector<float> logits(8);
    rules->apply(logits, Ids{1, 2, 1}, 0);
  }
  const Tokenizer tokenizer(metadata.files["tokenizer.json"], "tokenizer.json");
  declared_language(metadata, with_declared_roles(configured(tokenizer, metadata, 300), metadata));
}

// As text, JSON, CSV or ids, by its name, and packed or not.
void read_data(const char* name, const std::string& bytes) {
  const Paths files = {saved(name, bytes)};
  DataConfig config;
  config.cache_folder = {files[0].parent_path() / "cache"};
  open_running_text(files, files, config);
}

void read_chats(const std::string& bytes) {
  const RowStream rows = stream_chats({saved("chats.jsonl", bytes), "json"}, DataConfig());
  while (const std::optional<Row> row = rows.next()) dialogue_of(*row).remove_last_answers();
}

// A table's columns, labels and split, as a classifier's run decides them.
void read_labelled_rows(const std::string& bytes) {
  Request config;
  config.objective.kind = "classify";
  config.data.path = {saved("rows.csv", bytes)};
  task_kind(config).choose_head(config, read_corpus(config));
}

void read_zero_shot_task(const std::string& bytes) {
  read_zero_shot_rows(saved("task.csv", bytes), DataConfig());
}

void read_override(const std::string& bytes) {
  Config config;
  apply_settings(parse_overrides({"data.path=" + bytes}), config);
}

void read_cache(const std::string& bytes) {
  DataCache::read_entry(saved("entry.cache", bytes));
  Source::CorpusStats::from_json(bytes);
}

}  // namespace
}  // namespace tapeformer

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tapeformer;
  static const std::map<std::string, void (*)(const std::string&)> readers = {
      {"config", read_config},
      {"checkpoint", read_checkpoint},
      {"safetensors", read_safetensors},
      {"tokenizer", read_tokenizer},
      {"settings", read_model_settings},
      {"vocabulary",
       [](const std::string& bytes) { Tokenizer::from_file(saved("vocab.txt", bytes)); }},
      {"override", read_override},
      {"packed", [](const std::string& bytes) { read_data("data.txt", bytes); }},
      {"jsonl", [](const std::string& bytes) { read_data("data.jsonl", bytes); }},
      {"csv", [](const std::string& bytes) { read_data("data.csv", bytes); }},
      {"ids", [](const std::string& bytes) { read_data("data.bin", bytes); }},
      {"chat", read_chats},
      {"rows", read_labelled_rows},
      {"task", read_zero_shot_task},
      {"conll", [](const std::string& bytes) { parse_conll(valid_utf8(bytes), "fuzz"); }},
      {"cache", read_cache}};
  const char* name = std::getenv("READER");
  try {
    readers.at(name != nullptr ? name : "config")({data, data + size});
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
