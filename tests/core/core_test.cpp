#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <thread>

#include "core/backend.h"
#include "core/cpu/slabs.h"
#include "core/cpu/threads.h"
#include "core/cpu/workers.h"
#include "core/random.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

TEST(Shape, CountsIn64BitsAndRefusesWhatOverflows) {
  EXPECT_EQ(Shape({64, 1024, 50304}).elements(), int64_t{3'296'722'944});
  EXPECT_THAT(message_of<Error>([] { Shape({1LL << 40, 1LL << 40}); }), HasSubstr("too large"));
  EXPECT_THAT(message_of<Error>([] { Shape({2, 3})[2]; }), HasSubstr("[2, 3] has no axis 2"));
}

TEST(Tensor, CopiesAndViewsShareStorageAndClonesDoNot) {
  const Tensor tensor = Tensor::from_floats({2, 2}, {1, 2, 3, 4});
  const Tensor clone = tensor.clone();
  tensor.view(2, {2}).mutable_floats()[0] = 9;
  EXPECT_THAT(tensor.to_vector(), ElementsAre(1, 2, 9, 4));
  EXPECT_THAT(clone.to_vector(), ElementsAre(1, 2, 3, 4));
  EXPECT_THROW(tensor.view(3, {2}), Error);
  EXPECT_THROW(tensor.ints(), Error);
}

TEST(Tensor, AMastersBf16CopyFollowsWritesFromTheHost) {
  const Tensor master = Tensor::from_floats({2}, {1, 2});
  TensorInternals::mark_as_master(master);
  EXPECT_THAT(TensorInternals::operand(master, DType::kBF16).to_vector(), ElementsAre(1, 2));
  master.view(1, {1}).mutable_floats()[0] = 5;
  EXPECT_THAT(TensorInternals::operand(master, DType::kBF16).to_vector(), ElementsAre(1, 5));
}

TEST(MemoryPool, ReusesFreedBlocks) {
  const std::byte* first = PooledBlock(100'000).data();
  const int64_t reserved = backend().pool.reserved_bytes();
  EXPECT_EQ(PooledBlock(99'000).data(), first);
  EXPECT_EQ(backend().pool.reserved_bytes(), reserved);
  backend().pool.release_free_blocks();
  EXPECT_LE(backend().pool.reserved_bytes(), reserved - 100'000);
}

TEST(Slabs, BlocksKeepTheirBytesWhileOthersComeAndGo) {
  cpu::Slabs slabs;
  Random random(3);
  std::vector<std::span<std::byte>> blocks(24);
  for (int round = 0; round < 240; ++round) {
    const size_t index = random.below(blocks.size());
    std::span<std::byte>& block = blocks[index];
    if (!block.empty()) {
      const std::vector<std::byte> written(block.size(), std::byte(index));
      ASSERT_EQ(std::memcmp(block.data(), written.data(), block.size()), 0);
      slabs.release(block.data());
    }
    const size_t bytes = 1 + random.below(round % 3 == 0 ? 30'000 : 2'500'000);
    block = {slabs.allocate(bytes), bytes};
    ASSERT_EQ(reinterpret_cast<uintptr_t>(block.data()) % 64, 0U);
    std::memset(block.data(), static_cast<int>(index), bytes);
  }
}

TEST(Random, AForkDependsOnItsPathAndNotOnEarlierDraws) {
  Random used(7);
  used.bits();
  EXPECT_EQ(used.fork("batch").fork(3).bits(), Random(7).fork("batch").fork(3).bits());
  EXPECT_NE(Random(7).fork(1).fork(2).bits(), Random(7).fork(2).fork(1).bits());
  EXPECT_NE(Random(7).fork("a").bits(), Random(7).fork("b").bits());
}

TEST(Random, NormalDrawsHaveTheRightMoments) {
  constexpr int kCount = 200'001;
  std::array<double, 5> moments{};
  for (const float x : Random(1).normal({kCount}).to_vector()) {
    for (size_t power = 1; power < moments.size(); ++power)
      moments[power] += std::pow(x, power) / kCount;
  }
  EXPECT_NEAR(moments[1], 0, 0.01);
  EXPECT_NEAR(moments[2], 1, 0.01);
  EXPECT_NEAR(moments[4], 3, 0.08);
}

TEST(Threads, EveryWorkerFlushesDenormalsAndExceptionsReachTheCaller) {
  set_thread_count(3);
  std::atomic<int> flushing = 0;
  cpu::parallel_for(3, 1 << 20, [&](cpu::Range) {
    const volatile float smallest = std::numeric_limits<float>::min();
    if (smallest / 4 == 0) ++flushing;
  });
  EXPECT_EQ(flushing, 3);
  Tensor::zeros({1 << 20});
  const volatile float smallest = std::numeric_limits<float>::min();
  EXPECT_GT(smallest / 4, 0) << "the caller's floating-point mode has changed";
  const auto throw_in_last = [](cpu::Range range) {
    if (range.thread == 2) throw Error("from a worker");
  };
  EXPECT_EQ(message_of<Error>([&] { cpu::parallel_for(3, 1 << 20, throw_in_last); }),
            "from a worker");
  set_thread_count(0);
}

TEST(Threads, EachShareRunsOnceWhetherWorkersAreAwakeOrAsleep) {
  cpu::WorkerPool pool;
  std::array<std::atomic<int>, 5> counts{};
  auto* const context = &counts;
  for (int round = 1; round <= 2000; ++round) {
    if (round % 500 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    pool.run(
        5,
        [](const void* erased, int share) noexcept {
          auto& count = (**static_cast<decltype(&context)>(erased))[share];
          if (count % 400 == 0 && share > 0)
            std::this_thread::sleep_for(std::chrono::milliseconds(5));
          ++count;
        },
        &context);
    for (const auto& count : counts) ASSERT_EQ(count, round);
  }
}

}  // namespace
}  // namespace tapeformer
