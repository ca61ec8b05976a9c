#include "train/models/export.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "train/formats/gguf.h"
#include "train/formats/hugging_face.h"
#include "train/formats/onnx.h"
#include "train/io/files.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// The architecture with the fewest obstacles, of the model's own family if there is one.
Match best_match(const std::string& format, const ModelConfig& model, const Tokenizer* tokenizer) {
  std::vector<Match> matches;
  for (const Architecture& architecture : architectures()) {
    if (format == "gguf" && !architecture.gguf) continue;
    matches.push_back(match(architecture, model));
    if (format == "gguf") add_gguf_obstacles(matches.back(), tokenizer);
  }
  return *std::ranges::min_element(matches, {}, [&](const Match& candidate) {
    return std::pair(candidate.native.family != model.family, candidate.obstacles.size());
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

// An export replaces an earlier export, and nothing else.
void check_destination(const std::string& format, const fs::path& out) {
  if (!fs::exists(out)) return;
  if (format == "gguf") return check_replaceable(out, "GGUF", "a GGUF file");
  if (format == "onnx")
    return check_replaceable(out, "\x08", "an ONNX file");  // its first field's tag
  const bool ours = fs::exists(out / "config.json") &&
                    read_file(out / "config.json").find(kObjectiveKey) != std::string::npos;
  if (!fs::is_directory(out) || (!fs::is_empty(out) && !ours)) {
    refuse("--out {} holds something other than an earlier export. Choose another", out.string());
  }
}

}  // namespace

std::vector<std::string> export_formats(const ModelConfig& model, const Tokenizer* tokenizer) {
  std::vector<std::string> formats;
  for (const char* format : {"hf", "gguf"}) {
    if (best_match(format, model, tokenizer).obstacles.empty()) formats.emplace_back(format);
  }
  formats.emplace_back("onnx");
  return formats;
}

void export_model(const StoredModel& stored, const std::string& format, const fs::path& out,
                  NumberFormat numbers) {
  if (numbers == NumberFormat::kQ8 && format != "gguf")
    refuse("--dtype q8_0 is for --format gguf only");
  const Tokenizer* tokenizer = stored.has_tokenizer() ? &stored.tokenizer() : nullptr;
  const Match found = best_match(format, stored.config().model, tokenizer);
  if (format != "onnx" && !found.obstacles.empty()) {
    refuse("{} cannot hold this model. The nearest type is {}, but {}. It can be exported as {}",
           format, found.architecture->model_type, fmt::join(found.obstacles, "; "),
           fmt::join(export_formats(stored.config().model, tokenizer), " or "));
  }
  fs::path place = fs::absolute(out).lexically_normal();
  if (!place.has_filename()) place = place.parent_path();
  check_destination(format, place);
  std::unique_ptr<Transformer> model = stored.load();
  if (format != "onnx") model = rewrite(*model, found.native);

  const Staging staging(place);
  const fs::path file = staging.folder() / place.filename();
  if (format == "hf") write_hugging_face(staging.folder(), found, *model, stored.source(), numbers);
  if (format == "gguf") write_gguf(file, found, *model, tokenizer, numbers);
  const std::string tokenizer_file = place.stem().string() + ".tokenizer.json";
  if (format == "onnx") write_onnx(file, *model, numbers);
  if (format == "onnx" && tokenizer != nullptr)
    write_file(staging.folder() / tokenizer_file, tokenizer->json());
  if (format == "hf") {
    for (const char* stale : {"tokenizer.json", "tokenizer_config.json"}) fs::remove(place / stale);
  }
  staging.move_to(format == "hf" ? place : place.parent_path());
  if (format != "onnx")
    note(fmt::format("wrote {}, as the model type {}", out.string(),
                     found.architecture->model_type));
  if (format == "onnx")
    note(fmt::format("wrote {}{}", out.string(),
                     tokenizer != nullptr ? ", and " + tokenizer_file + " beside it" : ""));
}

}  // namespace tapeformer
