// How the vector kernels read and write rows of f32 and bf16. Every kernel file includes this.

#if defined(TAPEFORMER_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_SIMD_INL_H
#undef TAPEFORMER_SIMD_INL_H
#else
#define TAPEFORMER_SIMD_INL_H
#endif

#include <algorithm>
#include <cmath>

#include "core/cpu/backend.h"
#include "core/cpu/exponential-inl.h"
#include "core/cpu/threads.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

HWY_INLINE int64_t round_up(int64_t value, int64_t unit) {
  return (value + unit - 1) / unit * unit;
}

// Asks for a cache line early. Any address is harmless.
HWY_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

HWY_INLINE void prefetch(const char* address, int64_t bytes) {
  constexpr int64_t kCacheLine = 64;
  for (int64_t i = 0; i < bytes; i += kCacheLine) prefetch(address + i);
}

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
    if (data != nullptr) moved.data += bytes(elements);
    return moved;
  }
  int64_t bytes(int64_t elements) const { return elements * (bf16 ? 2 : 4); }
  HWY_INLINE void prefetch(int64_t elements) const {
    HWY_NAMESPACE::prefetch(data, bytes(elements));
  }

  char* data = nullptr;
  bool bf16 = false;
  bool add = false;
};

HWY_INLINE Vec widen(hn::Vec<HalfWords> bf16) {
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), bf16)));
}

// Highway 1.0 has none of AVX-512 BF16's instructions.
#if TAPEFORMER_AVX512
HWY_INLINE bool converts_to_bf16() { return __builtin_cpu_supports("avx512bf16"); }

// Both vectors in bf16, one after the other, so that each word pairs neighbouring lanes.
HWY_INLINE Vec pair_along(Vec first, Vec second) {
  asm volatile("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first.raw) : "v"(second.raw));
  return first;
}
#else
HWY_INLINE bool converts_to_bf16() { return false; }
HWY_INLINE Vec pair_along(Vec /*first*/, Vec /*second*/) { std::abort(); }
#endif

// Rounds to nearest even, which Highway 1.0's own conversion does not, and keeps a NaN a NaN.
HWY_INLINE hn::Vec<HalfWords> narrow(Vec v) {
#if TAPEFORMER_AVX512
  if (converts_to_bf16()) {
    hn::Vec<HalfWords> halves;
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(halves.raw) : "v"(v.raw));
    return halves;
  }
#endif
  const auto bits = hn::BitCast(
      Words(), hn::IfThenElse(v == v, v, splat(std::numeric_limits<float>::quiet_NaN())));
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
  const auto rounded = hn::ShiftRight<16>(bits + odd + hn::Set(Words(), 0x7FFF));
  return hn::DemoteTo(HalfWords(), hn::BitCast(Ints(), rounded));
}

// One vector's worth of a row: all lanes, or the `count` that are left at its end. Only AVX-512's
// masks are sure not to touch the memory past it.
template <bool kWhole>
struct Chunk {
  int64_t index, count;

  HWY_INLINE Vec load(const float* row) const { return read(Floats(), row); }
  HWY_INLINE hn::Vec<HalfWords> load_halves(const Cursor& row) const {
    return read(HalfWords(), reinterpret_cast<const uint16_t*>(row.data));
  }
  HWY_INLINE Vec load(const Cursor& row) const {
    if (row.bf16) return widen(load_halves(row));
    return load(reinterpret_cast<const float*>(row.data));
  }

  template <typename Row>
  HWY_INLINE Vec load_or_zeros(const Row& row) const {
    return row ? load(row) : splat(0);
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

// Like a Chunk, for a bundle's worth of a row.
struct Chunks {
  int64_t index;

  HWY_INLINE Bundle load(const float* row) const {
    return {{part(0).load(row), part(1).load(row), part(2).load(row), part(3).load(row)}};
  }
  HWY_INLINE Bundle load(const Cursor& row) const {
    if (!row.bf16) return load(reinterpret_cast<const float*>(row.data));
    return {{part(0).load(row), part(1).load(row), part(2).load(row), part(3).load(row)}};
  }

  template <typename Row>
  HWY_INLINE Bundle load_or_zeros(const Row& row) const {
    return row ? load(row) : Bundle{{splat(0), splat(0), splat(0), splat(0)}};
  }

  HWY_INLINE void store(const Bundle& v, float* row) const {
#pragma GCC unroll 4
    for (int i = 0; i < kBundle; ++i) part(i).store(v.parts[i], row);
  }
  HWY_INLINE void store(Bundle v, const Cursor& row) const {
    if (row.add) v = v + load(row);
    if (!row.bf16) return store(v, reinterpret_cast<float*>(row.data));
    auto* halves = reinterpret_cast<uint16_t*>(row.data) + index;
    if (converts_to_bf16()) {
      auto* words = reinterpret_cast<float*>(halves);
      hn::StoreU(pair_along(v.parts[0], v.parts[1]), Floats(), words);
      return hn::StoreU(pair_along(v.parts[2], v.parts[3]), Floats(), words + kLanes);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kBundle; ++i)
      hn::StoreU(narrow(v.parts[i]), HalfWords(), halves + i * kLanes);
  }
  HWY_INLINE void add(const Bundle& v, float* row) const { store(v + load(row), row); }

  static HWY_INLINE Bundle valid(const Bundle& v, float /*filler*/ = 0) { return v; }

 private:
  HWY_INLINE Chunk<true> part(int i) const { return {index + i * kLanes, kLanes}; }
};

// Like for_chunks, in bundles as far as they go. The body must take either.
template <typename Body>
HWY_INLINE void for_bundles(int64_t length, const Body& body) {
  int64_t index = 0;
  for (; index + kBundle * kLanes <= length; index += kBundle * kLanes) body(Chunks{index});
  for (; index < length; index += kLanes) {
    if (TAPEFORMER_AVX512 || index + kLanes > length) {
      body(Chunk<false>{index, std::min(kLanes, length - index)});
    } else {
      body(Chunk<true>{index, kLanes});
    }
  }
}

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// Ends a kernel file: defines install_<family>, which calls its namesake for the best target.
#undef TAPEFORMER_DISPATCH
#if HWY_ONCE
#define TAPEFORMER_DISPATCH(install_family)                                            \
  namespace tapeformer::cpu {                                                          \
  HWY_EXPORT(install_family);                                                          \
  void install_family(Kernels& table) { HWY_DYNAMIC_DISPATCH(install_family)(table); } \
  }
#else
#define TAPEFORMER_DISPATCH(install_family)
#endif

#endif
