#pragma once

#include <filesystem>

#include "core/tensor.h"
#include "train/io/files.h"

namespace tapeformer {

// Writes an f32 tensor in NumPy's .npy format.
void write_npy(const std::filesystem::path& path, const Tensor& tensor);

// The same for a matrix whose rows come one by one. They wait in a temporary file, since the header
// must give their number.
class NpyRows {
 public:
  NpyRows(const std::filesystem::path& path, int64_t columns);

  void add(std::span<const float> row);
  void commit();

 private:
  AtomicFile file_;
  FileHandle waiting_;
  int64_t rows_ = 0, columns_;
};

}  // namespace tapeformer
