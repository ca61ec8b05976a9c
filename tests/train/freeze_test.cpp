// train.freeze, and Parameters::freeze under it.

#include "autograd/tape.h"
#include "core/kernel_profile.h"
#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/models/loading.h"
#include "train/runs/run.h"
#include "train/runs/run_setup.h"

namespace tapeformer {
namespace {

class Frozen : public FolderTest {
 protected:
  Request config(const Strings& overrides) const { return load_config(file_, overrides); }

  // Each trainable parameter's first gradient, by name.
  std::map<std::string, Tensor> gradients(const Strings& overrides) const {
    const RunSetup run = set_up_run(config(overrides));
    std::map<std::string, Tensor> all;
    run.trainer->step(run.training->draw(1, 1, 4), [&] {
      for (const Parameter& parameter : run.model->parameters().all()) {
        if (const Tensor gradient = parameter.var().gradient())
          all[parameter.spec().name] = gradient.clone();
      }
    });
    return all;
  }

 private:
  fs::path file_ = write_tiny_config();
};

// Frozen alone, and as the only one that learns: every op meets each of its inputs as a constant.
TEST_F(Frozen, TheOtherParametersKeepTheirGradients) {
  const std::vector<Strings> models = {
      {"model.qk_norm=head", "model.positions=rope", "model.norm_placement=sandwich"},
      {"model.family=encoder_decoder", "model.positions=relative", "train.recompute=true"},
      {"model.family=encoder", "model.norm_placement=deepnorm", "model.tie_embeddings=false"},
      {"model.residual=mhc", "model.experts=2"},
      {"model.residual=attention", "model.experts=2", "train.recompute=true"}};
  for (Strings settings : models) {
    settings.insert(settings.end(), {"model.layers=1", "train.threads=1"});
    const std::map<std::string, Tensor> all = gradients(settings);
    for (const auto& [name, unused] : all) {
      std::string others;
      for (const auto& entry : all) others += entry.first == name ? "" : entry.first + ",";
      for (const auto& [frozen, left] : {std::pair(name, all.size() - 1), {others, 1}}) {
        Strings with_freeze = settings;
        with_freeze.push_back("train.freeze=[" + frozen + "]");
        const std::map<std::string, Tensor> some = gradients(with_freeze);
        ASSERT_EQ(some.size(), left) << name;
        for (const auto& [learner, gradient] : some) {
          ASSERT_LT(largest_difference(gradient, all.at(learner)), 1e-6) << name << " " << learner;
        }
      }
    }
  }
}

TEST_F(Frozen, BackwardStopsWhereNothingBelowLearns) {
  for (const char* recompute : {"train.recompute=false", "train.recompute=true"}) {
    const RunSetup run = set_up_run(config(
        {"model.layers=3", "train.freeze=[embedding, '*.positions', '*.blocks.[01]']", recompute}));
    EXPECT_EQ(run.trainer->optimizer().moments()[0].elements(),
              run.model->parameters().trainable_size());
    EXPECT_LT(2 * run.model->parameters().trainable_size(), run.model->parameters().size());
    const KernelProfile profile;
    run.trainer->step(run.training->draw(1, 1, 4));
    EXPECT_EQ(profile.entries().at("attention backward").calls, 1);
    EXPECT_EQ(profile.entries().at("linear backward").calls, 4 + 1);  // and the head, for its input
    EXPECT_FALSE(profile.entries().contains("embedding backward"));
  }
}

TEST_F(Frozen, TheyKeepTheirBitsThroughARunThatResumes) {
  const Request frozen =
      config({"train.freeze=[decoder.blocks.0, '*.bias']", "optimizer.name=muon"});
  train(frozen, {at("whole")});
  train(frozen, {.folder = at("a"), .stop_after = 7});
  train(frozen, {.folder = at("a"), .resume = true});
  EXPECT_TRUE(read("a/last.ckpt") == read("whole/last.ckpt"));
  const RunSetup start = set_up_run(config({}));
  const auto end = load_transformer(open_model(at("a/last.ckpt")));
  for (const Parameter& before : start.model->parameters().all()) {
    const std::string& name = before.spec().name;
    EXPECT_EQ(
        largest_difference(before.var().value(), end->parameters().find(name).var().value()) == 0,
        name.starts_with("decoder.blocks.0.") || name.ends_with(".bias"))
        << name;
  }
}

TEST_F(Frozen, APatternThatMatchesNothingOrEverythingIsRefused) {
  EXPECT_THAT(message_of([&] { set_up_run(config({"train.freeze=encoder"})); }),
              HasSubstr("'encoder' matches no parameter"));
  EXPECT_THAT(message_of([&] { set_up_run(config({"train.freeze='*'"})); }),
              HasSubstr("leaves no parameter"));
}

TEST(Parameters, FreezingAfterTheyHaveValuesKeepsThem) {
  Transformer model({.layers = 1, .heads = 1, .width = 8, .context = 4, .vocab_size = 5});
  model.parameters().initialize(1);
  const ModelInput input{{Tensor::from_ints({1, 3}, {1, 2, 3})}};
  const Tensor before = model(input).value();
  Optimizer stale(model.parameters(), {});
  model.parameters().freeze([](const ParameterSpec& spec) { return spec.shape.rank() == 2; });
  EXPECT_EQ(largest_difference(model(input).value(), before), 0);
  EXPECT_THAT(message_of<Error>([&] { stale.step(); }), HasSubstr("Make a new one"));
}

}  // namespace
}  // namespace tapeformer
