// Steps of each family of models on the GPU, eagerly and as graphs, and their checkpoints.

#include "core/cuda/backend.h"
#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/models/loading.h"
#include "train/models/model.h"
#include "train/runs/run.h"

namespace tapeformer {
namespace {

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
    const UseCompute in_use(choose_compute(config(device)).in_f32());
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
  const bool graphs_are_off = std::getenv("TAPEFORMER_CUDA_EAGER") != nullptr;
  setenv("TAPEFORMER_CUDA_EAGER", "1", 1);
  const std::vector<double> eager = losses("cuda");
  EXPECT_THAT(eager, ::testing::Pointwise(::testing::DoubleNear(GetParam().tolerance), expected));
  if (graphs_are_off) return;
  unsetenv("TAPEFORMER_CUDA_EAGER");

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

}  // namespace
}  // namespace tapeformer
