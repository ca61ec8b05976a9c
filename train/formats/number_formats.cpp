#include "train/formats/number_formats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/check.h"
#include "core/tensor_internals.h"
#include "train/io/files.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

constexpr uint32_t kExponentGap = (127 - 15) << 23;  // between the biases of f32 and f16

uint16_t to_f16(float value, const std::string& name) {
  const float size = std::abs(value);
  if (!(size < 65520))
    refuse("{} holds {}, which f16 cannot. Use --dtype bf16 or f32", name, value);
  const uint32_t bits = std::bit_cast<uint32_t>(size) - kExponentGap;
  const uint32_t rest =
      size < 0x1p-14F ? std::lrint(size * 0x1p24F) : (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
  return (std::signbit(value) ? 0x8000 : 0) | rest;
}

float from_f16(uint16_t half) {
  const uint32_t rest = half & 0x7FFF;
  float size = std::bit_cast<float>((rest << 13) + (rest >= 0x7C00 ? 2 : 1) * kExponentGap);
  if (rest < 0x400) size = static_cast<float>(rest) * 0x1p-24F;
  return half >= 0x8000 ? -size : size;
}

std::string to_q8(std::span<const float> values, const std::string& name) {
  std::string bytes;
  for (; !values.empty(); values = values.subspan(kQ8Block)) {
    float largest = 0;
    for (const float value : values.first(kQ8Block)) largest = std::max(largest, std::abs(value));
    bytes += bytes_of_number(to_f16(largest / 127, name));
    for (const float value : values.first(kQ8Block)) {
      bytes += static_cast<char>(largest > 0 ? std::lrint(127 * (value / largest)) : 0);
    }
  }
  return bytes;
}

}  // namespace

int64_t encoded_size(int64_t elements, NumberFormat format) {
  if (format == NumberFormat::kQ8) return elements / kQ8Block * (kQ8Block + 2);
  return elements * (format == NumberFormat::kF32 ? 4 : 2);
}

std::string encode_numbers(const Tensor& values, NumberFormat format, const std::string& name) {
  check_for_stop();
  if (!std::ranges::all_of(values.floats(), [](float x) { return std::isfinite(x); })) {
    refuse("{} holds a value that is not finite, so this model would give only NaNs", name);
  }
  if (format == NumberFormat::kQ8) return to_q8(values.floats(), name);
  if (format == NumberFormat::kF16) {
    std::vector<uint16_t> halves;
    for (const float value : values.floats()) halves.push_back(to_f16(value, name));
    return std::string(bytes_of(std::span(halves)));
  }
  const Tensor converted = values.to(format == NumberFormat::kF32 ? DType::kF32 : DType::kBF16);
  return {static_cast<const char*>(TensorInternals::host_address(converted, false)),
          static_cast<size_t>(encoded_size(values.elements(), format))};
}

Tensor decode_numbers(std::string_view bytes, NumberFormat format, const Shape& shape) {
  check(format != NumberFormat::kQ8 && std::ssize(bytes) == encoded_size(shape.elements(), format),
        "{} bytes cannot be read as a tensor of {}", bytes.size(), shape);
  Tensor tensor = Tensor::empty(shape, format == NumberFormat::kBF16 ? DType::kBF16 : DType::kF32);
  if (format != NumberFormat::kF16) {
    std::memcpy(TensorInternals::host_address(tensor, true), bytes.data(), bytes.size());
    return tensor.to(DType::kF32);
  }
  for (float& value : tensor.mutable_floats()) {
    value = from_f16(static_cast<uint8_t>(bytes[0]) | static_cast<uint8_t>(bytes[1]) << 8);
    bytes.remove_prefix(2);
  }
  return tensor;
}

}  // namespace tapeformer
