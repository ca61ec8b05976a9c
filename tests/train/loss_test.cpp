// The losses over the vocabulary, against the whole batch's logits and finite differences.

#include "train/tasks/loss.h"

#include "core/random.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

// The parameter is the size of the vocabulary: with 50 tokens there is one chunk, and with 17,000
// there are two.
class TokenLosses : public ::testing::TestWithParam<int64_t> {
 protected:
  TokenLosses() {
    model.parameters().initialize(1);
    shake(model.parameters(), 2);
    Random random(GetParam());
    for (const int64_t length : {150, 90, 120}) {
      Example& example = examples.emplace_back();
      for (int64_t i = 0; i < length; ++i) {
        example.tokens.push_back(static_cast<int32_t>(random.below(GetParam())));
        example.targets.push_back(i % 7 == 3 ? kNoTarget
                                             : static_cast<int32_t>(random.below(GetParam())));
      }
    }
    batch = collate(examples);
    std::vector<float> values(batch.targets.size());
    for (float& value : values) value = static_cast<float>(random.uniform() - 0.3);
    weights = Var(Tensor::from_floats({3, 150}, values));
  }

  Var whole_cross_entropy() const {
    return cross_entropy(model(batch.input), Tensor::from_ints({3, 150}, batch.targets));
  }
  Loss::Result backward(const std::function<Loss()>& make, Tensor& gradients) const {
    Tape tape;
    Loss::Result result = make().backward(tape, 0.5F);
    gradients = model.parameters().gradients().clone();
    model.parameters().clear_gradients();
    return result;
  }
  void expect_same(const std::function<Loss()>& tried, const std::function<Loss()>& wanted) const {
    Tensor ours, theirs;
    EXPECT_NEAR(backward(tried, ours).sum.item(), backward(wanted, theirs).sum.item(), 1e-2);
    EXPECT_LT(largest_difference(ours, theirs), 2e-4);
    EXPECT_NEAR(tried().value().sum.item(), wanted().value().sum.item(), 1e-2);
  }

  Transformer model{
      {.layers = 1, .heads = 1, .width = 4, .context = 150, .vocab_size = GetParam()}};
  std::vector<Example> examples;
  Batch batch;
  Var weights;  // [examples, length]
};

TEST_P(TokenLosses, LogProbsAreAnOpLikeAnyOther) {
  ASSERT_EQ(head_chunk_rows(model.config()) < count_targets(examples), GetParam() > 50);
  EXPECT_LT(largest_difference(log_probs(model, batch).value(), (-whole_cross_entropy()).value()),
            1e-5);
  expect_same([&] { return log_probs(model, batch) * weights * 3; },
              [&] { return whole_cross_entropy() * weights * -3; });
}

TEST_P(TokenLosses, LogProbsMatchFiniteDifferences) {
  const auto loss = [&] { return Loss(log_probs(model, batch) * weights); };
  Tensor gradients;
  backward(loss, gradients);
  // Along the gradient itself, where the slope is its length.
  const Var direction(gradients);
  const float length = std::sqrt(sum(direction * direction).value().item());
  const Var start(model.parameters().values().clone());
  const auto at_offset = [&](float offset) {
    const Tensor moved = (start + direction * (offset / length)).value();
    std::ranges::copy(moved.floats(), model.parameters().values().mutable_floats().begin());
    return 0.5 * loss().value().sum.item();
  };
  EXPECT_NEAR((at_offset(2e-3F) - at_offset(-2e-3F)) / 4e-3, length, 0.02 * length);
}

TEST_P(TokenLosses, TheFusedLossCanBeScaledAddedToAndDropped) {
  expect_same([&] { return token_loss(model, batch); }, [&] { return whole_cross_entropy(); });
  expect_same(
      [&] {
        token_loss(model, batch);
        return token_loss(model, batch) * 0.25F + log_probs(model, batch) * weights;
      },
      [&] { return whole_cross_entropy() * (0.25F - weights); });
}

TEST_P(TokenLosses, AChunkGivesAnotherModelsLogitsAtItsOwnPlaces) {
  Transformer teacher(model.config());
  teacher.parameters().initialize(3);
  shake(teacher.parameters(), 4);
  const auto agreement = [](const Var& ours, const Var& theirs) {
    return sum(softmax(theirs) * log_softmax(ours), -1);
  };
  std::vector<float> is_scored;
  for (const int32_t target : batch.targets) is_scored.push_back(target == kNoTarget ? 0 : 1);
  expect_same(
      [&] {
        return token_loss(model, batch, [&](const Var& logits, const Chunk& chunk) {
          return agreement(logits, chunk.logits({&teacher}));
        });
      },
      [&] {
        return agreement(model(batch.input), constant_logits({&teacher}, batch)) *
               Var(Tensor::from_floats({3, 150}, is_scored));
      });
  for (const Parameter& parameter : teacher.parameters().all())
    EXPECT_FALSE(parameter.var().gradient());
}

TEST_P(TokenLosses, ABatchWithNoTargetHasALossOfZero) {
  std::ranges::fill(batch.targets, kNoTarget);
  const auto everywhere = [](const Var& logits, const Chunk&) { return sum(logits, -1); };
  expect_same([&] { return token_loss(model, batch, everywhere) + log_probs(model, batch); },
              [&] { return whole_cross_entropy(); });
}

INSTANTIATE_TEST_SUITE_P(InOneChunkAndTwo, TokenLosses, ::testing::Values(50, 17'000));

}  // namespace
}  // namespace tapeformer
