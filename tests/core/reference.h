#pragma once

// Holds an op against a plain function in double precision, on every vector target.

#include "autograd/ops.h"
#include "tests/support.h"

namespace tapeformer {

using Values = std::vector<double>;
using Arrays = std::vector<Values>;
using Vars = std::vector<Var>;

Values generate(size_t count, const std::function<double(size_t)>& element);
double total(size_t count, const std::function<double(size_t)>& term);

// The parameter is a vector target, or "cuda", and the type of the activations. It runs on three
// threads.
class KernelTest : public ::testing::TestWithParam<std::tuple<std::string, DType>> {
 protected:
  KernelTest();
  ~KernelTest() override;

  static DType dtype() { return std::get<1>(GetParam()); }
  // Random leaves: one of the activations' type, and one in f32.
  Var activations(const Shape& shape);
  Var weights(const Shape& shape);

  // Checks the op's result, and its gradients against central differences of the reference, both
  // where they overwrite and where they add.
  static void expect_match(const Vars& inputs, const std::function<Var(const Vars&)>& op,
                           const std::function<Values(const Arrays&)>& reference);

 private:
  uint64_t leaves_ = 0;
};

}  // namespace tapeformer
