// Dropout. The mask is a hash, so backward draws it again and nothing is stored.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/dropout.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// MurmurHash3's finaliser.
HWY_INLINE hn::Vec<Words> mix(hn::Vec<Words> x) {
  x = hn::Xor(x, hn::ShiftRight<16>(x)) * hn::Set(Words(), 0x85EBCA6BU);
  x = hn::Xor(x, hn::ShiftRight<13>(x)) * hn::Set(Words(), 0xC2B2AE35U);
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

void dropout(const kernel::Dropout& call) {
  const int64_t width = call.x.columns();
  const int64_t rows_per_sequence = call.x.rows() / call.keys.rows();
  parallel_for(call.x.rows(), 2 * width, [&](Range rows) HWY_ATTR {
    const hn::RebindToSigned<Floats> integers;
    const auto threshold = hn::Set(integers, static_cast<int32_t>(call.rate * 0x1p24F));
    const Vec scale = splat(1 / (1 - call.rate));
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const uint32_t* key = address_of<uint32_t>(call.keys) + row / rows_per_sequence * 2;
      const auto first = static_cast<uint32_t>(row % rows_per_sequence * width) + key[0];
      const auto places = hn::Iota(Words(), 0) + hn::Set(Words(), first);
      const auto salt = hn::Set(Words(), key[1] ^ call.site);
      const Cursor x = Cursor(call.x) + row * width;
      const Cursor out = Cursor(call.out) + row * width;
      for_chunks(width, [&](auto at) HWY_ATTR {
        const auto place = places + hn::Set(Words(), static_cast<uint32_t>(at.index));
        const auto draw = hn::BitCast(integers, hn::ShiftRight<8>(mix(hn::Xor(mix(place), salt))));
        const auto dropped = hn::RebindMask(Floats(), draw < threshold);
        at.store(hn::IfThenZeroElse(dropped, scale) * at.load(x), out);
      });
    }
  });
}

void install_dropout(Kernels& table) { table.dropout = dropout; }

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_dropout)
