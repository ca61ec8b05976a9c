#pragma once

// The table of export formats. All that differs between them is in their entries.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "train/formats/number_formats.h"
#include "train/formats/stored_model.h"

namespace tapeformer {

// A model that may be exported. One that is only a config so far has an empty `source`.
struct ExportCandidate {
  const ModelConfig& model;
  const Tokenizer* tokenizer;  // may be null
  const StoredModel& source;
};

// One export of a model that has no obstacles.
struct ExportJob : ExportCandidate {
  std::filesystem::path path;                // the folder or file to write
  std::optional<NumberFormat> asked_format;  // from --dtype
  std::filesystem::path out;                 // where `path` will be moved to
  bool kv_cache = false;

  NumberFormat format() const { return asked_format.value_or(NumberFormat::kF32); }
};

struct Exporter {
  std::string name;  // for --format
  std::vector<NumberFormat> number_formats;
  bool is_folder = false;
  // Whether it can pass on what a published model has and we do not compute: a head that we lack,
  // and the rows that pad the vocabulary.
  bool keeps_unused_weights = false;
  bool takes_kv_cache = false;  // the option --kv-cache

  // A sentence on what keeps the model from this format, or nothing.
  std::string (*obstacles)(const ExportCandidate&);
  // Returns the end of the closing message, such as ", as the model type llama".
  std::string (*write)(const ExportJob&);
  // Every file that an export to `out` may have.
  Paths (*files)(const std::filesystem::path& out);
  // Throws an InputError if `out` holds anything but an earlier export in this format.
  void (*check_is_earlier_export)(const std::filesystem::path& out);
  // Optional: a shell command that runs the exported file.
  std::string (*command)(const StoredModel& source, const std::string& file) = nullptr;
  // Optional, for a model with no obstacles: a sentence on any reader that cannot run the export.
  std::string (*caveat)(const ExportCandidate&) = nullptr;
  // Whether it is for only a few models, so that the others need not be told why they cannot use
  // it.
  bool is_niche = false;
};

const std::vector<Exporter>& exporters();

}  // namespace tapeformer
