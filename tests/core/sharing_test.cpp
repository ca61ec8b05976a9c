// How the CPU's threads share out work.

#include <thread>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/cpu/threads.h"
#include "core/kernels.h"
#include "core/machine.h"
#include "core/random.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

class Sharing : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!has_int16_products() && !vector_target().starts_with("NEON"))
      GTEST_SKIP() << "oneDNN shares out this processor's products";
  }
  ~Sharing() override { set_thread_count(0); }
};

TEST(Pieces, AThreadThatIsHeldUpLosesItsOtherPieces) {
  cpu::Pieces pieces(12, 3);
  std::vector<int> takers(12, -1);
  std::atomic<bool> started = false, released = false;
  std::thread slow([&] {
    pieces.take(1, [&](int64_t piece) {
      takers[piece] = 1;
      started = true;
      while (!released) std::this_thread::yield();
    });
  });
  while (!started) std::this_thread::yield();
  pieces.take(0, [&](int64_t piece) { takers[piece] = 0; });
  released = true;
  pieces.wait();
  EXPECT_EQ(takers, (std::vector{0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0}));
  slow.join();
}

// Each shape is cut in another way: by rows, by columns, in a grid, and among a batch's items.
TEST_F(Sharing, AProductIsTheSameOnManyThreadsAsOnOne) {
  Random random(1);
  for (const Shape& sizes :
       {Shape{1, 530, 70, 512}, {1, 50, 1100, 300}, {1, 101, 75, 1030}, {3, 64, 100, 50}}) {
    const int64_t batch = sizes[0], m = sizes[1], n = sizes[2], k = sizes[3];
    for (int form = 0; form < 12; ++form) {
      const DType dtype = form / 4 == 2 ? DType::kBF16 : DType::kF32;
      kernel::Matmul call{.a = random.normal({batch * m * k}).to(dtype),
                          .b = random.normal({batch * k * n}).to(dtype),
                          .batch = batch,
                          .m = m,
                          .n = n,
                          .k = k,
                          .transpose_a = (form & 1) != 0,
                          .transpose_b = (form & 2) != 0,
                          .bias = random.normal({n}),
                          .int16 = form / 4 == 1};
      const auto on = [&](int threads) {
        set_thread_count(threads);
        call.out = {Tensor::empty({batch * m * n})};
        kernels().matmul(call);
        return call.out.tensor;
      };
      const Tensor expected = on(1);
      for (const int threads : {2, 3, 16}) {
        const bool other_runs = call.int16 && threads == 2;  // two may cut the depth
        ASSERT_LT(largest_difference(on(threads), expected), other_runs ? 0.1 : 1e-3)
            << m << ", " << form << ", " << threads;
      }
    }
  }
}

TEST_F(Sharing, AnOperandTooLargeToPackAtOnceGoesInParts) {
  for (const Shape& sizes :
       {Shape{1, 130, 120, 9000}, {1, 1100, 1090, 1000}, {2, 128, 100, 6000}}) {
    kernel::Matmul call{.a = Random(1).normal({sizes[0] * sizes[1] * sizes[3]}),
                        .b = Random(2).normal({sizes[0] * sizes[3] * sizes[2]}),
                        .batch = sizes[0],
                        .m = sizes[1],
                        .n = sizes[2],
                        .k = sizes[3],
                        .bias = Random(3).normal({sizes[2]})};
    const auto on = [&](int threads) {
      set_thread_count(threads);
      call.out = {Tensor::empty({call.batch * call.m * call.n})};
      kernels().matmul(call);
      return call.out.tensor;
    };
    EXPECT_LT(largest_difference(on(4), on(1)), 1e-3) << call.m;
  }
}

TEST_F(Sharing, ALayersThreeGradientsTakeOneRegion) {
  set_thread_count(4);
  const Var x = Var::leaf(Random(1).normal({256, 64})),
            weight = Var::leaf(Random(2).normal({192, 64}));
  Tape tape;
  const Var y = linear(x, weight, Var::leaf(Tensor::zeros({192})));
  const Tensor dy = Random(3).normal(y.shape());
  const cpu::WorkCount count;
  tape.backward(y, dy);
  EXPECT_LE(count.regions, 2);  // the tape copies dy
  EXPECT_EQ(count.busiest.multiplications, 2 * 256 * 64 * 192 / 4);
}

TEST_F(Sharing, AnInputThatIsAlsoTheWeightGetsBothGradients) {
  set_thread_count(4);
  const Tensor value = Random(1).normal({96, 64}), dy = Random(2).normal({96, 96});
  const Var both = Var::leaf(value), x = Var::leaf(value), weight = Var::leaf(value);
  Tape tape;
  tape.backward(linear(both, both, {}) + linear(x, weight, {}), dy);
  EXPECT_LT(
      largest_difference(both.gradient(), (Var(x.gradient()) + Var(weight.gradient())).value()),
      1e-4);
}

TEST_F(Sharing, APromptGetsTheSameBitsFromALayerInAnyBatch) {
  const Var weight(Random(1).normal({70, 300})), bias(Random(2).normal({70}));
  const Tensor rows = Random(3).normal({32, 300});
  const Tensor together = linear(Var(rows), weight, bias).value();
  for (const int64_t row : {0, 13, 31}) {
    EXPECT_EQ(linear(Var(rows.view(300 * row, {1, 300})), weight, bias).value().to_vector(),
              together.view(70 * row, {70}).to_vector());
  }
}

}  // namespace
}  // namespace tapeformer
