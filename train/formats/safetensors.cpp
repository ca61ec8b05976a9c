#include "train/formats/safetensors.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <set>

#include "train/io/files.h"
#include "train/io/json.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLargestHeader = 100 << 20;
constexpr std::array<std::string_view, 3> kTypeNames = {"F32", "F16", "BF16"};  // as NumberFormat

std::string read_part(const fs::path& file, int64_t offset, int64_t count) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) refuse("cannot read {}: {}", file.string(), std::strerror(errno));
  if (count > static_cast<int64_t>(fs::file_size(file)) - offset)
    refuse("{} is cut short", file.string());
  std::string bytes(count, '\0');
  if (!stream.seekg(offset).read(bytes.data(), count)) refuse("cannot read {}", file.string());
  return bytes;
}

void list_file(const fs::path& file, std::map<std::string, StoredTensor>& tensors) {
  const auto length = number_from_bytes<uint64_t>(read_part(file, 0, sizeof(uint64_t)));
  if (length > kLargestHeader) {
    refuse("{} is not a safetensors file: its header would be over {} MiB", file.string(),
           kLargestHeader >> 20);
  }
  const int64_t start = 8 + static_cast<int64_t>(length);
  const Json header = parse_json(read_part(file, 8, start - 8), file.string());
  const int64_t size = static_cast<int64_t>(fs::file_size(file)) - start;
  for (const auto& entry : header.items()) {
    if (entry.key() == "__metadata__") continue;
    try {
      const std::array<int64_t, 2> range = entry.value().at("data_offsets");
      check(range[0] >= 0 && range[0] <= range[1], "its offsets are out of order");
      check(range[1] <= size, "the file is cut short");
      const std::vector<int64_t> sizes = entry.value().at("shape");
      tensors[entry.key()] = {file,         entry.key(),      entry.value().at("dtype"),
                              Shape(sizes), start + range[0], range[1] - range[0]};
    } catch (const std::exception& error) {
      refuse("{}: cannot read the tensor {}: {}", file.string(), entry.key(), error.what());
    }
  }
}

}  // namespace

void write_safetensors(const fs::path& path, const std::vector<LazyTensor>& tensors,
                       NumberFormat format, const std::vector<RawTensor>& as_they_are) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  const auto list = [&](const std::string& name, std::string_view type, const Shape& shape,
                        int64_t bytes) {
    header[name] = {{"dtype", type},
                    {"shape", std::vector(shape.begin(), shape.end())},
                    {"data_offsets", {offset, offset + bytes}}};
    offset += bytes;
  };
  for (const LazyTensor& tensor : tensors) {
    list(tensor.name, kTypeNames.at(static_cast<size_t>(format)), tensor.shape,
         encoded_size(tensor.shape.elements(), format));
  }
  for (const RawTensor& tensor : as_they_are)
    list(tensor.name, tensor.dtype, tensor.shape, std::ssize(tensor.bytes.view));
  std::string text = header.dump();
  text.append(7 - (text.size() + 7) % 8, ' ');
  AtomicFile file(path);
  file.write(bytes_of_number(uint64_t{text.size()}) + text);
  for (const LazyTensor& tensor : tensors)
    file.write(encode_numbers(tensor.values(), format, tensor.name));
  for (const RawTensor& tensor : as_they_are) file.write(tensor.bytes.view);
  file.commit();
}

RawTensor StoredTensor::raw() const {
  const SharedBytes whole = map_file(file);
  return {name, dtype, shape, {whole.owner, whole.view.substr(offset, bytes)}};
}

Tensor values_of(const RawTensor& tensor) {
  const auto* type = std::ranges::find(kTypeNames, tensor.dtype);
  if (type == kTypeNames.end())
    refuse("the tensor {} is {}, and not F32, F16 or BF16", tensor.name, tensor.dtype);
  const auto format = static_cast<NumberFormat>(type - kTypeNames.begin());
  if (std::ssize(tensor.bytes.view) != encoded_size(tensor.shape.elements(), format)) {
    refuse("the tensor {} has {} bytes, which is not {} of {}", tensor.name,
           tensor.bytes.view.size(), tensor.shape, tensor.dtype);
  }
  return decode_numbers(tensor.bytes.view, format, tensor.shape);
}

Tensor StoredTensor::read() const {
  const RawTensor stored = raw();
  try {
    return values_of(stored);
  } catch (const InputError& error) {
    refuse("{}: {}", file.string(), error.what());
  }
}

std::map<std::string, StoredTensor> list_safetensors(const fs::path& folder,
                                                     const std::string& stem) {
  const fs::path index = folder / (stem + ".safetensors.index.json");
  std::set<std::string> files = {stem + ".safetensors"};
  if (!fs::exists(folder / *files.begin())) {
    if (!fs::exists(index)) {
      refuse(
          "{} has no {}.safetensors. transformers' save_pretrained writes one from other formats",
          folder.string(), stem);
    }
    files.clear();
    const Json document = parse_json(read_file(index, kLargestHeader), index.string());
    for (const Json& shard : member(document, "weight_map")) {
      if (!shard.is_string() || shard.get<std::string>().find('/') != std::string::npos) {
        refuse("{}: the shard {} is not a file in this folder", index.string(), shard.dump());
      }
      files.insert(shard.get<std::string>());
    }
  }
  std::map<std::string, StoredTensor> tensors;
  for (const std::string& file : files) list_file(folder / file, tensors);
  return tensors;
}

}  // namespace tapeformer
