#include "train/models/export.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "train/config/config_file.h"
#include "train/config/config_value.h"
#include "train/formats/exported_tokenizer.h"
#include "train/formats/gguf.h"
#include "train/formats/hugging_face.h"
#include "train/formats/hugging_face_files.h"
#include "train/formats/onnx.h"
#include "train/formats/peft_export.h"
#include "train/formats/whisper_cpp.h"
#include "train/io/files.h"
#include "train/io/progress.h"
#include "train/models/compute.h"
#include "train/models/export_check.h"
#include "train/models/export_place.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// transformers would give a qwen2 model Qwen2's own tokenizer. Any other keeps its ids only as a
// llama, which has the biases of Q, K and V if it also has all the others, as zeros.
bool must_avoid_qwen2(const Tokenizer* tokenizer, const StoredModel& source) {
  const bool only_imported =
      !was_trained_here(source) && source.metadata.files.contains("config.json");
  return tokenizer != nullptr && !only_imported && !reads_text_as_qwen2(*tokenizer);
}

// The architecture with the fewest obstacles, of the model's own family if there is one.
ArchitectureMatch best_match(const std::string& format, const ModelConfig& model,
                             const Tokenizer* tokenizer, const StoredModel& source = {}) {
  const bool avoids_qwen2 = format == "hf" && must_avoid_qwen2(tokenizer, source);
  std::vector<ArchitectureMatch> matches;
  for (const Architecture& architecture : architectures()) {
    const std::string_view type = architecture.model_type;
    if (avoids_qwen2 && type == "qwen2") continue;
    if (format == "gguf" && !architecture.gguf) continue;
    if (format == "whisper" && format != type) continue;
    ModelConfig asked = model;
    asked.bias |= avoids_qwen2 && type == "llama" && model.qkv_bias;
    matches.push_back(match(architecture, asked));
    if (format == "whisper") add_whisper_cpp_obstacles(matches.back(), tokenizer);
    if (format == "gguf") add_gguf_obstacles(matches.back(), tokenizer);
    if (format != "gguf" && architecture.heads_divide_width && model.width % model.heads != 0) {
      matches.back().obstacles.push_back(
          fmt::format("model.width is {}, where it needs a multiple of model.heads ({})",
                      model.width, model.heads));
    }
  }
  return *std::ranges::min_element(matches, {}, [&](const ArchitectureMatch& candidate) {
    return std::tuple(candidate.native.family != model.family, candidate.obstacles.size(),
                      !came_as(*candidate.architecture, source));
  });
}

int chosen(const std::string& flag, const std::string& word,
           const std::vector<std::string>& names) {
  try {
    return choice_index(names).read({{word}});
  } catch (const InputError& error) {
    refuse("{}: {}", flag, error.what());
  }
}

// One export. Each of the functions that write one returns the end of its closing message.
struct Job {
  const StoredModel& source;
  const ArchitectureMatch& found;
  fs::path path;
  std::optional<NumberFormat> asked_format;

  NumberFormat format() const { return asked_format.value_or(NumberFormat::kF32); }
  std::string type_note() const {
    return fmt::format(", as the model type {}", found.architecture->model_type);
  }
};

std::string export_folder(const Job& job) {
  std::unique_ptr<Transformer> model = load_transformer(job.source);
  const Tensor expected = probe_outputs(*model);
  model = rewrite(*model, job.found.native);
  write_hugging_face(job.path, job.found, *model, job.source, job.asked_format);
  model.reset();  // its memory serves for the copy that is read back
  check_read_back(job.path, job.source, expected, job.format());
  return job.type_note();
}

std::string export_adapter(const Job& job) {
  std::unique_ptr<Transformer> model = job.source.load_with_adapters();
  const std::string base = checked_base(job.source, *model);
  const Tensor expected = probe_outputs(*model);
  write_peft(job.path, job.found, *model, job.source.lora, base,
             files_beside_weights(job.found, job.source, job.asked_format), job.format());
  model.reset();
  check_read_back(job.path, job.source, expected, job.format());
  return ", an adapter for " + base;
}

std::string export_onnx(const Job& job) {
  const StoredModel& source = job.source;
  write_onnx(job.path, *load_transformer(source), source, job.format());
  const std::string tokenizer = standalone_tokenizer(source);
  if (tokenizer.empty()) return "";
  const fs::path file = tokenizer_beside(job.path);
  write_file(file, tokenizer);
  return fmt::format(", and {} beside it", file.filename().string());
}

// For llama.cpp or whisper.cpp.
std::string export_for_ggml(const Job& job, const std::string& format) {
  const std::unique_ptr<Transformer> model =
      rewrite(*load_transformer(job.source), job.found.native);
  if (format == "gguf") {
    write_gguf(job.path, job.found, *model, job.source, job.format());
    return job.type_note();
  }
  write_whisper_cpp(job.path, job.found, *model, job.source.text_tokenizer());
  const std::optional<std::string> language = trained_language(job.source);
  return job.type_note() + (language ? ", for whisper.cpp with -l " + *language : "");
}

void note_prompt_format(const StoredModel& source) {
  if (!source.tokenizer) return;
  const std::shared_ptr<const Task> task = make_task(source.config, *source.tokenizer);
  if (!task->prompting().answers() || task->prompting().chat_template().empty()) return;
  note(fmt::format(
      "this model answers a prompt that ends in {}. The export's chat template adds that",
      source.tokenizer->bytes_of(task->prompting().prompt({}).tokens.back())));
}

}  // namespace

std::vector<std::string> export_formats(const ModelConfig& model, const Tokenizer* tokenizer) {
  std::vector<std::string> formats;
  for (const char* format : {"hf", "gguf", "whisper"}) {
    if (best_match(format, model, tokenizer).obstacles.empty()) formats.emplace_back(format);
  }
  if (model.reads_text()) formats.emplace_back("onnx");
  return formats;
}

void export_model(StoredModel source, const std::string& format_name, const fs::path& out,
                  const std::optional<std::string>& dtype) {
  const std::vector<std::string> formats = {"hf", "gguf", "onnx", "peft", "whisper"};
  const std::string& format = formats[chosen("--format", format_name, formats)];
  std::optional<NumberFormat> numbers;
  if (dtype)
    numbers = static_cast<NumberFormat>(chosen("--dtype", *dtype, {"f32", "f16", "bf16", "q8_0"}));
  if (numbers == NumberFormat::kQ8 && format != "gguf")
    refuse("--dtype q8_0 is for --format gguf only");
  if (format == "whisper" && numbers.value_or(NumberFormat::kF16) != NumberFormat::kF16)
    refuse("--format whisper has only --dtype f16");
  ModelConfig& config = source.config.model;
  if (format == "onnx" && !config.reads_text())
    refuse("a model of speech has no ONNX export. Use hf or whisper");
  if (format == "peft" && !source.load_with_adapters) {
    refuse(
        "--format peft is for the folder or checkpoint of a run with lora.rank. Export this model "
        "as hf");
  }
  if (format != "hf") check_has_head(source);  // only transformers has a place for one that we lack
  // An imported model that is exported without training keeps its padded vocabulary size.
  if (format == "hf" && source.stored_vocabulary) config.vocab_size = source.stored_vocabulary;
  const Tokenizer* tokenizer = source.tokenizer ? &*source.tokenizer : nullptr;
  const ArchitectureMatch found = best_match(format, config, tokenizer, source);
  if (format != "onnx" && !found.obstacles.empty()) {
    refuse("{} cannot hold this model. The nearest type is {}, but {}. It can be exported as {}",
           format, found.architecture->model_type, fmt::join(found.obstacles, "; "),
           fmt::join(export_formats(config, tokenizer), " or "));
  }
  const UseCompute in_use(choose_compute(source.config).in_f32());
  const ExportPlace place(format, out, source);
  const Job job{source, found, place.staged(), numbers};
  const std::string detail = format == "hf"     ? export_folder(job)
                             : format == "peft" ? export_adapter(job)
                             : format == "onnx" ? export_onnx(job)
                                                : export_for_ggml(job, format);
  check_for_stop();
  place.commit();
  note("wrote " + out.string() + detail);
  note_prompt_format(source);
}

}  // namespace tapeformer
