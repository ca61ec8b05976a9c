// What a step asks of a GPU, at real sizes: launches, bytes and waits. The driver only counts, so
// this needs no CUDA. It is no measure of time, but it shows most things that would cost time.

#include <fmt/format.h>

#include "core/cuda/backend.h"
#include "core/cuda/call_summary.h"
#include "core/random.h"
#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/engine/diagnostics.h"
#include "train/models/factory.h"
#include "train/models/resolve.h"

namespace tapeformer {
namespace {

struct StepCounts {
  std::vector<cuda::CallSummary> calls;
  int64_t waits = 0, graphs = 0;

  double gigabytes() const {
    double total = 0;
    for (const cuda::CallSummary& call : calls) total += static_cast<double>(call.bytes) / 1e9;
    return total;
  }
  std::string by_kind() const {
    std::map<std::string, StepCounts> kinds;
    for (const cuda::CallSummary& call : calls) kinds[call.kind].calls.push_back(call);
    std::string table;
    for (const auto& [kind, own] : kinds)
      table += fmt::format("{:>28} {:5} {:8.3f} GB\n", kind, own.calls.size(), own.gigabytes());
    return table;
  }
};

// A card of 80 GB whose addresses lead nowhere, and whose results are all zero.
class CountingDriver : public cuda::Driver {
 public:
  std::string description() const override { return "a counter"; }
  int64_t memory_bytes() const override { return 80'000'000'000; }
  std::byte* allocate(size_t bytes) override {
    return std::bit_cast<std::byte*>(std::exchange(next_, next_ + (bytes + 255) / 256 * 256));
  }
  void release(std::byte* /*memory*/) override {}
  std::byte* allocate_pinned(size_t bytes) override {
    pinned_.resize(bytes);
    return pinned_.data();
  }
  void run(std::span<const cuda::Call> calls) override {
    for (const cuda::Call& call : calls) counts.calls.push_back(summary_of(call));
  }
  std::function<void()> record(std::span<const cuda::Call> calls) override {
    return [this, kept = std::vector(calls.begin(), calls.end())] {
      run(kept);
      ++counts.graphs;
    };
  }
  std::vector<float> run_timed(std::span<const cuda::Call> /*calls*/) override { return {}; }
  void wait() override { ++counts.waits; }
  void upload(std::byte* /*device*/, const std::byte* /*host*/, size_t /*bytes*/) override {
    wait();
  }
  void download(std::byte* host, const std::byte* /*device*/, size_t bytes) override {
    std::fill_n(host, bytes, std::byte());
    wait();
  }

  StepCounts counts;

 private:
  uintptr_t next_ = 1 << 20;
  std::vector<std::byte> pinned_;
};

// The fourth step in bf16, by when each tensor has the address that it had in the last.
StepCounts count_step(const std::string& workload, int64_t batch, bool diagnosed = false) {
  setenv("TAPEFORMER_EMULATE_BF16", "1", 1);
  const Config config = resolve_shape(
      load_config(fs::path(SOURCE_FOLDER) / "configs/bench" / (workload + ".yaml"),
                  {"train.precision=bf16", fmt::format("train.batch_size={}", batch)}));
  CountingDriver driver;
  cuda::GpuBackend gpu(driver, {});
  const UseBackend use(gpu);
  const std::unique_ptr<Transformer> model = make_model(config);
  model->parameters().allocate();
  Trainer trainer(config, *model, make_task(config, Tokenizer::bytes()));
  unsetenv("TAPEFORMER_EMULATE_BF16");
  Random random(1);
  for (int step = 1; step <= 4; ++step) {
    Ids ids(config.model.context);
    for (int32_t& id : ids)
      id = static_cast<int32_t>(random.below(config.model.vocab_size.value_or(1)));
    const std::vector<Example> examples(batch, {ids, ids});
    driver.counts = {};
    Diagnostics diagnostics;
    diagnosed&& step == 4 ? diagnosed_step(trainer, *model, examples, diagnostics)
                          : trainer.step(examples);
  }
  return driver.counts;
}

struct StepBudget {
  const char* workload;
  int64_t batch, launches;
  double gigabytes;
};

class GpuBudget : public ::testing::TestWithParam<StepBudget> {};

// The host waits for the step, and then for each of the two numbers that it logs.
TEST_P(GpuBudget, ASteadyStepIsOneGraphWithinIt) {
  const StepCounts step = count_step(GetParam().workload, GetParam().batch);
  EXPECT_LE(std::ssize(step.calls), GetParam().launches) << step.by_kind();
  EXPECT_LE(step.gigabytes(), GetParam().gigabytes) << step.by_kind();
  EXPECT_EQ(step.graphs, 1);
  EXPECT_EQ(step.waits, 3);
}

TEST_P(GpuBudget, DiagnosticsAddOneWaitAndOneReading) {
  EXPECT_EQ(count_step(GetParam().workload, GetParam().batch, true).waits, 5);
}

// docs/gpu.md has today's counts, which are just under these.
INSTANTIATE_TEST_SUITE_P(
    Workloads, GpuBudget,
    ::testing::Values(StepBudget{"tiny", 12, 125, 0.14}, StepBudget{"deep", 8, 1050, 0.52},
                      StepBudget{"small", 8, 185, 1.5}, StepBudget{"long", 1, 155, 0.7},
                      StepBudget{"recipe", 8, 265, 0.73}, StepBudget{"gpt2", 64, 390, 54}),
    [](const auto& info) { return info.param.workload; });

TEST(GpuHead, TakesAFewLargeChunksWhoseProductsAreWholePacks) {
  int64_t chunks = 0;
  for (const cuda::CallSummary& call : count_step("gpt2", 64).calls) {
    chunks += call.kind == "cross_entropy" ? 1 : 0;
    if (call.kind != "gemm" || *std::min_element(call.shape.begin() + 1, call.shape.end()) < 8)
      continue;
    EXPECT_EQ((call.shape[1] | call.shape[2] | call.shape[3]) % 8, 0)
        << ::testing::PrintToString(call.shape);
  }
  EXPECT_THAT(chunks, AllOf(::testing::Ge(1), ::testing::Le(8)));
}

TEST(GpuGraphs, AreDroppedWhenMemoryIsFreed) {
  CountingDriver driver;
  cuda::GpuBackend gpu(driver, {});
  const UseBackend use(gpu);
  const Tensor kept = Tensor::empty({8});
  const auto runs_as_a_graph = [&] {
    driver.counts = {};
    for (int i = 0; i < 20; ++i) kernels().zero(kept);
    gpu.wait();
    return driver.counts.graphs == 1;
  };
  EXPECT_FALSE(runs_as_a_graph());
  EXPECT_TRUE(runs_as_a_graph());
  Tensor::empty({1000});
  gpu.pool.release_free_blocks();
  EXPECT_FALSE(runs_as_a_graph());
  EXPECT_TRUE(runs_as_a_graph());
}

}  // namespace
}  // namespace tapeformer
