// Rotary positions on a packed [queries | keys | values] row. The values pass through.

#include "core/rope_angles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/rope.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// How many rows of angles to keep for these positions. A table out to any i32 could take terabytes.
int64_t positions_to_table(const int32_t* positions, int64_t count) {
  constexpr int64_t kMostRows = 1 << 17;
  int64_t rows = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (positions[i] < kMostRows) rows = std::max<int64_t>(rows, positions[i] + 1);
  }
  return rows;
}

void rope(const kernel::Rope& call) {
  const Heads heads = call.options.heads;
  const int64_t length = call.x.shape()[1];
  const int64_t width = call.x.columns();
  const int32_t* positions = address_of<int32_t>(call.options.positions);
  const int64_t tabled = positions != nullptr ? positions_to_table(positions, call.x.rows())
                                              : call.options.first_position + length;
  const float* table = rope_angles(call.options, tabled);
  parallel_for(call.x.rows(), width, [&](Range rows) HWY_ATTR {
    const int64_t half = heads.size / 2;
    const Vec direction = splat(call.inverse ? -1 : 1);
    std::vector<float> untabled;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t position =
          positions != nullptr ? positions[row] : call.options.first_position + row % length;
      const bool in_table = position >= 0 && position < tabled;
      if (!in_table) untabled = rope_angles_at(call.options, position);
      const float* angles = in_table ? table + position * heads.size : untabled.data();
      Cursor x = Cursor(call.x) + row * width;
      Cursor out = Cursor(call.out) + row * width;
      for (int64_t head = 0; head < heads.queries + heads.keys; ++head) {
        for_chunks(half, [&](auto at) HWY_ATTR {
          const Vec cosine = at.load(angles);
          const Vec sine = direction * at.load(angles + half);
          const Vec a = at.load(x);
          const Vec b = at.load(x + half);
          at.store(a * cosine - b * sine, out);
          at.store(a * sine + b * cosine, out + half);
        });
        x = x + heads.size;
        out = out + heads.size;
      }
      if (x.data == out.data && !out.add) continue;
      for_chunks(heads.key_width(), [&](auto at) HWY_ATTR { at.store(at.load(x), out); });
    }
  });
}

void install_rope(Kernels& table) { table.rope = rope; }

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_rope)
