// Rotary positions on a packed [queries | keys | values] row. The values pass through.

#include "core/rope_angles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/rope.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

void rope(const kernel::Rope& call) {
  const Heads heads = call.options.heads;
  const int64_t length = call.x.shape()[1];
  const int64_t width = call.x.columns();
  const float* table = rope_angles(call.options, call.options.first_position + length);
  parallel_for(call.x.rows(), width, [&](Range rows) HWY_ATTR {
    const int64_t half = heads.size / 2;
    const Vec direction = splat(call.inverse ? -1 : 1);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* angles = table + (call.options.first_position + row % length) * heads.size;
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
      for_chunks(heads.key_width(), [&](auto at) HWY_ATTR { at.store(at.load(x), out); });
    }
  });
}

void install(Kernels& table) { table.rope = rope; }

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_rope)
