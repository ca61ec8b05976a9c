#pragma once

// The key-value section of a GGUF file.

#include <span>
#include <string>
#include <vector>

#include "train/io/files.h"

namespace tapeformer {

inline std::string gguf_string(std::string_view text) {
  return bytes_of_number(uint64_t{text.size()}) + std::string(text);
}

// llama.cpp is strict about types: counts are u32 and reals f32.
class GgufKeys {
 public:
  void count(const std::string& key, int64_t value) {
    add(key, kU32, bytes_of_number(static_cast<uint32_t>(value)));
  }
  void integer(const std::string& key, int32_t value) { add(key, kI32, bytes_of_number(value)); }
  void real(const std::string& key, double value) {
    add(key, kF32, bytes_of_number(static_cast<float>(value)));
  }
  void flag(const std::string& key, bool value) { add(key, kBool, bytes_of_number(value)); }
  void text(const std::string& key, std::string_view value) {
    add(key, kString, gguf_string(value));
  }
  void integers(const std::string& key, const std::vector<int32_t>& values) {
    add_array(key, kI32, values.size(), std::string(bytes_of(std::span(values))));
  }
  void texts(const std::string& key, const std::vector<std::string>& values) {
    std::string elements;
    for (const std::string& value : values) elements += gguf_string(value);
    add_array(key, kString, values.size(), elements);
  }

  const std::string& bytes() const { return bytes_; }
  uint64_t size() const { return size_; }

 private:
  enum Type : uint32_t { kU32 = 4, kI32 = 5, kF32 = 6, kBool = 7, kString = 8, kArray = 9 };

  void add(const std::string& key, Type type, const std::string& value) {
    bytes_ += gguf_string(key) + bytes_of_number(type) + value;
    ++size_;
  }
  void add_array(const std::string& key, Type type, uint64_t size, const std::string& elements) {
    add(key, kArray, bytes_of_number(type) + bytes_of_number(size) + elements);
  }

  std::string bytes_;
  uint64_t size_ = 0;
};

}  // namespace tapeformer
