// Training on a back end whose memory the host cannot touch, as a GPU's is.

#include "core/backend.h"

#include <sys/mman.h>

#include <cstring>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "core/random.h"
#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/models/loading.h"
#include "train/runs/run.h"
#include "train/runs/run_setup.h"

namespace tapeformer {
namespace {

// The CPU's kernels, on pages that are protected except during a kernel or a transfer. Any other
// access is a segmentation fault. New memory is full of NaNs.
class SealedBackend : public Backend {
 public:
  SealedBackend() : Backend({}) {
    check(arena_ != MAP_FAILED, "cannot map the test device's memory");
    instance = this;
    for_each_kernel([&]<typename Member>(Member, const char*) {
      kernels.*Member::value = [](const auto&... arguments) {
        instance->unsealed([&] { (instance->cpu_.*Member::value)(arguments...); });
      };
    });
  }
  ~SealedBackend() override { munmap(arena_, kCapacity); }

  bool shares_host_memory() const override { return false; }
  std::byte* allocate(size_t bytes) override {
    check(used_ + bytes <= kCapacity, "the test device is full");
    std::byte* memory = static_cast<std::byte*>(arena_) + std::exchange(used_, used_ + bytes);
    unsealed([&] { std::memset(memory, 0xFF, bytes); });
    return memory;
  }
  void release(std::byte* /*memory*/) override {}
  void upload(std::byte* device, const std::byte* host, size_t bytes) override {
    unsealed([&] { std::copy_n(host, bytes, device); });
  }
  void download(std::byte* host, const std::byte* device, size_t bytes) override {
    downloads.push_back(bytes);
    unsealed([&] { std::copy_n(device, bytes, host); });
  }
  void wait() override {}

  std::vector<size_t> downloads;  // the size of each

 private:
  static constexpr size_t kCapacity = 64 << 20;
  static inline SealedBackend* instance = nullptr;

  void unsealed(const std::function<void()>& action) {
    if (depth_++ == 0) mprotect(arena_, kCapacity, PROT_READ | PROT_WRITE);
    action();
    if (--depth_ == 0) mprotect(arena_, kCapacity, PROT_NONE);
  }

  const Kernels cpu_ = tapeformer::kernels();
  void* const arena_ = mmap(nullptr, kCapacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  size_t used_ = 0;
  int depth_ = 0;
};

TEST(SealedBackendDeathTest, TheHostCannotTouchItsMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  SealedBackend device;
  EXPECT_DEATH(*reinterpret_cast<volatile char*>(device.allocate(64)) = 1, "");
}

TEST(SealedBackend, TheGeneralOpsGiveTheCpusBitsAndReadNothingBack) {
  const auto gradient = [] {
    const Var x = Var::leaf(Random(1).normal({2, 5, 2, 4}));
    Tape tape;
    const auto [values, indices] = top_k(x, 2);
    const Var positions = reshape(slice(slice(indices, 2, 0, 1), 3, 0, 1), {2, 5});
    const Var q = rope(x, {.heads = {2, 0, 4}, .positions = positions.value()});
    const Var mask =
        reshape(compare(positions, Comparison::kGreater, Var(Tensor::full({}, 1))), {2, 1, 1, 5});
    const Var y = attention(q, x, values, {0.5F, {.causal = true}, mask});
    tape.backward(sum(cumsum(log_softmax(silu(y)) * sqrt(softplus(clamp(y, -1, 1))), 1)));
    return x.gradient();
  };
  const std::vector<float> expected = gradient().to_vector();
  SealedBackend device;
  const UseBackend use(device);
  const Tensor actual = gradient();
  EXPECT_THAT(device.downloads, ::testing::IsEmpty());
  EXPECT_EQ(actual.to_vector(), expected);
}

class OnADevice : public FolderTest, public ::testing::WithParamInterface<Strings> {
 protected:
  Request config() const {
    Strings settings = GetParam();
    settings.insert(settings.end(), {"train.threads=1", "train.steps=4", "model.dropout=0.1",
                                     "data.validation_fraction=0.02"});
    return load_config(write_tiny_config(), settings);
  }
};

TEST_P(OnADevice, ARunGivesTheCpusBitsAndAStepReadsOnlyTheTwoNumbersThatItLogs) {
  setenv("TAPEFORMER_EMULATE_BF16", "1", 1);
  train(config(), {at("cpu")});
  SealedBackend device;
  const UseBackend use(device);
  train(config(), {.folder = at("device"), .stop_after = 2});
  train(config(), {.folder = at("device"), .resume = true});
  EXPECT_TRUE(read("device/last.ckpt") == read("cpu/last.ckpt"));

  const RunSetup run = set_up_run(config());
  run.trainer->step(run.training->draw(1, 1, 4));
  device.downloads.clear();
  run.trainer->step(run.training->draw(1, 2, 4),
                    [&] { EXPECT_THAT(device.downloads, ::testing::IsEmpty()); });
  EXPECT_THAT(device.downloads, ElementsAre(sizeof(float), sizeof(float)));
  unsetenv("TAPEFORMER_EMULATE_BF16");
}

INSTANTIATE_TEST_SUITE_P(
    Families, OnADevice,
    ::testing::Values(Strings{"optimizer.name=muon", "model.positions=rope", "model.qk_norm=head"},
                      Strings{"train.precision=bf16", "model.residual=mhc"},
                      Strings{"model.family=prefix", "train.recompute=true", "optimizer.name=sgd"},
                      Strings{"model.family=prefix", "model.span_positions=true"},
                      Strings{"model.family=encoder", "model.norm_placement=post",
                              "model.token_types=2", "model.positions=sinusoidal"},
                      Strings{"model.family=encoder_decoder", "model.positions=relative",
                              "model.residual=attention", "train.micro_batch_size=3"}));

}  // namespace
}  // namespace tapeformer
