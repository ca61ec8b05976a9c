#include "train/io/npy.h"

#include <cstring>

#include "core/check.h"

namespace tapeformer {
namespace {

constexpr std::string_view kNpyStart("\x93NUMPY\x01\x00", 8);  // the magic and the version

std::string npy_header(const Shape& shape) {
  std::string header = "{'descr': '<f4', 'fortran_order': False, 'shape': (";
  for (const int64_t size : shape) header += fmt::format("{}, ", size);
  header += ")}";
  header.append(63 - (kNpyStart.size() + 2 + header.size()) % 64, ' ').push_back('\n');
  return std::string(kNpyStart) + bytes_of_number(static_cast<uint16_t>(header.size())) + header;
}

// NumPy itself puts a comma after the shape, and none after a last size but the only one.
std::filesystem::path replaceable_npy(const std::filesystem::path& path) {
  const std::string existing = start_of_file(path, 128);
  check_replaceable(path,
                    existing.starts_with(kNpyStart) && existing.find(", )}") != std::string::npos,
                    "a .npy file");
  return path;
}

}  // namespace

void write_npy(const std::filesystem::path& path, const Tensor& tensor) {
  AtomicFile file(replaceable_npy(path));
  file.write(npy_header(tensor.shape()));
  file.write(bytes_of(tensor.floats()));
  file.commit();
}

NpyRows::NpyRows(const std::filesystem::path& path, int64_t columns)
    : file_(replaceable_npy(path)), waiting_(std::tmpfile(), std::fclose), columns_(columns) {
  check(waiting_ != nullptr, "cannot make a temporary file: {}", std::strerror(errno));
}

void NpyRows::add(std::span<const float> row) {
  if (std::fwrite(row.data(), sizeof(float), row.size(), waiting_.get()) != row.size())
    fail("cannot write a temporary file: {}", std::strerror(errno));
  ++rows_;
}

void NpyRows::commit() {
  file_.write(npy_header({rows_, columns_}));
  if (std::fseek(waiting_.get(), 0, SEEK_SET) != 0)
    fail("cannot write a temporary file: {}", std::strerror(errno));
  std::string row(columns_ * sizeof(float), '\0');
  for (int64_t i = 0; i < rows_; ++i) {
    if (std::fread(row.data(), 1, row.size(), waiting_.get()) != row.size())
      fail("cannot read a temporary file: {}", std::strerror(errno));
    file_.write(row);
  }
  file_.commit();
}

}  // namespace tapeformer
