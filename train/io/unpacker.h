#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "train/io/files.h"

namespace tapeformer {

// The bytes of a file or pipe, unpacked if they start as gzip or zstd does.
class Unpacker {
 public:
  explicit Unpacker(const std::filesystem::path& path);

  // The next `size` bytes, or fewer at the end. Throws an InputError if the file is damaged.
  std::string read(size_t size);
  // "gzip", "zstd", or nothing for a plain file.
  const std::string& packing() const { return packing_; }

 private:
  std::string_view input();
  // Each fills some of `out`, and returns how much.
  size_t copy_some(std::span<char> out);
  size_t unpack_gzip(std::span<char> out);
  size_t unpack_zstd(std::span<char> out);
  [[noreturn]] void damaged(std::string_view cause) const;

  std::string name_, packing_;
  FileHandle file_;
  std::shared_ptr<void> stream_;  // zlib's or zstd's state
  std::string input_;
  size_t used_ = 0;         // of `input_`
  bool in_member_ = false;  // a packed file is a row of members, which zstd calls frames
  bool ended_ = false;
};

}  // namespace tapeformer
