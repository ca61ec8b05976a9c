#include "autograd/ops/windows.h"

#include <algorithm>

#include "autograd/ops/support.h"

namespace tapeformer {
namespace {

// For each place in the window, the copy of the rows of x that fall there into y.
std::vector<kernel::Copy> window_copies(const Tensor& x, const Tensor& y, int64_t stride) {
  const int64_t channels = x.columns(), width = y.columns() / channels;
  std::vector<kernel::Copy> copies;
  for (int64_t place = 0; place < width; ++place) {
    const int64_t shift = place - width / 2;
    const int64_t first = (std::max<int64_t>(0, -shift) + stride - 1) / stride;
    const int64_t end = std::min(y.shape()[1], (x.shape()[1] - shift + stride - 1) / stride);
    if (first >= end) continue;
    copies.push_back({{x.shape()[0], end - first, channels},
                      contiguous(x, (first * stride + shift) * channels),
                      contiguous(y, (first * width + place) * channels)});
    copies.back().from.strides[1] *= stride;
  }
  return copies;
}

}  // namespace

Var windows(const Var& x, int64_t width, int64_t stride) {
  check_real("windows", x);
  const Shape& shape = x.shape();
  check(shape.rank() == 3 && shape.elements() > 0 && width % 2 == 1 && stride > 0,
        "windows: needs [batch, length, channels], an odd width and a stride, not {}, {} and {}",
        shape, width, stride);
  const Tensor y = Tensor::zeros({shape[0], (shape[1] + stride - 1) / stride, width * shape[2]},
                                 x.value().dtype());
  for (const kernel::Copy& copy : window_copies(x.value(), y, stride)) kernels().copy(copy);
  return apply_op({"windows", {x}, std::pair(width, stride)}, y, [stride](const Gradients& g) {
    for (const kernel::Copy& copy : window_copies(zeroed(g.input(0)).tensor, g.output(), stride))
      kernels().copy({copy.shape, copy.to, copy.from, true});
  });
}

}  // namespace tapeformer
