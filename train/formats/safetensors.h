#pragma once

#include <filesystem>
#include <functional>
#include <map>

#include "train/formats/metadata.h"
#include "train/formats/number_formats.h"

namespace tapeformer {

// A tensor to write. Its values are made only when its turn comes.
struct LazyTensor {
  std::string name;
  Shape shape;
  std::function<Tensor()> values;
};
// `as_they_are` keep their own types.
void write_safetensors(const std::filesystem::path& path, const std::vector<LazyTensor>& tensors,
                       NumberFormat format, const std::vector<RawTensor>& as_they_are = {});

struct StoredTensor {
  std::filesystem::path file;
  std::string name, dtype;
  Shape shape;
  int64_t offset = 0, bytes = 0;

  // As f32. Throws if it is not f32, f16 or bf16.
  Tensor read() const;
  RawTensor raw() const;
};
// The same for one in memory.
Tensor values_of(const RawTensor& tensor);

// The tensors of model.safetensors or of its shards, by name. Each lies within its file.
std::map<std::string, StoredTensor> list_safetensors(const std::filesystem::path& folder,
                                                     const std::string& stem = "model");

}  // namespace tapeformer
