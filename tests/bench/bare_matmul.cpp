// Prints oneDNN's GFLOP/s on a bare matrix product: its best median over a few large shapes.
//
//   bare_matmul f32|bf16

#include <fmt/format.h>

#include <algorithm>

#include "core/cpu/backend.h"
#include "core/device.h"
#include "core/random.h"
#include "train/io/progress.h"

int main(int argc, char** argv) {
  using namespace tapeformer;
  const DType dtype = argc > 1 && std::string_view(argv[1]) == "bf16" ? DType::kBF16 : DType::kF32;
  set_thread_count(0);
  double best = 0;
  for (const Shape& sizes : {Shape{768, 512, 256}, {2048, 1536, 384}, {1024, 1024, 1024}}) {
    const kernel::Matmul call{.a = Random(1).normal({sizes[0], sizes[2]}).to(dtype),
                              .b = Random(2).normal({sizes[2], sizes[1]}).to(dtype),
                              .m = sizes[0],
                              .n = sizes[1],
                              .k = sizes[2],
                              .out = {Tensor::empty({sizes[0], sizes[1]}, dtype)}};
    std::vector<double> times;
    for (const Stopwatch all; all.seconds() < 0.25;) {
      const Stopwatch one;
      cpu::onednn_matmul(call);
      times.push_back(one.seconds());
    }
    std::ranges::sort(times);
    best = std::max(best, 2e-9 * static_cast<double>(sizes.elements()) / times[times.size() / 2]);
  }
  fmt::print("{:.1f}\n", best);
}
