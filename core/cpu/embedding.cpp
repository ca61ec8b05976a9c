// Looking up rows of a table, and adding gradients back into them.

#include "core/check.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/embedding.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE void move_row(const Cursor& from, const Cursor& to, int64_t width, float scale) {
  for_chunks(width, [&](auto at) HWY_ATTR { at.store(splat(scale) * at.load(from), to); });
}

void forward(const kernel::Embedding& call, const Tensor& table, const Tensor& y) {
  const std::span ids(address_of<const int32_t>(call.ids), call.ids.elements());
  const int64_t width = table.columns();
  const int64_t rows = table.rows();
  parallel_for(std::ssize(ids), width, [&](Range range) HWY_ATTR {
    for (int64_t i = range.begin; i < range.end; ++i) {
      check(ids[i] >= 0 && ids[i] < rows, "embedding: the id {} is outside a table of {} rows",
            ids[i], rows);
      move_row(Cursor(table) + ids[i] * width, Cursor(y) + i * width, width, call.scale);
    }
  });
}

// Each thread owns some rows of the table, so a repeated id adds up in order and without a race.
// They are dealt out in turn, since the commonest tokens have neighbouring ids.
void backward(const kernel::Embedding& call, const Tensor& dy, const Destination& dtable) {
  if (!dtable.add) kernels().zero(dtable.tensor);
  const std::span ids(address_of<const int32_t>(call.ids), call.ids.elements());
  const int64_t width = dy.columns();
  constexpr int32_t kHands = 64;
  const Cursor table = Destination{dtable.tensor, true};
  parallel_for(kHands, dy.elements() / kHands, [&](Range owned) HWY_ATTR {
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      if (ids[i] % kHands < owned.begin || ids[i] % kHands >= owned.end) continue;
      move_row(Cursor(dy) + i * width, table + ids[i] * width, width, call.scale);
    }
  });
}

void install_embedding(Kernels& table) {
  table.embedding = forward;
  table.embedding_backward = backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_embedding)
