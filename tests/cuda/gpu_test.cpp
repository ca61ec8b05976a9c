// The CUDA back end, on whichever plug-in is found: the emulator's or the real one.

#include <fmt/format.h>

#include "autograd/check/kernel_check.h"
#include "autograd/tape.h"
#include "core/cuda/backend.h"
#include "tests/core/reference.h"
#include "train/config/config_file.h"
#include "train/models/model.h"
#include "train/runs/run.h"
#include "train/runs/run_setup.h"

namespace tapeformer {
namespace {

INSTANTIATE_TEST_SUITE_P(Gpu, KernelTest,
                         ::testing::Combine(::testing::Values("cuda"),
                                            ::testing::Values(DType::kF32, DType::kBF16)),
                         [](const auto& info) { return name_of(std::get<1>(info.param)); });

TEST(GpuKernels, PassTheCheckOfFirstUse) {
  use_device(Device::kCuda);
  for (const DType precision : {DType::kF32, DType::kBF16}) {
    for (const KernelCheck& result : check_kernels(precision))
      EXPECT_LE(result.error, result.tolerance) << result.name;
  }
}

TEST(GpuKernels, RefuseATensorOfTheOtherDevice) {
  use_device(Device::kCpu);
  const Var on_cpu(Tensor::full({3}, 1));
  use_device(Device::kCuda);
  const Var on_gpu(Tensor::full({3}, 1));
  EXPECT_THAT(message_of<Error>([&] { on_gpu + on_cpu; }), HasSubstr("another device"));
  use_device(Device::kCpu);
  EXPECT_THAT(message_of<Error>([&] { on_gpu + on_cpu; }), HasSubstr("another device"));
}

struct GpuCase {
  const char* name;
  Strings settings;
  bool is_steady = true;  // whether its batches have one shape. If not, one batch is repeated
  double tolerance = 1e-4;
};

class GpuTraining : public FolderTest, public ::testing::WithParamInterface<GpuCase> {
 protected:
  GpuTraining() { setenv("TAPEFORMER_EMULATE_BF16", "1", 1); }

  Request config(const std::string& device) const {
    Strings settings = {"train.device=" + device, "train.steps=5",
                        "train.batch_size=2",     "model.dropout=0.1",
                        "train.eval_every=0",     "data.validation_fraction=0.005"};
    settings.insert(settings.end(), GetParam().settings.begin(), GetParam().settings.end());
    return load_config(file_, settings);
  }

  std::vector<double> losses(const std::string& device) const {
    const RunSetup run = set_up_run(config(device));
    std::vector<double> all;
    for (int step = 1; step <= 5; ++step)
      all.push_back(
          run.trainer->step(run.training->draw(1, GetParam().is_steady ? step : 1, 2)).loss);
    return all;
  }

 private:
  fs::path file_ = write_tiny_config();
};

TEST_P(GpuTraining, StepsGiveTheCpusLossesEagerlyAndAsAGraph) {
  const std::vector<double> expected = losses("cpu");
  setenv("TAPEFORMER_CUDA_EAGER", "1", 1);
  const std::vector<double> eager = losses("cuda");
  unsetenv("TAPEFORMER_CUDA_EAGER");
  EXPECT_THAT(eager, ::testing::Pointwise(::testing::DoubleNear(GetParam().tolerance), expected));

  const int64_t before = cuda::GpuBackend::instance().launches().graphs;
  EXPECT_EQ(losses("cuda"), eager);
  if (config("cpu").model.experts <= 1) {  // routing changes the shapes
    EXPECT_GE(cuda::GpuBackend::instance().launches().graphs - before, 2);
  }
}

TEST_P(GpuTraining, ACheckpointMovesBothWaysAndResumes) {
  train(config("cpu"), {at("cpu")});
  train(config("cuda"), {.folder = at("moved"), .stop_after = 1});
  train(config("cpu"), {.folder = at("moved"), .resume = true, .stop_after = 3});
  const RunResult moved = train(config("cuda"), {.folder = at("moved"), .resume = true});
  EXPECT_NEAR(moved.summary.val_loss.value_or(0),
              read_summary(at("cpu")).value_or(Summary()).val_loss.value_or(9),
              GetParam().tolerance);
  const Diagnostics ours = read_diagnostics(at("moved")).at(0),
                    theirs = read_diagnostics(at("cpu")).at(0);
  for (size_t measure = 0; measure < ours.layers.size(); ++measure) {
    EXPECT_THAT(ours.layers[measure],
                ::testing::Pointwise(::testing::DoubleNear(10 * GetParam().tolerance),
                                     theirs.layers[measure]));
  }
  if (config("cpu").model.family == Family::kEncoder) return;
  const auto sample = [&](const std::string& device) {
    std::string text;
    Model(open_model(at("moved"), {"train.device=" + device}))
        .sample("The cat", {4, {.temperature = 0}},
                [&](const std::string& piece) { text += piece; });
    return text;
  };
  EXPECT_EQ(sample("cuda"), sample("cpu"));
}

INSTANTIATE_TEST_SUITE_P(
    Families, GpuTraining,
    ::testing::Values(
        GpuCase{"decoder", {}},
        GpuCase{"bf16",
                {"train.precision=bf16", "model.kv_heads=1", "model.positions=rope"},
                true,
                2e-2},
        GpuCase{"muon",
                {"optimizer.name=muon", "model.qk_norm=head", "model.activation=swiglu",
                 "model.norm=rmsnorm", "model.norm_placement=sandwich", "model.window=[5,0]"}},
        GpuCase{"hybrid",
                {"model.norm_placement=hybrid", "model.attention_gate=head",
                 "model.attention_cap=1", "model.logit_cap=2"}},
        GpuCase{"keel",
                {"model.norm_placement=keel", "model.norm=dyt", "model.init=xavier",
                 "optimizer.qk_clip=0.01"}},
        GpuCase{"mix", {"model.norm_placement=mix", "model.layer_scale=0.1"}},
        GpuCase{"hc", {"model.residual=hc", "model.norm_placement=scaled"}},
        GpuCase{"speedrun",
                {"model.block=speedrun", "model.positions=rope", "model.induction_init=true"}},
        GpuCase{"prefix",
                {"model.family=prefix", "train.recompute=true", "optimizer.name=sgd",
                 "model.norm_placement=deepnorm"},
                false},
        GpuCase{"glm", {"model.family=prefix", "model.span_positions=true", "lora.rank=2"}, false},
        GpuCase{"encoder",
                {"model.family=encoder", "model.norm_placement=post", "model.token_types=2",
                 "model.positions=sinusoidal"}},
        GpuCase{"encoder_decoder",
                {"model.family=encoder_decoder", "model.positions=relative",
                 "model.residual=attention", "train.micro_batch_size=1"},
                false},
        GpuCase{"mhc", {"model.residual=mhc", "model.layers=1"}},
        GpuCase{"experts", {"model.experts=3", "model.layers=1"}}),
    [](const auto& info) { return info.param.name; });

class GpuTasks : public FolderTest {};

TEST_F(GpuTasks, ThoseOnRowsGiveTheCpusLoss) {
  std::string rows = "text,pair,label,source,target\n", pairs = "text,pair\n", words;
  for (int i = 0; i < 12; ++i) {
    rows += fmt::format("a{0},b{0},{1},a{0},b{0}\n", i * i, i % 3);
    pairs += fmt::format("a{0},b{0}\n", i * i);
    words += fmt::format("a O\n{} B-{}\n\n", i * i, i % 3);
  }
  const std::map<std::string, fs::path> files = {{"classify", write("rows.csv", rows)},
                                                 {"pairs", at("rows.csv")},
                                                 {"contrastive", write("pairs.csv", pairs)},
                                                 {"tag", write("words.conll", words)}};
  for (const std::string kind : {"classify", "tag", "contrastive", "pairs"}) {
    const auto loss = [&](const std::string& device) {
      const Request config = load_config(
          write_tiny_config(), {"objective.kind=" + kind, "train.device=" + device, "train.steps=3",
                                "train.micro_batch_size=2", "data.validation_fraction=0.3",
                                kind == "pairs" ? "model.family=decoder" : "model.family=encoder",
                                "data.path=" + files.at(kind).string()});
      return train(config, {at(kind + device)}).summary.val_loss.value_or(NAN);
    };
    EXPECT_NEAR(loss("cuda"), loss("cpu"), 1e-3) << kind;
  }
}

class GpuProgram : public FolderTest {
 protected:
  GpuProgram() { write_tiny_config(); }

  static constexpr const char* kTrain =
      "tapeformer train tiny.yaml train.steps=3 train.eval_every=0 data.validation_fraction=0.005 ";
};

TEST_F(GpuProgram, TheFirstUseChecksEveryKernelAndAWrongOneIsRefusedByName) {
  const std::string train = std::string(kTrain) + "train.device=cuda --out ";
  const Outcome broken = shell("TAPEFORMER_EMULATOR_BROKEN_TENSOR_CORES=1 " + train + "a");
  EXPECT_EQ(broken.status, 1);
  EXPECT_THAT(broken.err,
              AllOf(HasSubstr("attention, heads of 64 in bf16"), Not(HasSubstr("norm"))));
  EXPECT_FALSE(fs::exists(at("a")));
  EXPECT_THAT(shell(train + "a").err,
              AllOf(HasSubstr("checking every kernel"), HasSubstr("experimental")));
  const Outcome again = shell(train + "b");
  EXPECT_THAT(again.err, Not(HasSubstr("checking every kernel")));
  EXPECT_TRUE(again.status == 0 && read("a/last.ckpt") == read("b/last.ckpt"));

  EXPECT_THAT(shell(train + "c train.precision=int16").err, HasSubstr("int16 is for the CPU"));
  EXPECT_THAT(shell(train + "c train.batch_size=1000000").err, HasSubstr("the GPU has 8.0 GiB"));
  EXPECT_THAT(shell("TAPEFORMER_EMULATOR_FREE_MIB=33 " + train + "c train.batch_size=500").err,
              AllOf(HasSubstr("out of memory"), HasSubstr("needs about"),
                    HasSubstr("train.micro_batch_size")));
}

TEST_F(GpuProgram, TwoRanksLearnWhatOneDoes) {
  if (Job::library() == "none") GTEST_SKIP() << "this build has no MPI";
  EXPECT_EQ(shell(std::string(kTrain) + "--out one").status, 0);
  const Outcome two = shell(
      fmt::format("mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader "
                  "--bind-to none -n 2 {} train.device=cuda --out two",
                  kTrain));
  ASSERT_EQ(two.status, 0) << two.err;
  const auto loss = [&](const char* folder) {
    return read_summary(at(folder)).value_or(Summary()).val_loss;
  };
  EXPECT_NEAR(loss("two").value_or(0), loss("one").value_or(9), 1e-4);
  const auto checks = std::ranges::count_if(
      fs::directory_iterator(at("cache/tapeformer")),
      [](const fs::path& file) { return file.filename().string().starts_with("gpu-checked"); });
  EXPECT_EQ(checks, 2) << "each rank takes a GPU of its own";
}

}  // namespace
}  // namespace tapeformer
