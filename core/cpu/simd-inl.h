// The vocabulary of the vector kernels. Highway compiles each kernel file once for every
// instruction set, so this header has a guard that toggles, in place of #pragma once.
#if defined(TAPEFORMER_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_SIMD_INL_H
#undef TAPEFORMER_SIMD_INL_H
#else
#define TAPEFORMER_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/cpu/backend.h"
#include "core/cpu/threads.h"

#undef TAPEFORMER_AVX512
#define TAPEFORMER_AVX512 (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using HalfWords = hn::Rebind<uint16_t, Floats>;
using Vec = hn::Vec<Floats>;

constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE int64_t round_up(int64_t value, int64_t unit) {
  return (value + unit - 1) / unit * unit;
}

HWY_INLINE Vec splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE float sum_of(Vec v) { return hn::GetLane(hn::SumOfLanes(Floats(), v)); }
HWY_INLINE float max_of(Vec v) { return hn::GetLane(hn::MaxOfLanes(Floats(), v)); }

// Asks for a cache line early. Any address is harmless.
HWY_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// A place in an f32 or bf16 tensor. The type and the write mode are tested at run time. Those
// branches never change within a loop, and in return each kernel is written and compiled once.
struct Cursor {
  Cursor() = default;
  Cursor(const Tensor& tensor)  // NOLINT(google-explicit-constructor)
      : data(address_of<char>(tensor)), bf16(tensor.dtype() == DType::kBF16) {}
  Cursor(const Destination& out)  // NOLINT(google-explicit-constructor)
      : Cursor(out.tensor) {
    add = out.add;
  }

  Cursor(float* floats, bool add) : data(reinterpret_cast<char*>(floats)), add(add) {}

  explicit operator bool() const { return data != nullptr; }
  Cursor operator+(int64_t elements) const {
    Cursor moved = *this;
    if (data != nullptr) moved.data += elements * (bf16 ? 2 : 4);
    return moved;
  }

  char* data = nullptr;
  bool bf16 = false;
  bool add = false;
};

HWY_INLINE Vec widen(hn::Vec<HalfWords> bf16) {
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), bf16)));
}

// Rounds to nearest even, which Highway 1.0's own conversion does not, and keeps a NaN a NaN.
HWY_INLINE hn::Vec<HalfWords> narrow(Vec v) {
#if TAPEFORMER_AVX512
  if (__builtin_cpu_supports("avx512bf16")) {
    hn::Vec<HalfWords> halves;
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(halves.raw) : "v"(v.raw));
    return halves;
  }
#endif
  const auto bits = hn::BitCast(
      Words(), hn::IfThenElse(v == v, v, splat(std::numeric_limits<float>::quiet_NaN())));
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
  const auto rounded = hn::ShiftRight<16>(bits + odd + hn::Set(Words(), 0x7FFF));
  return hn::DemoteTo(HalfWords(), hn::BitCast(hn::RebindToSigned<Floats>(), rounded));
}

// One vector's worth of a row: all lanes, or the `count` that are left at its end. Only AVX-512's
// masks are sure not to touch the memory past it.
template <bool kWhole>
struct Chunk {
  int64_t index, count;

  HWY_INLINE Vec load(const float* row) const { return read(Floats(), row); }
  HWY_INLINE Vec load(const Cursor& row) const {
    if (row.bf16) return widen(read(HalfWords(), reinterpret_cast<const uint16_t*>(row.data)));
    return load(reinterpret_cast<const float*>(row.data));
  }

  HWY_INLINE void store(Vec v, float* row) const { write(Floats(), v, row); }
  HWY_INLINE void store(Vec v, const Cursor& row) const {
    if (row.add) v = v + load(row);
    if (row.bf16) return write(HalfWords(), narrow(v), reinterpret_cast<uint16_t*>(row.data));
    store(v, reinterpret_cast<float*>(row.data));
  }
  HWY_INLINE void add(Vec v, float* row) const { store(v + load(row), row); }

  // `v` with `filler` in the lanes past the end of the row. Loads put zeros there.
  HWY_INLINE Vec valid(Vec v, float filler = 0) const {
    if constexpr (kWhole) return v;
    return hn::IfThenElse(hn::FirstN(Floats(), count), v, splat(filler));
  }

 private:
  template <typename Tag, typename T>
  HWY_INLINE hn::Vec<Tag> read(Tag tag, const T* row) const {
    if constexpr (kWhole) return hn::LoadU(tag, row + index);
    if constexpr (TAPEFORMER_AVX512)
      return hn::MaskedLoad(hn::FirstN(tag, count), tag, row + index);
    T lanes[kLanes] = {};
    std::copy_n(row + index, count, lanes);
    return hn::LoadU(tag, lanes);
  }

  template <typename Tag, typename T>
  HWY_INLINE void write(Tag tag, hn::Vec<Tag> v, T* row) const {
    if constexpr (kWhole) return hn::StoreU(v, tag, row + index);
    if constexpr (TAPEFORMER_AVX512)
      return hn::BlendedStore(v, hn::FirstN(tag, count), tag, row + index);
    T lanes[kLanes];
    hn::StoreU(v, tag, lanes);
    std::copy_n(lanes, count, row + index);
  }
};

// Calls body(chunk) along a row of any length.
template <typename Body>
HWY_INLINE void for_chunks(int64_t length, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= length; index += kLanes) body(Chunk<true>{index, kLanes});
  if (index < length) body(Chunk<false>{index, length - index});
}

// e^x to about 2 units in the last place, as 2^n e^r with |r| <= ln(2) / 2. NaN stays NaN.
HWY_INLINE Vec exponential(Vec x) {
  const Vec shifter = splat(0x1.8p23F + 127);  // leaves n + 127 in the lowest bits
  const Vec shifted = hn::MulAdd(x, splat(1.44269504F), shifter);
  const Vec n = shifted - shifter;
  const Vec r = hn::MulAdd(n, splat(2.12194440e-4F), hn::MulAdd(n, splat(-0.693359375F), x));
  Vec series = splat(8.2903e-3F);
  for (const float term : {4.18978e-2F, 0.16667636F, 0.4999915F, 0.9999997F, 1.0F}) {
    series = hn::MulAdd(series, r, splat(term));
  }
  const Vec power = hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(Words(), shifted)));
  return hn::IfThenZeroElse(x < splat(-87.3F),
                            hn::IfThenElse(x > splat(88.3F), splat(kInfinity), series * power));
}

HWY_INLINE Vec sigmoid(Vec x) { return splat(1) / (splat(1) + exponential(hn::Neg(x))); }

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// Ends a kernel file: defines install_<family>, which picks that file's best `install`.
#undef TAPEFORMER_DISPATCH
#if HWY_ONCE
#define TAPEFORMER_DISPATCH(install_family)                                     \
  namespace tapeformer::cpu {                                                   \
  HWY_EXPORT(install);                                                          \
  void install_family(Kernels& table) { HWY_DYNAMIC_DISPATCH(install)(table); } \
  }
#else
#define TAPEFORMER_DISPATCH(install_family)
#endif

#endif
