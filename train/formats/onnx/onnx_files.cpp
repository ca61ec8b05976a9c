#include "train/formats/onnx/onnx_files.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "train/formats/exported_tokenizer.h"
#include "train/formats/hugging_face_files.h"
#include "train/formats/onnx/onnx.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// ONNX Runtime GenAI opens a folder, and looks for these names in it.
constexpr const char* kGenAiConfig = "genai_config.json";
constexpr std::array kGenAiFiles = {kGenAiConfig, "tokenizer.json", "tokenizer_config.json"};

fs::path tokenizer_beside(const fs::path& onnx) {
  return fs::path(onnx).replace_extension(".tokenizer.json");
}

// GenAI demands an end token. For a model that has none, it gets a copy of the graph with one more.
fs::path graph_with_end_token(const fs::path& onnx) {
  return fs::path(onnx).replace_extension(".genai.onnx");
}

// GenAI's files beside `out` that came with an earlier export to it.
Paths own_genai_files(const fs::path& out) {
  const fs::path folder = out.parent_path();
  const Json config = Json::parse(start_of_file(folder / kGenAiConfig, 1 << 20), nullptr, false);
  const Json& graph = member(member(member(config, "model"), "decoder"), "filename");
  if (!is_our_onnx(out) ||
      (graph != out.filename().string() && graph != graph_with_end_token(out).filename().string()))
    return {};
  const fs::path copy = folder / "tokenizer.json";
  if (!fs::is_regular_file(copy) || !fs::is_regular_file(tokenizer_beside(out)) ||
      read_file(copy) != read_file(tokenizer_beside(out)))
    return {folder / kGenAiConfig};
  return {folder / kGenAiConfig, copy, folder / "tokenizer_config.json"};
}

// One of GenAI's names that something else has taken, if any.
fs::path taken_genai_file(const fs::path& out) {
  const Paths own = own_genai_files(out);
  for (const char* name : kGenAiFiles) {
    fs::path file = out.parent_path() / name;
    if (fs::exists(fs::symlink_status(file)) && std::ranges::count(own, file) == 0) return file;
  }
  return {};
}

OrderedJson genai_config(const ModelConfig& model, const Json& settings, const std::string& graph,
                         int64_t cache_heads) {
  const Json& ends = member(settings, "eos_token_id");
  const int64_t spare = *model.vocab_size;
  OrderedJson described = {{"type", "decoder"},
                           {"vocab_size", spare + (ends.is_null() ? 1 : 0)},
                           {"context_length", model.context}};
  // Left out, the last two would be token 0.
  const Json end = ends.is_null() ? Json(spare) : ends.front();
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"})
    described[key] = member(settings, key).is_null() ? end : settings[key];
  described["decoder"] = {{"filename", graph},
                          {"hidden_size", model.width},
                          {"num_hidden_layers", model.layers},
                          {"num_attention_heads", model.heads},
                          {"num_key_value_heads", cache_heads},
                          {"head_size", model.head_layout().size},
                          {"inputs",
                           {{"input_ids", "input_ids"},
                            {"attention_mask", "attention_mask"},
                            {"position_ids", "position_ids"},
                            {"past_key_names", "past_key_values.%d.key"},
                            {"past_value_names", "past_key_values.%d.value"}}},
                          {"outputs",
                           {{"logits", "logits"},
                            {"present_key_names", "present.%d.key"},
                            {"present_value_names", "present.%d.value"}}}};
  OrderedJson search = {{"max_length", model.context}, {"past_present_share_buffer", false}};
  for (const char* key : {"do_sample", "temperature", "top_k", "top_p", "repetition_penalty"}) {
    if (!member(settings, key).is_null()) search[key] = settings[key];
  }
  return {{"model", described}, {"search", search}};
}

std::map<std::string, std::string> genai_files(const OnnxExport& job, const Transformer& model,
                                               const StoredModel& source,
                                               const std::string& tokenizer, int64_t cache_heads) {
  if (const fs::path taken = taken_genai_file(job.out); !taken.empty()) {
    note(fmt::format(
        "{} is not this export's, so the files for ONNX Runtime GenAI are left out. To get them, "
        "export into a new folder",
        taken.string()));
    return {};
  }
  Json generation = generation_settings(source);
  if (member(generation, "eos_token_id").empty()) generation.erase("eos_token_id");
  fs::path graph = job.path;
  if (!generation.contains("eos_token_id"))
    write_cached_onnx(graph = graph_with_end_token(graph), model, source, job.format, 1);
  std::map<std::string, std::string> files;
  files[kGenAiConfig] =
      genai_config(model.config(), generation, graph.filename(), cache_heads).dump(2) + "\n";
  if (tokenizer.empty()) return files;
  if (source.tokenizer && !source.tokenizer->is_foreign() &&
      source.tokenizer->tables().kind != TokenizerTables::kBytes) {
    note(
        fmt::format("ONNX Runtime GenAI misreads a tokenizer that does not work on bytes. Give it "
                    "the ids from {}",
                    tokenizer_beside(job.out).filename().string()));
    return files;
  }
  Json settings = tokenizer_settings(source, false);
  if (const std::string chat = chat_template_of(source); !chat.empty())
    settings["chat_template"] = chat;
  files["tokenizer.json"] = tokenizer;
  files["tokenizer_config.json"] = settings.dump(2) + "\n";
  return files;
}

}  // namespace

std::string write_onnx_files(const OnnxExport& job, const Transformer& model,
                             const StoredModel& source) {
  const std::string tokenizer = standalone_tokenizer(source);
  std::map<std::string, std::string> files;
  std::vector<std::string> names;
  if (job.kv_cache) {
    const int64_t cache_heads = write_cached_onnx(job.path, model, source, job.format);
    if (model.config().family == Family::kDecoder)
      files = genai_files(job, model, source, tokenizer, cache_heads);
    for (const fs::path& graph : {encoder_beside(job.path), graph_with_end_token(job.path)}) {
      if (fs::exists(graph)) names.push_back(graph.filename());
    }
  } else {
    write_onnx(job.path, model, source, job.format);
  }
  if (!tokenizer.empty()) files[tokenizer_beside(job.path).filename()] = tokenizer;
  write_files(job.path.parent_path(), files);
  for (const auto& file : files) names.push_back(file.first);
  return names.empty() ? "" : fmt::format(", and {} beside it", fmt::join(names, ", "));
}

Paths onnx_files(const fs::path& out) {
  Paths files = own_genai_files(out);
  files.push_back(tokenizer_beside(out));
  for (const fs::path& graph : {out, encoder_beside(out), graph_with_end_token(out)})
    files.insert(files.end(), {graph, fs::path(graph) += ".data"});
  return files;
}

void check_is_earlier_onnx(const fs::path& out) {
  for (const fs::path& file : onnx_files(out))
    check_replaceable(file, is_our_onnx(out), "part of an ONNX export");
  for (const fs::path& graph : {encoder_beside(out), graph_with_end_token(out)})
    check_replaceable(graph, is_our_onnx(graph), "an ONNX export");
}

}  // namespace tapeformer
