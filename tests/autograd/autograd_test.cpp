#include "autograd/gradient_check.h"
#include "autograd/ops.h"
#include "autograd/ops/mixing.h"
#include "autograd/tape.h"
#include "core/backend.h"
#include "core/random.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

Var leaf(const Shape& shape, uint64_t seed) { return Var::leaf(Random(seed).normal(shape)); }

TEST(Ops, EachPassesAFiniteDifferenceCheck) {
  const Var x = leaf({2, 5, 12}, 1);
  const Var y = leaf({2, 5, 12}, 2);
  const Var row = leaf({12}, 3);
  const Var column = leaf({5, 1}, 4);
  const Var matrix = leaf({7, 12}, 5);
  const Var bias = leaf({7}, 6);
  const Var gain = leaf({4}, 7);
  const Var distances = leaf({9, 1}, 8);
  const Tensor ids = Tensor::from_ints({2, 5}, {3, 3, 3, 3, 0, 6, 1, 2, 3, 4});
  const Tensor keys = Tensor::from_ints({2, 2}, {1, 2, 3, 4});
  const Heads heads{1, 1, 4};
  const Var chosen = top_k_mask(leaf({2, 5, 2}, 9), 1);
  const Var spaced =
      Var::leaf(Tensor::from_floats({6}, {0.75F, -2, 3, -0.25F, 1.75F, 1}));  // no ties
  const auto by_head = [](const Var& v) { return reshape(v, {2, 5, 3, 4}); };
  const std::map<std::string, std::function<Var()>> ops = {
      {"add", [&] { return x + column + row + 1; }},
      {"subtract", [&] { return 1 - (column - x) - row; }},
      {"multiply", [&] { return -x * column * row * x; }},
      {"divide", [&] { return x / (2 + row * row) / 3; }},
      {"exp", [&] { return exp(x); }},
      {"log", [&] { return log(1 + x * x); }},
      {"tanh", [&] { return tanh(x); }},
      {"sigmoid", [&] { return sigmoid(x); }},
      {"sqrt", [&] { return sqrt(1 + x * x); }},
      {"silu", [&] { return silu(x); }},
      {"softplus", [&] { return softplus(x); }},
      {"log_sigmoid", [&] { return log_sigmoid(x); }},
      {"log_softmax", [&] { return log_softmax(x); }},
      {"where", [&] { return where(slice(chosen, -1, 0, 1), x, row); }},
      {"maximum and minimum",
       [&] { return maximum(spaced, 1 - spaced) * minimum(spaced, -spaced); }},
      {"clamp", [&] { return clamp(spaced, -1.1F, 1.4F); }},
      {"cumsum", [&] { return cumsum(x, 1); }},
      {"gather", [&] { return gather(slice(matrix, 0, 0, 2), ids); }},
      {"top_k", [&] { return top_k(spaced, 3).values; }},
      {"softmax", [&] { return softmax(x); }},
      {"sum", [&] { return sum(x, 1) * sum(column); }},
      {"mean", [&] { return mean(x, -1) * mean(column); }},
      {"reshape",
       [&] {
         return reshape(x, {12, 10});
       }},
      {"transpose", [&] { return transpose(x, 0, 2); }},
      {"slice", [&] { return slice(x, 1, 1, 3) + slice(x, -2, 2, 4); }},
      {"concat",
       [&] {
         return concat({x, y, x}, 1);
       }},
      {"matmul", [&] { return matmul(matmul(x, transpose(y)), matmul(x, transpose(matrix))); }},
      {"linear", [&] { return linear(x, matrix, bias); }},
      {"embedding", [&] { return embedding(matrix, ids, 3); }},
      {"gelu", [&] { return activation(Activation::kGelu, x, row); }},
      {"swiglu", [&] { return activation(Activation::kSwiGlu, x, row); }},
      {"norm", [&] { return norm(x, row, row); }},
      {"add_norm", [&] { return add_norm(x, y, row, {}).normalised; }},
      {"add_norm of one input, sum only",
       [&] { return add_norm(x, x, row, {}, {.stream_scale = 2}).sum; }},
      {"query_key_norm", [&] { return query_key_norm(x, heads, gain, gain); }},
      {"rope", [&] { return rope(x, {heads}); }},
      {"attention",
       [&] {
         return attention(x, x, {heads, 0.5F, {.causal = true}}, distances);
       }},
      {"attention across",
       [&] {
         return attention(x, y, {heads, 0.5F});
       }},
      {"rope at given positions",
       [&] {
         return rope(by_head(x), {.heads = {3, 0, 4}, .positions = ids});
       }},
      {"attention with a mask",
       [&] {
         return attention(by_head(x), by_head(y), by_head(x),
                          {0.5F, {.causal = true}, slice(row, 0, 0, 5)});
       }},
      {"dropout", [&] { return dropout(x, 0.3F, keys); }},
      {"cross_entropy",
       [&] {
         return cross_entropy(x, ids, {0.1F, 0.1F});
       }},
      {"mix",
       [&] {
         return mix({x, y, x}, y, 6);
       }},
      {"normed_linear", [&] { return normed_linear(x, matrix, 1e-5F); }},
      {"sinkhorn", [&] { return sinkhorn(slice(x, -1, 0, 9), 3); }},
      {"take_rows and put_rows",
       [&] {
         return put_rows({take_rows(x, chosen, 0), take_rows(y, chosen, 1)}, chosen);
       }},
      {"recompute", [&] {
         const auto both = [&](const std::vector<Var>& h) {
           return std::vector{tanh(h[0] * row), h[1], h[0] * h[1]};
         };
         const std::vector<Var> results = recompute(both, {x, y});
         return results[0] * results[1] + x;
       }}};
  for (const auto& [name, op] : ops) {
    EXPECT_LT(gradient_error(op, {x, y, row, column, matrix, bias, gain, distances, spaced}), 2e-3)
        << name;
  }
}

Var cube(const Var& x, float claimed_factor) {
  Tensor y = x.value().clone();
  for (float& value : y.mutable_floats()) value = value * value * value;
  return apply_op({"cube", {x}}, y, [x = Var(x.value()), claimed_factor](const Gradients& g) {
    g.add(0, (claimed_factor * x * x * Var(g.output())).value());
  });
}

TEST(CustomOp, TheCheckTellsARightGradientFromAWrongOne) {
  const Var x = leaf({9}, 1);
  EXPECT_LT(gradient_error([&] { return cube(x, 3); }, {x}), 1e-3);
  EXPECT_GT(gradient_error([&] { return cube(x, 2.9F); }, {x}), 3e-2);
}

TEST(CustomOp, ASmallWrongGradientCannotHideBehindALargeRightOne) {
  const Var large = leaf({9}, 1);
  const Var small = leaf({9}, 2);
  const auto error_with = [&](float factor) {
    return gradient_error([&] { return 30 * large + 0.01F * cube(small, factor); }, {large, small});
  };
  EXPECT_LT(error_with(3), 1e-3);
  EXPECT_GT(error_with(2), 0.2);
}

TEST(Tape, AGradientThatIsSharedIsCopiedBeforeItIsAddedTo) {
  const Var a = Var::leaf(Tensor::from_floats({2}, {1, 2}));
  const Var b = Var::leaf(Tensor::from_floats({2}, {3, 4}));
  const Tensor seed = Tensor::from_floats({2}, {1, 10});
  Tape tape;
  tape.backward((a + a) + (a + b), seed);
  EXPECT_THAT(a.gradient().to_vector(), ElementsAre(3, 30));
  EXPECT_THAT(b.gradient().to_vector(), ElementsAre(1, 10));
  EXPECT_THAT(seed.to_vector(), ElementsAre(1, 10));
}

TEST(Tape, RecordsOnlyWhileOpenAndRunsOnce) {
  const Var x = leaf({3}, 1);
  EXPECT_FALSE((x * x).needs_gradient());
  Tape tape;
  {
    const NoTape no_tape;
    EXPECT_FALSE((x * x).needs_gradient());
  }
  EXPECT_TRUE(Tape::is_blank());
  const Var loss = sum(x * x);
  EXPECT_FALSE(Tape::is_blank());
  EXPECT_THAT(message_of<Error>([&] { tape.backward(x * x); }), HasSubstr("shape [3]; sum it"));
  tape.backward(loss);
  EXPECT_THAT(message_of<Error>([&] { tape.backward(loss); }), HasSubstr("call backward once"));
}

TEST(Tape, ALongChainNeedsNoRecursion) {
  const Var x = Var::leaf(Tensor::full({}, 1));
  Tape tape;
  Var y = x;
  for (int i = 0; i < 50'000; ++i) y = y + x;
  tape.backward(y);
  EXPECT_EQ(x.gradient().item(), 50'001);
}

TEST(Ops, ErrorsNameTheOpAndTheShapes) {
  const Var x = leaf({2, 3}, 1);
  EXPECT_THAT(message_of<Error>([&] { x + leaf({2}, 2); }),
              HasSubstr("add: the shapes [2, 3] and [2]"));
  EXPECT_THAT(message_of<Error>([&] { matmul(x, x); }), HasSubstr("matmul: [2, 3] by [2, 3]"));
  EXPECT_THAT(message_of<Error>([&] { embedding(x, Tensor::from_ints({1}, {2})); }),
              HasSubstr("the id 2 is outside a table of 2 rows"));
  EXPECT_THAT(message_of<Error>([&] {
                cross_entropy(x, Tensor::from_ints({2}, {0, 3}));
              }),
              HasSubstr("the target 3 is not one of the 3 classes"));
  EXPECT_THAT(message_of<Error>([&] {
                gather(x, Tensor::from_ints({2, 1}, {0, 3}));
              }),
              HasSubstr("the index 3 is outside an axis of 3"));
  EXPECT_THAT(message_of<Error>([&] { top_k(x, 4); }), HasSubstr("cannot choose 4"));
  const Var q = leaf({1, 3, 2, 4}, 3);
  EXPECT_THAT(message_of<Error>([&] { attention(q, q, q, {.mask = x}); }),
              HasSubstr("a mask of [2, 3] does not broadcast"));
}

TEST(Recorder, SeesEachOpButNotItsOwn) {
  struct Names : Recorder {
    void record(const Op& op, const std::vector<Var>& outputs) override {
      seen.emplace_back(op.name);
      sum(outputs[0]);
    }
    Strings seen;
  };
  Names names;
  tanh(leaf({2}, 1) * 2);
  EXPECT_THAT(names.seen, ElementsAre("multiply", "tanh"));
}

TEST(Parameters, CountingTakesNoMemory) {
  const int64_t before = backend().pool.reserved_bytes();
  Parameters parameters;
  parameters.declare({"huge", {1 << 20, 1 << 20}, ParameterGroup::kMatrix, {{1 << 20, {}}}});
  EXPECT_EQ(parameters.count(), int64_t{1} << 40);
  EXPECT_EQ(backend().pool.reserved_bytes(), before);
}

TEST(Parameters, OneWithoutAGradientIsNamedUnlessItIsSparse) {
  for (const bool sparse : {false, true}) {
    Parameters parameters;
    const Parameter used = parameters.declare({"used", {2}, ParameterGroup::kVector, {{2, {}}}});
    const Parameter idle =
        parameters.declare({"idle", {2}, ParameterGroup::kVector, {{2, {}}}, sparse});
    parameters.initialize(1);
    Tape tape;
    tape.backward(sum(used + idle));
    parameters.clear_gradients();
    tape.backward(sum(used));
    if (sparse) {
      EXPECT_THAT(parameters.gradients().view(idle.offset(), {2}).to_vector(), ElementsAre(0, 0));
    } else {
      EXPECT_THAT(message_of<Error>([&] { parameters.gradients(); }),
                  HasSubstr("idle got no gradient"));
    }
  }
}

}  // namespace
}  // namespace tapeformer
