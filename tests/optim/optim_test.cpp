#include <cmath>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "optim/optimizer.h"
#include "optim/schedule.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

TEST(Schedule, FollowsItsFormulas) {
  const auto at = [](Decay decay, int64_t update) {
    return rate_factor({10, decay, 0.1, 0.2}, update, 110);
  };
  EXPECT_DOUBLE_EQ(at(Decay::kCosine, 1), 0.1);
  EXPECT_DOUBLE_EQ(at(Decay::kCosine, 10), 1);
  EXPECT_DOUBLE_EQ(at(Decay::kCosine, 61), 0.55);
  EXPECT_NEAR(at(Decay::kCosine, 110), 0.1, 1e-3);
  EXPECT_DOUBLE_EQ(at(Decay::kLinear, 36), 0.775);
  EXPECT_DOUBLE_EQ(at(Decay::kConstant, 110), 1);
  EXPECT_DOUBLE_EQ(at(Decay::kInverseSqrt, 40), 0.5);
  EXPECT_DOUBLE_EQ(at(Decay::kWsd, 89), 1);
  EXPECT_DOUBLE_EQ(at(Decay::kWsd, 100), 0.55);
}

TEST(Schedule, IsPositiveAndFiniteAtTheEdges) {
  for (const Decay decay :
       {Decay::kConstant, Decay::kCosine, Decay::kLinear, Decay::kInverseSqrt, Decay::kWsd}) {
    for (const auto& [warmup, steps] : {std::pair(0, 1), {10, 10}, {20, 10}}) {
      for (int update = 1; update <= steps; ++update) {
        const double factor = rate_factor({warmup, decay, 0}, update, steps);
        EXPECT_TRUE(factor > 0 && factor <= 1) << factor;
      }
    }
  }
}

class OneOfEachGroup : public ::testing::Test {
 protected:
  OneOfEachGroup() {
    using enum ParameterGroup;
    for (const ParameterGroup group : {kMatrix, kEmbedding, kHead, kVector}) {
      parameters.declare(
          {std::to_string(static_cast<int>(group)), {1}, group, {{1, {Init::kConstant, 1}}}});
    }
    parameters.initialize(1);
  }

  std::vector<float> after_step(const OptimizerConfig& config, float gradient) {
    Tape tape;
    for (const Parameter& parameter : parameters.all()) tape.backward(parameter * gradient);
    norm = Optimizer(parameters, config).step(0.5).item();
    std::vector<float> values;
    for (const Parameter& parameter : parameters.all())
      values.push_back(parameter.var().value().item());
    return values;
  }

  Parameters parameters;
  float norm = 0;
};

TEST_F(OneOfEachGroup, EachHasItsRateAndVectorsDoNotDecay) {
  const OptimizerConfig config{.name = OptimizerKind::kSgd,
                               .lr = 1,
                               .matrix_lr = 2,
                               .embedding_lr = 4,
                               .head_lr = 8,
                               .weight_decay = 1,
                               .clip_norm = 0};
  EXPECT_THAT(after_step(config, 3), ElementsAre(-3, -7, -15, -0.5));
  EXPECT_EQ(norm, 6);
}

TEST_F(OneOfEachGroup, AGradientThatIsNotFiniteChangesNothing) {
  for (const OptimizerKind kind :
       {OptimizerKind::kAdamW, OptimizerKind::kMuon, OptimizerKind::kSgd}) {
    EXPECT_THAT(after_step({.name = kind}, NAN), ElementsAre(1, 1, 1, 1));
    EXPECT_TRUE(std::isnan(norm));
  }
}

}  // namespace
}  // namespace tapeformer
