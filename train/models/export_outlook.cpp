#include "train/models/export_outlook.h"

#include <fmt/ranges.h>

#include "train/models/exporters.h"

namespace tapeformer {
namespace {

// A sentence whose clauses are joined by semicolons, cut after the second.
std::string first_clauses(const std::string& sentence) {
  size_t end = sentence.find("; ");
  if (end != std::string::npos) end = sentence.find("; ", end + 1);
  return end == std::string::npos ? sentence
                                  : sentence.substr(0, end) + "; and more, which info lists";
}

}  // namespace

OrderedJson ExportOutlook::json() const {
  OrderedJson result = {{"export_formats", formats},
                        {"export_obstacles", OrderedJson::object()},
                        {"export_caveats", OrderedJson::object()}};
  for (const auto& [format, why] : obstacles) result["export_obstacles"][format] = why;
  for (const auto& [format, why] : caveats) result["export_caveats"][format] = why;
  return result;
}

std::string ExportOutlook::sentence() const {
  std::vector<std::string> named = formats;
  for (const auto& [format, why] : caveats)
    *std::ranges::find(named, format) += fmt::format(" ({})", first_clauses(why));
  std::string text = named.empty() ? "it will export in no format"
                                   : fmt::format("it will export as {}", fmt::join(named, ", "));
  for (const auto& [format, why] : obstacles) {
    const bool is_said = text.find(first_clauses(why)) != std::string::npos;
    text += fmt::format(". Not as {}{}", format,
                        is_said ? ", for the same reason" : ". " + first_clauses(why));
  }
  return text;
}

ExportOutlook export_outlook(const StoredModel& model) {
  const ExportCandidate candidate{model.config.model, model.tokenizer ? &*model.tokenizer : nullptr,
                                  model};
  ExportOutlook outlook;
  for (const Exporter& exporter : exporters()) {
    std::string obstacles;
    try {
      obstacles = exporter.obstacles(candidate);
    } catch (const InputError& error) {  // which an export would meet too. It must not end a run
      obstacles = error.what();
    }
    if (!obstacles.empty()) {
      if (!exporter.is_niche) outlook.obstacles.emplace_back(exporter.name, obstacles);
      continue;
    }
    outlook.formats.push_back(exporter.name);
    const std::string caveat = exporter.caveat != nullptr ? exporter.caveat(candidate) : "";
    if (!caveat.empty()) outlook.caveats.emplace_back(exporter.name, caveat);
  }
  return outlook;
}

}  // namespace tapeformer
