#include "tests/core/reference.h"

#include <cmath>
#include <numeric>

#include "autograd/tape.h"
#include "core/cpu/backend.h"
#include "core/device.h"
#include "core/random.h"

namespace tapeformer {
namespace {

Values doubles_of(const Tensor& tensor) {
  const std::vector<float> values = tensor.to_vector();
  return {values.begin(), values.end()};
}

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double root_mean_square(const Values& values) {
  return std::sqrt(dot(values, values) / static_cast<double>(values.size()));
}

}  // namespace

Values generate(size_t count, const std::function<double(size_t)>& element) {
  Values values(count);
  for (size_t i = 0; i < count; ++i) values[i] = element(i);
  return values;
}

double total(size_t count, const std::function<double(size_t)>& term) {
  double sum = 0;
  for (size_t i = 0; i < count; ++i) sum += term(i);
  return sum;
}

KernelTest::KernelTest() {
  const std::string& target = std::get<0>(GetParam());
  use_device(target == "cuda" ? Device::kCuda : Device::kCpu);
  if (target != "cuda") cpu::use_vector_target(target);
  set_thread_count(3);
}

KernelTest::~KernelTest() {
  cpu::use_vector_target(cpu::vector_targets().front());
  set_thread_count(0);
}

Var KernelTest::activations(const Shape& shape) {
  return Var::leaf(Random(++leaves_).normal(shape).to(dtype()));
}

// Already rounded, so that a bf16 product sees the values that the reference does.
Var KernelTest::weights(const Shape& shape) {
  return Var::leaf(activations(shape).value().to(DType::kF32));
}

void KernelTest::expect_match(const Vars& inputs, const std::function<Var(const Vars&)>& op,
                              const std::function<Values(const Arrays&)>& reference) {
  const Precision precision(dtype());
  const double tolerance = dtype() == DType::kF32 ? 1e-5 : 2e-2;
  Arrays arrays;
  for (const Var& input : inputs) arrays.push_back(doubles_of(input.value()));
  const Values expected = reference(arrays);

  Random random(99);
  Tensor seed;
  std::array<Arrays, 2> gradients;  // after one backward pass, and after two
  for (Arrays& after_pass : gradients) {
    Tape tape;
    const Var result = op(inputs);
    const Values actual = doubles_of(result.value());
    ASSERT_EQ(actual.size(), expected.size());
    const double scale = root_mean_square(expected);
    for (size_t i = 0; i < actual.size(); ++i) {
      ASSERT_NEAR(actual[i], expected[i], tolerance * (scale + std::abs(expected[i])))
          << "at " << i;
    }
    if (!seed) seed = random.normal(result.shape()).to(dtype());
    tape.backward(result, seed);
    for (const Var& input : inputs) after_pass.push_back(doubles_of(input.gradient()));
  }

  // The slope along the first element, the last, and random directions that move them all.
  constexpr double kStep = 1e-7;
  for (size_t input = 0; input < inputs.size(); ++input) {
    const Values original = arrays[input];
    for (int trial = 0; trial < 4; ++trial) {
      Values direction(original.size());
      if (trial < 2) (trial == 0 ? direction.front() : direction.back()) = 1;
      if (trial >= 2) direction = doubles_of(random.normal({std::ssize(original)}));
      const auto moved = [&](double step) {
        for (size_t i = 0; i < original.size(); ++i)
          arrays[input][i] = original[i] + step * direction[i];
        return dot(reference(arrays), doubles_of(seed));
      };
      const double slope = (moved(kStep) - moved(-kStep)) / (2 * kStep);
      const double scale =
          root_mean_square(gradients[0][input]) * std::sqrt(dot(direction, direction));
      const double margin = 4 * tolerance * (scale + std::abs(slope)) + 1e-5;
      EXPECT_NEAR(dot(gradients[0][input], direction), slope, margin) << "input " << input;
      EXPECT_NEAR(dot(gradients[1][input], direction), 2 * slope, 2 * margin) << "input " << input;
    }
    arrays[input] = original;
    inputs[input].clear_gradient();
  }
}

}  // namespace tapeformer
