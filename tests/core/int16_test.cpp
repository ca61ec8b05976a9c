#include <cmath>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/cpu/backend.h"
#include "core/device.h"
#include "core/kernels.h"
#include "core/random.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

// The parameter is a vector target. Those without the integer kernel multiply in f32.
class Int16Test : public ::testing::TestWithParam<std::string> {
 protected:
  Int16Test() {
    cpu::use_vector_target(GetParam());
    set_thread_count(3);
  }
  ~Int16Test() override {
    cpu::use_vector_target(cpu::vector_targets().front());
    set_thread_count(0);
  }

  static bool rounds() { return GetParam().starts_with("AVX"); }

  // `form` has a bit for each transposed operand.
  static kernel::Matmul product(const Shape& sizes, int form, int64_t batch = 1) {
    return {.a = Random(1).normal({batch * sizes[0] * sizes[2]}),
            .b = Random(2).normal({batch * sizes[1] * sizes[2]}),
            .batch = batch,
            .m = sizes[0],
            .n = sizes[1],
            .k = sizes[2],
            .transpose_a = (form & 1) != 0,
            .transpose_b = (form & 2) != 0,
            .out = {Random(3).normal({batch * sizes[0] * sizes[1]})},
            .int16 = true};
  }

  // The largest error of a sample of the results, each over the root of its terms' sum of squares.
  static double largest_error(const kernel::Matmul& call) {
    const std::vector<float> before = call.out.tensor.to_vector();
    kernels().matmul(call);
    const float* a = call.a.floats().data();
    const float* b = call.b.floats().data();
    const std::vector<float> results = call.out.tensor.to_vector();
    double largest = 0;
    for (int64_t at = std::ssize(results) - 1; at >= 0; at -= call.k > 256 ? 29 : 1) {
      const int64_t item = at / call.n / call.m;
      const int64_t i = at / call.n % call.m;
      const int64_t j = at % call.n;
      double sum = call.out.add ? before[at] : call.bias ? call.bias.floats()[j] : 0;
      double squares = 0;
      for (int64_t k = 0; k < call.k; ++k) {
        const double term =
            double{
                a[item * call.m * call.k + (call.transpose_a ? k * call.m + i : i * call.k + k)]} *
            b[item * call.n * call.k + (call.transpose_b ? j * call.k + k : k * call.n + j)];
        sum += term;
        squares += term * term;
      }
      const double error = std::abs(results[at] - sum) / std::sqrt(squares);
      largest = std::isnan(error) ? INFINITY : std::max(largest, error);
    }
    return largest;
  }
};

TEST_P(Int16Test, ProductsMatchDoublePrecision) {
  // Between them: partial tiles and words, several runs, and each side longer than a block.
  for (const Shape& sizes : {Shape{49, 53, 51},
                             {96, 64, 256},
                             {211, 59, 259},
                             {50, 3301, 257},
                             {55, 67, 2503},
                             {3511, 210, 700}}) {
    for (int form = 0; form < 4; ++form) {
      kernel::Matmul call = product(sizes, form);
      call.out.add = (form + sizes[0]) % 2 == 1;
      if (!call.out.add) call.bias = Random(4).normal({call.n});
      const double error = largest_error(call);
      EXPECT_LT(error, rounds() ? 4e-3 : 3e-5) << sizes[0] << " rows, form " << form;
      EXPECT_EQ(error > 3e-5, rounds()) << sizes[0] << " rows, form " << form;
    }
  }
  EXPECT_LT(largest_error(product({50, 49, 53}, 2, 4)), 4e-3);
  for (int form = 0; form < 4; ++form) EXPECT_LT(largest_error(product({5, 64, 64}, form)), 1e-5);
}

TEST_P(Int16Test, EachRowHasAScaleAndTheLargestSumsFit) {
  const kernel::Matmul call = product({48, 48, 600}, 2);
  std::ranges::fill(call.b.mutable_floats(), -3);
  for (int row = 0; row < call.m; ++row) {
    std::ranges::fill(call.a.mutable_floats().subspan(row * call.k, call.k),
                      std::ldexp(1.0F, 3 * row - 80));
  }
  EXPECT_LT(largest_error(call), 1e-4);
  std::ranges::fill(call.a.mutable_floats(), 0);
  kernels().matmul(call);
  EXPECT_THAT(call.out.tensor.to_vector(), ::testing::Each(0));
}

TEST_P(Int16Test, AValueThatIsNotFiniteReachesItsRowOrColumn) {
  for (const float bad : {NAN, -NAN, INFINITY, -INFINITY}) {
    for (int form = 0; form < 8; ++form) {
      const kernel::Matmul call = product({49, 51, 301}, form);
      const bool in_a = form < 4;
      (in_a ? call.a : call.b).mutable_floats().back() = bad;
      kernels().matmul(call);
      EXPECT_EQ(std::ranges::count_if(call.out.tensor.floats(),
                                      [](float x) { return !std::isfinite(x); }),
                in_a ? call.n : call.m);
    }
  }
}

TEST_P(Int16Test, LinearRoundsAllThreeProductsAndKeepsTensorsInF32) {
  const auto results = [](DType dtype) {
    const Precision precision(dtype);
    const Var x = Var::leaf(Random(1).normal({64, 80}));
    const Var weight = Var::leaf(Random(2).normal({72, 80}));
    Tape tape;
    const Var y = linear(x, weight, {});
    tape.backward(y, Random(3).normal(y.shape()));
    return std::array{y.value(), x.gradient(), weight.gradient()};
  };
  const auto exact = results(DType::kF32);
  const auto rounded = results(DType::kInt16);
  for (size_t i = 0; i < exact.size(); ++i) {
    EXPECT_EQ(rounded[i].dtype(), DType::kF32);
    EXPECT_EQ(rounded[i].to_vector() != exact[i].to_vector(), rounds());
    EXPECT_THAT(rounded[i].to_vector(),
                ::testing::Pointwise(::testing::FloatNear(0.03), exact[i].to_vector()));
  }
}

TEST_P(Int16Test, HalfOfASymmetricProductGivesAllOfIt) {
  for (const int64_t side : {48, 75, 131}) {
    for (const int form : {1, 2}) {
      kernel::Matmul call = product({side, side, 70}, form, form == 1 ? 3 : 1);
      call.b = call.a;
      call.symmetric = true;
      EXPECT_LT(largest_error(call), 4e-3) << side << ", form " << form;
    }
  }
}

// Attention's result and its gradient, for one sequence.
std::array<std::vector<float>, 2> attend(const Tensor& packed, const AttentionOptions& options,
                                         DType dtype) {
  const Precision precision(dtype);
  const Var x = Var::leaf(packed);
  Tape tape;
  const Var y = attention(x, x, options);
  tape.backward(y, Random(3).normal(y.shape()));
  return {y.value().to_vector(), x.gradient().to_vector()};
}

TEST_P(Int16Test, AttentionMatchesF32UnderEachMask) {
  const auto one = [](int32_t value) { return Tensor::from_ints({1}, {value}); };
  const std::vector<AttentionOptions> cases = {
      {{2, 1, 64}, 0.125F, {.causal = true}},
      {{1, 1, 32}, 0.2F, {.key_lengths = one(151)}, 2},
      {{1, 1, 48}, 0.15F, {.causal = true, .window = 77}},
      {{1, 1, 64}, 0.125F, {.causal = true, .prefix_lengths = one(60), .key_starts = one(37)}}};
  for (const AttentionOptions& options : cases) {
    const Tensor packed = Random(1).normal({1, 203, options.heads.packed_width()});
    const auto exact = attend(packed, options, DType::kF32);
    const auto rounded = attend(packed, options, DType::kInt16);
    for (size_t i = 0; i < exact.size(); ++i) {
      EXPECT_EQ(rounded[i] != exact[i], GetParam() == "AVX2");
      EXPECT_THAT(rounded[i], ::testing::Pointwise(::testing::FloatNear(1e-2), exact[i]));
    }
  }
}

// One key has 8,000 times the weight of each of the others, which together have a fifth of it all.
TEST_P(Int16Test, OneSharpKeyDoesNotHideALongFlatTail) {
  constexpr int64_t kKeys = 2048, kSize = 32;
  const Tensor packed = Tensor::zeros({1, kKeys, 3 * kSize});
  const std::span<float> values = packed.mutable_floats();
  for (int64_t row = 0; row < kKeys; ++row) {
    values[row * 3 * kSize] = 1;
    values[row * 3 * kSize + kSize] = row == 5 ? std::log(8000.0F) : 0;
    values[row * 3 * kSize + 2 * kSize] = row == 5 ? -1 : 1;
  }
  const Precision precision(DType::kInt16);
  const Var x(packed);
  const Tensor y = attention(x, x, {{1, 1, kSize}, 1, {.causal = true}}).value();
  EXPECT_NEAR(y.floats()[(kKeys - 1) * kSize], (2047.0 - 8000) / (2047 + 8000), 5e-3);
}

TEST_P(Int16Test, AttentionDoesNotRoundATokenByWhatFollowsIt) {
  const AttentionOptions options{{1, 1, 64}, 0.125F, {.causal = true}};
  const Tensor packed = Random(1).normal({1, 100, 192});
  std::vector<float> before = attend(packed, options, DType::kInt16)[0];
  for (float& value : packed.mutable_floats().subspan(int64_t{71} * 192)) value *= 30;
  std::vector<float> after = attend(packed, options, DType::kInt16)[0];
  for (std::vector<float>* result : {&before, &after}) result->resize(int64_t{71} * 64);
  EXPECT_EQ(before, after);
}

INSTANTIATE_TEST_SUITE_P(Targets, Int16Test, ::testing::ValuesIn(cpu::vector_targets()),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace tapeformer
