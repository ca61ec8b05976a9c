// The shapes at which a kernel changes its plan: whole packs or odd ones, views that are not
// aligned, sums of several passes, rows too wide for registers, and a vocabulary's padded rows.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "autograd/ops/attention_detail.h"
#include "autograd/tape.h"
#include "core/random.h"
#include "tests/core/reference.h"

namespace tapeformer {
namespace {

// The same values, starting `shift` elements into their storage.
Var shifted(const Var& x, int64_t shift) {
  std::vector<float> values = x.value().to_vector();
  values.insert(values.begin(), shift, NAN);
  const Tensor all = Tensor::from_floats({std::ssize(values)}, values).to(x.value().dtype());
  return Var::leaf(all.view(shift, x.shape()));
}

Values rms_normalised(const Values& x, const Values& gain, const Values& bias) {
  const size_t width = gain.size();
  const Values scales = generate(x.size() / width, [&](size_t row) {
    const double squares = total(width, [&](size_t i) { return std::pow(x[row * width + i], 2); });
    return 1 / std::sqrt(squares / static_cast<double>(width) + 1e-5);
  });
  return generate(x.size(), [&](size_t i) {
    return x[i] * scales[i / width] * gain[i % width] + bias[i % width];
  });
}

TEST_P(KernelTest, ViewsGiveTheSameWhereverTheyStart) {
  constexpr int64_t kRows = 5, kWidth = 24;
  for (const int64_t shift : {0, 1, 4}) {
    expect_match(
        {shifted(activations({kRows, kWidth}), shift), shifted(weights({kWidth}), shift),
         shifted(weights({kWidth}), shift), shifted(weights({kWidth, kWidth}), shift)},
        [](const Vars& v) {
          return norm(v[0], v[1], v[2], {NormKind::kRmsNorm}) + linear(v[0], v[3], v[2]) +
                 tanh(v[0]) * v[1] + activation(Activation::kReluSquared, v[0], v[2]) +
                 sum(v[0], 0);
        },
        [](const Arrays& a) {
          const Values normed = rms_normalised(a[0], a[1], a[2]);
          return generate(normed.size(), [&](size_t i) {
            const size_t j = i % kWidth;
            const double* row = &a[0][i - j];
            return normed[i] + std::inner_product(row, row + kWidth, &a[3][j * kWidth], a[2][j]) +
                   std::tanh(a[0][i]) * a[1][j] + std::pow(std::max(0.0, a[0][i] + a[2][j]), 2) +
                   total(kRows, [&](size_t k) { return a[0][k * kWidth + j]; });
          });
        });
  }
}

// Teams within a warp, of a block, with several rows each, and with several packs for each member.
TEST_P(KernelTest, NormsOfAnyWidth) {
  for (const Shape& shape : {Shape{19, 16}, {3, 264}, {2, 4107}}) {
    expect_match(
        {activations(shape), weights({shape[1]}), weights({shape[1]})},
        [](const Vars& v) { return norm(v[0], v[1], v[2], {NormKind::kRmsNorm}); },
        [](const Arrays& a) { return rms_normalised(a[0], a[1], a[2]); });
  }
}

// These are large, so the test is one that needs no reference: rows that repeat add up.
TEST_P(KernelTest, AVectorsGradientAddsUpOverManyRows) {
  constexpr int64_t kRows = 7, kCopies = 301, kWidth = 136;
  const Var x = activations({kRows, kWidth}), gain = weights({kWidth}), bias = weights({kWidth});
  const auto gradients = [&](int64_t copies) {
    Tape tape;
    const Var rows(concat(Vars(copies, x), 0).value());
    const Var y = activation(Activation::kGelu, norm(rows, gain, {}, {}), bias);
    tape.backward(y, Tensor::full(y.shape(), 1 / static_cast<float>(copies)));
    const Tensor both = concat({Var(gain.gradient()), Var(bias.gradient())}, 0).value();
    gain.clear_gradient();
    bias.clear_gradient();
    return both;
  };
  EXPECT_LT(largest_difference(gradients(kCopies), gradients(1)), 2e-4);
}

TEST_P(KernelTest, LongSums) {
  for (const Shape& shape : {Shape{2, 1031, 9}, {1, 70'001, 1}, {300, 3, 1}}) {
    const Var x = activations(shape);
    const std::vector<float> values = x.value().to_vector(), sums = sum(x, 1).value().to_vector();
    const size_t terms = shape[1], inner = shape[2];
    for (size_t i = 0; i < sums.size(); ++i) {
      const auto term = [&](size_t k) {
        return values[(i / inner * terms + k) * inner + i % inner];
      };
      ASSERT_NEAR(sums[i], total(terms, term), 1e-5 * std::sqrt(terms)) << shape.str();
    }
  }
}

// Of a vocabulary that 8 does not divide: alone, with a bias, and with a second use of its logits.
TEST_P(KernelTest, AHeadAndItsLoss) {
  constexpr int64_t kRows = 16, kWidth = 8, kTokens = 1027;
  std::vector<int32_t> targets(kRows, kTokens - 1);
  for (int32_t row = 1; row < kRows; row += 2) targets[row] = 67 * row;
  for (const int kind : {0, 1, 2}) {
    Vars inputs = {activations({kRows, kWidth}), weights({kTokens, kWidth})};
    if (kind == 1) inputs.push_back(weights({kTokens}));
    expect_match(
        inputs,
        [&](const Vars& v) {
          const Var logits = linear(v[0], v[1], kind == 1 ? v[2] : Var(), DType::kF32);
          const Var other = kind == 2 ? mean(logits, 1) : Var(Tensor::zeros({}));
          return cross_entropy(logits, Tensor::from_ints({kRows}, targets)) + other;
        },
        [&](const Arrays& a) {
          return generate(kRows, [&](size_t row) {
            const Values logits = generate(kTokens, [&](size_t i) {
              const double* x = &a[0][row * kWidth];
              return std::inner_product(x, x + kWidth, &a[1][i * kWidth], kind == 1 ? a[2][i] : 0);
            });
            const double mean = total(kTokens, [&](size_t i) { return logits[i] / kTokens; });
            return std::log(total(kTokens, [&](size_t i) { return std::exp(logits[i]); })) -
                   logits[targets[row]] + (kind == 2 ? mean : 0);
          });
        });
  }
}

TEST_P(KernelTest, TheLikeliestTokenOfAnOddVocabulary) {
  constexpr int64_t kRows = 16, kTokens = 1027;
  const Precision precision(dtype());
  const Var logits = linear(activations({kRows, 8}), weights({kTokens, 8}), {}, DType::kF32);
  const Tensor best = Tensor::empty({kRows}, DType::kI32);
  kernels().argmax(logits.value(), best);
  for (int64_t row = 0; row < kRows; ++row) {
    const std::span<const float> own = logits.value().floats().subspan(row * kTokens, kTokens);
    EXPECT_EQ(best.ints()[row], std::ranges::max_element(own) - own.begin());
  }
}

// Without the probabilities, a GPU takes these from its tiled kernel.
TEST_P(KernelTest, EntropiesAndLargestScoresAreThoseOfTheProbabilities) {
  constexpr int64_t kLength = 131;
  const Var qkv = activations({1, kLength, 24});
  const AttentionOptions options{{1, 1, 8}, 0.7F, {.causal = true}};
  const auto all = attention_detail(qkv, qkv, options, {}, DetailLevel::kProbabilities);
  const auto brief = attention_detail(qkv, qkv, options, {}, DetailLevel::kEntropies);
  const std::vector<float> p = all.probabilities.to_vector(), x = qkv.value().to_vector();
  for (int64_t query = 0; query < kLength; ++query) {
    double entropy = 0, largest = -INFINITY;
    for (int64_t key = 0; key <= query; ++key) {
      entropy -= p[query * kLength + key] * std::log(p[query * kLength + key]);
      const float* q = &x[24 * query];
      largest = std::max(largest, 0.7 * std::inner_product(q, q + 8, &x[24 * key + 8], 0.0));
    }
    ASSERT_NEAR(brief.entropies.floats()[query], entropy, 1e-3) << query;
    ASSERT_NEAR(brief.largest_scores.floats()[query], largest, 1e-3) << query;
  }
}

}  // namespace
}  // namespace tapeformer
