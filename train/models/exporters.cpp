#include "train/models/exporters.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "train/formats/exported_tokenizer.h"
#include "train/formats/folder_readers.h"
#include "train/formats/gguf.h"
#include "train/formats/hugging_face.h"
#include "train/formats/hugging_face_files.h"
#include "train/formats/modeling/own_type.h"
#include "train/formats/ollama.h"
#include "train/formats/onnx/onnx_files.h"
#include "train/formats/peft.h"
#include "train/formats/peft_export.h"
#include "train/formats/whisper_cpp.h"
#include "train/io/files.h"
#include "train/io/progress.h"
#include "train/models/export_check.h"
#include "train/models/loading.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// ---- Formats that hold a model as one of the published architectures

// How the model fits an architecture in one format, or nothing if the format lacks that one.
using ArchitectureFit = std::optional<ArchitectureMatch> (*)(const Architecture&,
                                                             const ExportCandidate&);

// The architectures with the fewest obstacles, of the model's own family if there is one. The one
// that it came as is first.
std::vector<ArchitectureMatch> nearest_matches(ArchitectureFit fit,
                                               const ExportCandidate& candidate) {
  std::vector<ArchitectureMatch> matches;
  for (const Architecture& architecture : architectures()) {
    if (std::optional<ArchitectureMatch> found = fit(architecture, candidate))
      matches.insert(came_as(architecture, candidate.source) ? matches.begin() : matches.end(),
                     std::move(*found));
  }
  const auto distance = [&](const ArchitectureMatch& found) {
    return std::pair(found.native.family != candidate.model.family, found.obstacles.size());
  };
  const auto least = distance(*std::ranges::min_element(matches, {}, distance));
  std::erase_if(matches, [&](const ArchitectureMatch& found) { return distance(found) > least; });
  return matches;
}

ArchitectureMatch best_match(ArchitectureFit fit, const ExportCandidate& candidate) {
  return nearest_matches(fit, candidate).front();
}

// Only the user knows which setting they can spare, so each short way to a type is named.
template <ArchitectureFit kFit>
std::string obstacles_of_best_match(const ExportCandidate& candidate) {
  constexpr size_t kShort = 2;
  std::string text;
  for (const ArchitectureMatch& found : nearest_matches(kFit, candidate)) {
    const std::string obstacles = fmt::format("{}", fmt::join(found.obstacles, "; "));
    if (text.find(obstacles) != std::string::npos) continue;
    text += fmt::format("{} {}, but {}", text.empty() ? "The nearest type is" : ". As near is",
                        found.architecture->model_type, obstacles);
    if (found.obstacles.size() > kShort) break;
  }
  return text;
}

ArchitectureMatch match_with_even_heads(const Architecture& architecture,
                                        const ModelConfig& model) {
  ArchitectureMatch found = match(architecture, model);
  if (architecture.heads_divide_width && model.width % model.heads != 0) {
    found.obstacles.push_back(
        fmt::format("model.width is {}, where it needs a multiple of model.heads ({})", model.width,
                    model.heads));
  }
  return found;
}

std::string type_note(const ArchitectureMatch& found) {
  return fmt::format(", as the model type {}", found.architecture->model_type);
}

// ---- Folders for transformers and PEFT

// transformers would give a qwen2 model Qwen2's own tokenizer. Any other keeps its ids only as a
// llama, which has the biases of Q, K and V if it also has all the others, as zeros.
bool must_avoid_qwen2(const Tokenizer* tokenizer, const StoredModel& source) {
  const bool only_imported =
      !was_trained_here(source) && source.metadata.files.contains("config.json");
  return tokenizer != nullptr && !only_imported && !reads_text_as_qwen2(*tokenizer);
}

std::optional<ArchitectureMatch> fit_hf(const Architecture& architecture,
                                        const ExportCandidate& candidate) {
  const std::string_view type = architecture.model_type;
  const bool avoids_qwen2 = (type == "qwen2" || type == "llama") &&
                            must_avoid_qwen2(candidate.tokenizer, candidate.source);
  if (avoids_qwen2 && type == "qwen2") return std::nullopt;
  ModelConfig asked = candidate.model;
  asked.bias |= avoids_qwen2 && asked.qkv_bias;
  // A model that came as this type keeps its config.json, and the scale of its weights.
  if (!came_as(architecture, candidate.source))
    asked.norm_eps = portable_norm_eps(architecture, asked);
  ArchitectureMatch found = match_with_even_heads(architecture, asked);
  const std::optional<int32_t> padding = architecture.padding_id;
  if (padding && !came_as(architecture, candidate.source) &&
      (candidate.tokenizer == nullptr || SpecialTokens(*candidate.tokenizer).pad != *padding))
    found.obstacles.push_back(
        fmt::format("the token {} is not padding, where it needs to be", *padding));
  return found;
}

// Where no stock type fits, the folder gets a modelling file. Whether a block can be written into
// one shows only when the model runs.
std::string hf_obstacles(const ExportCandidate& candidate) {
  const ModelConfig& model = candidate.model;
  if (model.family != Family::kEncoderDecoder || model.predicts_tokens()) return "";
  return "An encoder-decoder goes there only with a head of tokens";
}

std::string export_hf(const ExportJob& job) {
  const ArchitectureMatch found = best_match(fit_hf, job);
  std::unique_ptr<Transformer> model = load_transformer(job.source);
  const Tensor expected = probe_outputs(*model);
  if (found.obstacles.empty()) {
    model = rewrite(*model, found.native);
    write_hugging_face(job.path, found, *model, job.source, job.asked_format);
  } else {
    write_own_type(job.path, *model, job.source, job.asked_format);
  }
  model.reset();  // its memory serves for the copy that is read back
  check_read_back(job.path, job.source, expected, job.format());
  if (!found.obstacles.empty()) {
    return fmt::format(", with {}, so load it with trust_remote_code=True. No stock type fits. {}",
                       kModelingFile, obstacles_of_best_match<fit_hf>(job));
  }
  const std::string caveats = reader_caveats(*found.architecture, found.native, job.tokenizer);
  return type_note(found) + (caveats.empty() ? "" : ". Beware that " + caveats);
}

std::string hf_caveat(const ExportCandidate& candidate) {
  const ArchitectureMatch found = best_match(fit_hf, candidate);
  if (found.obstacles.empty())
    return reader_caveats(*found.architecture, found.native, candidate.tokenizer);
  return "only with trust_remote_code. " + obstacles_of_best_match<fit_hf>(candidate);
}

std::optional<ArchitectureMatch> fit_peft(const Architecture& architecture,
                                          const ExportCandidate& candidate) {
  return match_with_even_heads(architecture, candidate.model);
}

std::string peft_obstacles(const ExportCandidate& candidate) {
  if (!candidate.source.load_with_adapters && candidate.source.config.lora.rank == 0)
    return "It is for the folder or checkpoint of a run with lora.rank";
  if (candidate.model.experts > 1) return "PEFT has no place for an adapter of each expert";
  return obstacles_of_best_match<fit_peft>(candidate);
}

std::string export_peft(const ExportJob& job) {
  const ArchitectureMatch found = best_match(fit_peft, job);
  std::unique_ptr<Transformer> model = job.source.load_with_adapters();
  const std::string base = checked_base(job.source, *model);
  const Tensor expected = probe_outputs(*model);
  write_peft(job.path, found, *model, job.source.lora, base,
             files_beside_weights(found, job.source, job.asked_format), job.format());
  model.reset();
  check_read_back(job.path, job.source, expected, job.format());
  return ", an adapter for " + base;
}

Paths files_of_folder(const fs::path& folder, const char* weights) {
  Paths files = {folder / weights, folder / kModelingFile};
  for (const std::string& name : model_files()) files.push_back(folder / name);
  return files;
}

bool holds_nothing(const fs::path& out) {
  return !fs::exists(out) || (fs::is_directory(out) && fs::is_empty(out));
}

// When transformers or PEFT saves one of our exports again, it keeps our mark and adds its version.
bool json_file_has(const fs::path& file, const std::string& key) {
  return Json::parse(start_of_file(file, 1 << 20), nullptr, false).contains(key);
}

void check_is_earlier_hf(const fs::path& out) {
  if (holds_nothing(out)) return;
  if (!json_file_has(out / "config.json", kObjectiveKey) ||
      json_file_has(out / "config.json", "transformers_version") || fs::exists(out / kPeftSettings))
    refuse("--out {} holds something other than an earlier export. Choose another", out.string());
  check_modeling_file_is_replaceable(out);
}

void check_is_earlier_peft(const fs::path& out) {
  if (holds_nothing(out)) return;
  if (!fs::exists(out / kPeftNotes) || fs::exists(out / "config.json") ||
      json_file_has(out / kPeftSettings, "peft_version"))
    refuse("--out {} holds something other than an earlier adapter of ours. Choose another",
           out.string());
  check_modeling_file_is_replaceable(out);
}

// ---- Files for llama.cpp and whisper.cpp

Paths just_the_file(const fs::path& out) { return {out}; }

std::optional<ArchitectureMatch> fit_gguf(const Architecture& architecture,
                                          const ExportCandidate& candidate) {
  if (!architecture.gguf) return std::nullopt;
  ArchitectureMatch found = match(architecture, candidate.model);
  add_gguf_obstacles(found, candidate.tokenizer);
  return found;
}

std::string gguf_caveat(const ExportCandidate& candidate) {
  const std::string why = ollama_obstacle(best_match(fit_gguf, candidate), candidate.tokenizer);
  return why.empty() ? "" : "Ollama cannot run it: " + why;
}

std::string export_gguf(const ExportJob& job) {
  const ArchitectureMatch found = best_match(fit_gguf, job);
  const std::unique_ptr<Transformer> model = rewrite(*load_transformer(job.source), found.native);
  write_gguf(job.path, found, *model, job.source, job.format());
  return type_note(found) + write_for_ollama(job.path, found, *model, job.source, job.format());
}

std::string shell_quoted(const std::string& text) {
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

// One that the tokenizer can read.
std::string example_prompt(const Tokenizer& tokenizer) {
  try {
    tokenizer.encode("The");
    return "The";
  } catch (const InputError&) {
    int32_t id = static_cast<int32_t>(tokenizer.size()) - 1;
    while (id > 0 && tokenizer.is_special(id)) --id;
    return tokenizer.bytes_of(id);
  }
}

std::string llama_command(const StoredModel& stored, const std::string& file) {
  if (!stored.tokenizer) return "";
  const ModelConfig& model = stored.config.model;
  const Tokenizer& tokenizer = stored.text_tokenizer();
  std::string prompt = example_prompt(tokenizer);
  if (model.is_embedder()) {
    return fmt::format("llama-embedding -m {} -p {}{}", shell_quoted(file), shell_quoted(prompt),
                       model.normalize ? "" : " --embd-normalize -1");
  }
  const Ids ids = task_of(stored)->prompting().prompt(tokenizer.encode(prompt)).tokens;
  if (!task_of(stored)->prompting().answers() && !chat_template_of(stored).empty())
    return "llama-cli -m " + shell_quoted(file);
  if (task_of(stored)->prompting().answers()) prompt += tokenizer.bytes_of(ids.back());
  const int64_t room = model.context - std::ssize(ids);
  return fmt::format("llama-completion -m {} -p {} -n {} -no-cnv --no-escape", shell_quoted(file),
                     shell_quoted(prompt), std::clamp<int64_t>(room, 0, 200));
}

std::optional<ArchitectureMatch> fit_whisper(const Architecture& architecture,
                                             const ExportCandidate& candidate) {
  if (std::string_view(architecture.model_type) != "whisper") return std::nullopt;
  ArchitectureMatch found = match_with_even_heads(architecture, candidate.model);
  add_whisper_cpp_obstacles(found, candidate.tokenizer);
  return found;
}

std::string export_whisper(const ExportJob& job) {
  const ArchitectureMatch found = best_match(fit_whisper, job);
  const std::unique_ptr<Transformer> model = rewrite(*load_transformer(job.source), found.native);
  write_whisper_cpp(job.path, found, *model, job.source.text_tokenizer());
  const std::optional<std::string> language = trained_language(job.source);
  return type_note(found) + (language ? ", for whisper.cpp with -l " + *language : "");
}

std::string whisper_command(const StoredModel& stored, const std::string& file) {
  return fmt::format("whisper-cli -m {} -l {} -f speech.wav", shell_quoted(file),
                     trained_language(stored).value_or("auto"));
}

// ---- ONNX

// Whether its block has an ONNX form shows only when the model runs.
std::string onnx_obstacles(const ExportCandidate& candidate) {
  return candidate.model.reads_text() ? "" : "A model of speech has no ONNX export";
}

std::string export_onnx(const ExportJob& job) {
  return write_onnx_files({job.path, job.out, job.format(), job.kv_cache},
                          *load_transformer(job.source), job.source);
}

}  // namespace

const std::vector<Exporter>& exporters() {
  using enum NumberFormat;
  static const std::vector<Exporter> table = {
      {.name = "hf",
       .number_formats = {kF32, kF16, kBF16},
       .is_folder = true,
       .keeps_unused_weights = true,
       .obstacles = hf_obstacles,
       .write = export_hf,
       .files = [](const fs::path& out) { return files_of_folder(out, "model.safetensors"); },
       .check_is_earlier_export = check_is_earlier_hf,
       .caveat = hf_caveat},
      {.name = "gguf",
       .number_formats = {kF32, kF16, kBF16, kQ8},
       .obstacles = obstacles_of_best_match<fit_gguf>,
       .write = export_gguf,
       .files = gguf_files,
       .check_is_earlier_export = check_is_earlier_gguf,
       .command = llama_command,
       .caveat = gguf_caveat},
      {.name = "onnx",
       .number_formats = {kF32, kF16, kBF16},
       .takes_kv_cache = true,
       .obstacles = onnx_obstacles,
       .write = export_onnx,
       .files = onnx_files,
       .check_is_earlier_export = check_is_earlier_onnx},
      {.name = "peft",
       .number_formats = {kF32, kF16, kBF16},
       .is_folder = true,
       .obstacles = peft_obstacles,
       .write = export_peft,
       .files =
           [](const fs::path& out) { return files_of_folder(out, "adapter_model.safetensors"); },
       .check_is_earlier_export = check_is_earlier_peft,
       .is_niche = true},
      {.name = "whisper",
       .number_formats = {kF16},
       .obstacles = obstacles_of_best_match<fit_whisper>,
       .write = export_whisper,
       .files = just_the_file,
       .check_is_earlier_export =
           [](const fs::path& out) {
             check_replaceable(out, is_our_whisper_cpp(out), "a whisper.cpp export");
           },
       .command = whisper_command,
       .is_niche = true}};
  return table;
}

}  // namespace tapeformer
