#pragma once

// An ONNX export as a whole: the graphs, and the files that go beside them.

#include <filesystem>

#include "train/formats/number_formats.h"
#include "train/formats/stored_model.h"

namespace tapeformer {

struct OnnxExport {
  std::filesystem::path path;  // to write
  std::filesystem::path out;   // where that will be moved to
  NumberFormat format;
  bool kv_cache;
};

// Returns the end of the closing message, which names the other files.
std::string write_onnx_files(const OnnxExport& job, const Transformer& model,
                             const StoredModel& source);

// Those that an export to `out` replaces.
Paths onnx_files(const std::filesystem::path& out);
void check_is_earlier_onnx(const std::filesystem::path& out);

}  // namespace tapeformer
