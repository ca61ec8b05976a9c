#include "train/io/npy.h"

#include <fmt/ranges.h>

#include "train/io/files.h"

namespace tapeformer {

void write_npy(const std::filesystem::path& path, const Tensor& tensor) {
  constexpr std::string_view kMagicAndVersion("\x93NUMPY\x01\x00", 8);
  std::string header = "{'descr': '<f4', 'fortran_order': False, 'shape': (";
  for (const int64_t size : tensor.shape()) header += fmt::format("{}, ", size);
  header += ")}";
  header.append(63 - (kMagicAndVersion.size() + 2 + header.size()) % 64, ' ').push_back('\n');
  // NumPy itself puts a comma after the shape, and none after a last size but the only one.
  const std::string existing = start_of_file(path, 128);
  check_replaceable(
      path, existing.starts_with(kMagicAndVersion) && existing.find(", )}") != std::string::npos,
      "a .npy file");
  AtomicFile file(path);
  file.write(kMagicAndVersion);
  file.write(bytes_of_number(static_cast<uint16_t>(header.size())) + header);
  file.write(bytes_of(tensor.floats()));
  file.commit();
}

}  // namespace tapeformer
