#include "train/models/export.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "train/config/config_value.h"
#include "train/formats/hugging_face.h"
#include "train/io/progress.h"
#include "train/models/compute.h"
#include "train/models/export_place.h"
#include "train/models/exporters.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

int chosen(const std::string& flag, const std::string& word,
           const std::vector<std::string>& names) {
  try {
    return choice_index(names).read({{word}});
  } catch (const InputError& error) {
    refuse("{}: {}", flag, error.what());
  }
}

const Exporter& exporter_named(const std::string& name) {
  std::vector<std::string> names;
  for (const Exporter& exporter : exporters()) names.push_back(exporter.name);
  return exporters()[chosen("--format", name, names)];
}

NumberFormat number_format_for(const Exporter& exporter, const std::string& dtype) {
  const std::vector<std::string> names = {"f32", "f16", "bf16", "q8_0"};  // as NumberFormat
  const auto format = static_cast<NumberFormat>(chosen("--dtype", dtype, names));
  if (std::ranges::count(exporter.number_formats, format) > 0) return format;
  std::vector<std::string> offered;
  offered.reserve(exporter.number_formats.size());
  for (const NumberFormat each : exporter.number_formats)
    offered.push_back(names[static_cast<size_t>(each)]);
  refuse("--format {} has no --dtype {}. Use {}", exporter.name, dtype, fmt::join(offered, " or "));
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
  const StoredModel unstored;
  for (const Exporter& exporter : exporters()) {
    if (exporter.obstacles({model, tokenizer, unstored}).empty()) formats.push_back(exporter.name);
  }
  return formats;
}

std::string command_for_export(const StoredModel& source, const std::string& format_name,
                               const fs::path& out) {
  const Exporter& exporter = exporter_named(format_name);
  return exporter.command != nullptr ? exporter.command(source, out.string()) : "";
}

void export_model(StoredModel source, const std::string& format_name, const fs::path& out,
                  const std::optional<std::string>& dtype, bool kv_cache) {
  const Exporter& exporter = exporter_named(format_name);
  if (kv_cache && !exporter.takes_kv_cache)
    refuse("--kv-cache is for --format onnx. The readers of {} keep a cache unasked",
           exporter.name);
  const auto numbers = dtype ? std::optional(number_format_for(exporter, *dtype)) : std::nullopt;
  ModelConfig& config = source.config.model;
  if (!exporter.keeps_unused_weights) check_has_head(source);
  // An imported model that is exported without training keeps its padded vocabulary size.
  if (exporter.keeps_unused_weights && source.stored_vocabulary)
    config.vocab_size = source.stored_vocabulary;
  const ExportCandidate candidate{config, source.tokenizer ? &*source.tokenizer : nullptr, source};
  if (const std::string obstacles = exporter.obstacles(candidate); !obstacles.empty()) {
    const std::vector<std::string> others = export_formats(config, candidate.tokenizer);
    refuse("{} cannot hold this model. {}. It can be exported {}{}", exporter.name, obstacles,
           others.empty() ? "in no format" : "as ", fmt::join(others, " or "));
  }
  const UseCompute in_use(choose_compute(source.config).in_f32());
  const ExportPlace place(exporter, out, source);
  const std::string detail =
      exporter.write({candidate, place.staged(), numbers, place.destination(), kv_cache});
  check_for_stop();
  place.commit();
  note("wrote " + out.string() + detail);
  note_prompt_format(source);
}

}  // namespace tapeformer
