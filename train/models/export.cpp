#include "train/models/export.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "train/config/config_file.h"
#include "train/config/config_value.h"
#include "train/formats/gguf.h"
#include "train/formats/hugging_face.h"
#include "train/formats/hugging_face_files.h"
#include "train/formats/onnx.h"
#include "train/formats/peft.h"
#include "train/formats/whisper_cpp.h"
#include "train/io/files.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// The architecture with the fewest obstacles, of the model's own family if there is one.
Match best_match(const std::string& format, const ModelConfig& model, const Tokenizer* tokenizer,
                 const ModelSource& source = {}) {
  std::vector<Match> matches;
  for (const Architecture& architecture : architectures()) {
    if (format == "gguf" && !architecture.gguf) continue;
    if (format == "whisper" && format != architecture.model_type) continue;
    matches.push_back(match(architecture, model));
    if (format == "whisper") add_whisper_cpp_obstacles(matches.back(), tokenizer);
    if (format == "gguf") add_gguf_obstacles(matches.back(), tokenizer);
    if (format != "gguf" && architecture.heads_divide_width && model.width % model.heads != 0) {
      matches.back().obstacles.push_back(
          fmt::format("model.width is {}, where it needs a multiple of model.heads ({})",
                      model.width, model.heads));
    }
  }
  return *std::ranges::min_element(matches, {}, [&](const Match& candidate) {
    return std::tuple(candidate.native.family != model.family, candidate.obstacles.size(),
                      !came_as(*candidate.architecture, source));
  });
}

// Files gather in a folder beside their place, and move there only when all are whole.
class Staging {
 public:
  explicit Staging(const fs::path& out) : folder_(out.string() + ".partial-export") {
    std::error_code error;
    fs::remove_all(folder_, error);
    fs::create_directories(folder_, error);
    if (error) refuse("cannot write {}: {}", out.string(), error.message());
  }
  ~Staging() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  const fs::path& folder() const { return folder_; }
  void move_to(const fs::path& destination) const {
    fs::create_directories(destination);
    for (const fs::directory_entry& file : std::set(fs::directory_iterator(folder_), {})) {
      fs::rename(file, destination / file.path().filename());
    }
  }

 private:
  fs::path folder_;
};

fs::path tokenizer_beside(const fs::path& onnx) {
  return fs::path(onnx).replace_extension(".tokenizer.json");
}

// An export replaces an earlier export, and nothing else.
void check_destination(const std::string& format, const fs::path& out) {
  if (format == "gguf") return check_replaceable(out, is_our_gguf(out), "a GGUF export");
  if (format == "whisper")
    return check_replaceable(out, is_our_whisper_cpp(out), "a whisper.cpp export");
  if (format == "onnx") {
    for (const fs::path& file : {out, tokenizer_beside(out), fs::path(out) += ".data"})
      check_replaceable(file, is_our_onnx(out), "part of an ONNX export");
    return;
  }
  if (!fs::exists(out) || (fs::is_directory(out) && fs::is_empty(out))) return;
  if (format == "peft") {
    if (fs::exists(out / kPeftNotes)) return;
    refuse("--out {} holds something other than an earlier adapter of ours. Choose another",
           out.string());
  }
  // When transformers saves one of our exports again, it keeps our key and adds its version.
  const Json config = Json::parse(start_of_file(out / "config.json", 1 << 20), nullptr, false);
  if (!config.contains(kObjectiveKey) || config.contains("transformers_version")) {
    refuse("--out {} holds something other than an earlier export. Choose another", out.string());
  }
}

int chosen(const std::string& flag, const std::string& word,
           const std::vector<std::string>& names) {
  try {
    return choice_index(names).read({{word}});
  } catch (const InputError& error) {
    refuse("{}: {}", flag, error.what());
  }
}

// An adapter is of use only with the very model that it was trained on.
std::string base_of_adapter(const ModelSource& source, const Match& found) {
  if (!source.load_with_adapters)
    refuse(
        "--format peft is for the folder or checkpoint of a run with lora.rank. Export this model "
        "as hf");
  const std::string base =
      source.config.init_from.empty() ? "" : source.config.init_from[0].string();
  const bool on_hub = base.starts_with(kHubPrefix);
  if (!came_as(*found.architecture, source) ||
      !(on_hub || fs::exists(fs::path(base) / "config.json"))) {
    refuse(
        "an adapter needs a Hugging Face model as its base, and init_from was {}. Export this "
        "model as hf, which merges it",
        base.empty() ? "not set" : base);
  }
  if (member(source.description.json("config.json"), "vocab_size") <
      source.config.model.vocab_size.value_or(0))
    refuse(
        "this run added tokens to its base, and an adapter has no place for them. Export it as hf");
  return base.substr(on_hub ? kHubPrefix.size() : 0);
}

void note_prompt_format(const ModelSource& source) {
  if (!source.tokenizer) return;
  const std::shared_ptr<const Task> task = make_task(source.config, *source.tokenizer);
  if (!task->answers() || task->chat_template().empty()) return;
  note(fmt::format(
      "this model answers a prompt that ends in {}. The export's chat template adds that",
      source.tokenizer->bytes_of(task->prompt({}).tokens.back())));
}

}  // namespace

std::vector<std::string> export_formats(const ModelConfig& model, const Tokenizer* tokenizer) {
  std::vector<std::string> formats;
  for (const char* format : {"hf", "gguf", "whisper"}) {
    if (best_match(format, model, tokenizer).obstacles.empty()) formats.emplace_back(format);
  }
  if (model.mel_bins == 0) formats.emplace_back("onnx");
  return formats;
}

void export_model(ModelSource source, const std::string& format_name, const fs::path& out,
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
  if (format == "onnx" && config.mel_bins > 0)
    refuse("a model of speech has no ONNX export. Use hf or whisper");
  // A folder that only passes through keeps the rows that pad its vocabulary.
  if (format == "hf" && source.stored_vocabulary) config.vocab_size = source.stored_vocabulary;
  const Tokenizer* tokenizer = source.tokenizer ? &*source.tokenizer : nullptr;
  const Match found = best_match(format, config, tokenizer, source);
  if (format != "onnx" && !found.obstacles.empty()) {
    refuse("{} cannot hold this model. The nearest type is {}, but {}. It can be exported as {}",
           format, found.architecture->model_type, fmt::join(found.obstacles, "; "),
           fmt::join(export_formats(config, tokenizer), " or "));
  }
  fs::path place = fs::absolute(out).lexically_normal();
  if (!place.has_filename()) place = place.parent_path();
  check_destination(format, place);
  const bool is_folder = format == "hf" || format == "peft";
  const std::string base = format == "peft" ? base_of_adapter(source, found) : "";
  std::unique_ptr<Transformer> model =
      format == "peft" ? source.load_with_adapters() : load_model(source);
  if (format != "peft" && format != "onnx") model = rewrite(*model, found.native);

  const Staging staging(place);
  const fs::path file = staging.folder() / place.filename();
  std::string detail = fmt::format(", as the model type {}", found.architecture->model_type);
  if (format == "hf") write_hugging_face(staging.folder(), found, *model, source, numbers);
  if (format == "peft") {
    write_peft(staging.folder(), found, *model, source.lora, base,
               files_beside_weights(found, source, numbers), numbers.value_or(NumberFormat::kF32));
    detail = ", an adapter for " + base;
  }
  if (format == "gguf")
    write_gguf(file, found, *model, source, numbers.value_or(NumberFormat::kF32));
  if (format == "whisper") write_whisper_cpp(file, found, *model, tokenizer_of(source));
  if (format == "onnx") {
    write_onnx(file, *model, source, numbers.value_or(NumberFormat::kF32));
    const std::string json =
        tokenizer != nullptr ? tokenizer->json() : source.description.files["tokenizer.json"];
    if (!json.empty()) write_file(tokenizer_beside(file), json);
    detail = json.empty()
                 ? ""
                 : fmt::format(", and {} beside it", tokenizer_beside(file).filename().string());
  }
  check_for_stop();
  for (const std::string& stale : model_files()) {
    if (is_folder && stale != "config.json") fs::remove_all(place / stale);
  }
  staging.move_to(is_folder ? place : place.parent_path());
  note("wrote " + out.string() + detail);
  note_prompt_format(source);
}

}  // namespace tapeformer
