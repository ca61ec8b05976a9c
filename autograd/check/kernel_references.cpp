// Most sizes are odd, so that kernels meet a partial vector, and large enough for several threads.

#include "autograd/check/kernel_references.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "autograd/ops.h"
#include "autograd/ops/mixing.h"
#include "core/backend.h"
#include "core/kernels.h"

namespace tapeformer {
namespace {

using InputVars = const std::vector<Var>&;
using InputValues = const std::vector<Doubles>&;
using References = std::vector<KernelReference>;

constexpr int64_t kRows = 131, kColumns = 67;

template <typename Term>
double sum_of_terms(int64_t count, const Term& term) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += term(i);
  return total;
}

double dot_of(const double* a, const double* b, int64_t count) {
  return sum_of_terms(count, [&](int64_t i) { return a[i] * b[i]; });
}

double log_sum_exp(const double* row, int64_t width = kColumns) {
  return std::log(sum_of_terms(width, [&](int64_t i) { return std::exp(row[i]); }));
}

// 0, 7, 14 and so on, modulo `limit`.
Tensor stepping_ids(int64_t limit) {
  std::vector<int32_t> ids(kRows);
  for (int64_t i = 0; i < kRows; ++i) ids[i] = static_cast<int32_t>(7 * i % limit);
  return Tensor::from_ints({kRows}, ids);
}

void add_elementwise_references(References& all) {
  const Shape matrix = {kRows, kColumns};
  all.push_back({"arithmetic",
                 {matrix, {kColumns}},
                 {},
                 [](InputVars v) { return tanh(v[0] * v[1]) + exp(v[0]); },
                 [](InputValues x, int64_t i) {
                   return std::tanh(x[0][i] * x[1][i % kColumns]) + std::exp(x[0][i]);
                 }});
  all.push_back({"comparisons and roots",
                 {matrix},
                 {},
                 [](InputVars v) { return sqrt(softplus(clamp(v[0], -1.001F, 0.501F))); },
                 [](InputValues x, int64_t i) {
                   return std::sqrt(std::log1p(std::exp(std::clamp(x[0][i], -1.001, 0.501))));
                 }});
  all.push_back({"running sums",
                 {{kRows, 9}},
                 {},
                 [](InputVars v) { return cumsum(v[0]); },
                 [](InputValues x, int64_t i) {
                   return sum_of_terms(i % 9 + 1, [&](int64_t back) { return x[0][i - back]; });
                 }});
  all.push_back({"sums and copies",
                 {matrix},
                 {},
                 [](InputVars v) { return sum(slice(transpose(v[0]), 1, 1, kRows), 1); },
                 [](InputValues x, int64_t i) {
                   return sum_of_terms(kRows - 1,
                                       [&](int64_t row) { return x[0][(row + 1) * kColumns + i]; });
                 }});
  all.push_back({"activation",
                 {matrix},
                 {{kColumns}},
                 [](InputVars v) { return activation(Activation::kGelu, v[0], v[1]); },
                 [](InputValues x, int64_t i) {
                   const double z = x[0][i] + x[1][i % kColumns];
                   return z * std::erfc(-z / std::sqrt(2.0)) / 2;
                 }});
  all.push_back({"embedding",
                 {},
                 {{11, kColumns}},
                 [](InputVars v) { return embedding(v[0], stepping_ids(11), 2); },
                 [](InputValues x, int64_t i) {
                   return 2 * x[0][7 * (i / kColumns) % 11 * kColumns + i % kColumns];
                 }});
  // The mask is the kernel's own, so this checks the scaling, and that backward has the same mask.
  const auto drop = [](const Var& x) {
    return dropout(x, 0.25F, Tensor::from_ints({1, 2}, {1, 2}));
  };
  all.push_back({"dropout",
                 {{1, kRows, kColumns}},
                 {},
                 [drop](InputVars v) { return drop(v[0]); },
                 [mask = drop(Var(Tensor::full({1, kRows, kColumns}, 1))).value().to_vector()](
                     InputValues x, int64_t i) { return mask[i] == 0 ? 0 : x[0][i] / 0.75; }});
}

KernelReference linear_reference(const std::string& name, int64_t inputs, int64_t outputs) {
  return {name,
          {{kRows, inputs}},
          {{outputs, inputs}, {outputs}},
          [](InputVars v) { return linear(v[0], v[1], v[2]); },
          [=](InputValues x, int64_t i) {
            return dot_of(&x[0][i / outputs * inputs], &x[1][i % outputs * inputs], inputs) +
                   x[2][i % outputs];
          }};
}

KernelReference norm_reference(const std::string& name, int64_t rows, int64_t width) {
  return {name,
          {{rows, width}},
          {{width}, {width}},
          [](InputVars v) { return norm(v[0], v[1], v[2]); },
          [width, mean = 0.0, variance = 0.0](InputValues x, int64_t i) mutable {
            if (const double* row = &x[0][i]; i % width == 0) {
              const auto count = static_cast<double>(width);
              mean = sum_of_terms(width, [&](int64_t j) { return row[j]; }) / count;
              variance = dot_of(row, row, width) / count - mean * mean;
            }
            return (x[0][i] - mean) / std::sqrt(variance + 1e-5) * x[1][i % width] +
                   x[2][i % width];
          }};
}

void add_row_references(References& all) {
  const Shape matrix = {kRows, kColumns};
  all.push_back(linear_reference("linear", kColumns, 71));
  all.push_back(norm_reference("norm", kRows, kColumns));
  all.push_back({"softmax",
                 {matrix},
                 {},
                 [](InputVars v) { return softmax(v[0]); },
                 [](InputValues x, int64_t i) {
                   return std::exp(x[0][i] - log_sum_exp(&x[0][i / kColumns * kColumns]));
                 }});
  all.push_back({"log-softmax",
                 {{5, kColumns}},
                 {},
                 [](InputVars v) { return log_softmax(v[0]); },
                 [](InputValues x, int64_t i) {
                   return x[0][i] - log_sum_exp(&x[0][i / kColumns * kColumns]);
                 }});
  all.push_back({"top-k and gather",
                 {},
                 {matrix},
                 [](InputVars v) { return top_k(v[0], 3).values; },
                 [](InputValues x, int64_t i) {
                   const double* row = &x[0][i / 3 * kColumns];
                   Doubles best(3);
                   std::partial_sort_copy(row, row + kColumns, best.begin(), best.end(),
                                          std::greater());
                   return best[i % 3];
                 }});
  constexpr int64_t kWide = 2503;
  all.push_back({"softmax of long rows",
                 {{2, kWide}},
                 {},
                 [](InputVars v) { return softmax(v[0]); },
                 [total = 0.0](InputValues x, int64_t i) mutable {
                   if (i % kWide == 0)
                     total = sum_of_terms(kWide, [&](int64_t j) { return std::exp(x[0][i + j]); });
                   return std::exp(x[0][i]) / total;
                 }});
  all.push_back({"cross-entropy",
                 {},
                 {matrix},
                 [](InputVars v) { return cross_entropy(v[0], stepping_ids(kColumns)); },
                 [](InputValues x, int64_t i) {
                   return log_sum_exp(&x[0][i * kColumns]) - x[0][i * kColumns + 7 * i % kColumns];
                 }});
  all.push_back(
      {"argmax",
       {},
       {matrix},
       [](InputVars v) {
         const Tensor best = Tensor::empty({kRows}, DType::kI32);
         kernels().argmax(v[0].value(), best);
         return Var(Tensor::from_floats({kRows}, {best.ints().begin(), best.ints().end()}));
       },
       [](InputValues x, int64_t i) {
         const double* row = &x[0][i * kColumns];
         return static_cast<double>(std::max_element(row, row + kColumns) - row);
       }});
}

constexpr int64_t kLength = 67;

// Two query heads share one key head, so a packed row holds four heads. The first `padding` keys of
// the first sequence are hidden.
KernelReference attention_reference(const std::string& name, int64_t size, int32_t padding = 0) {
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  return {
      name,
      {{size < 64 ? 2 : 1, kLength, 4 * size}},
      {},
      [=](InputVars v) {
        const Tensor starts = padding > 0 ? Tensor::from_ints({2}, {padding, 0}) : Tensor();
        return attention(v[0], v[0], {{2, 1, size}, scale, {.causal = true, .key_starts = starts}});
      },
      [=, weights = Doubles(kLength)](InputValues x, int64_t i) mutable {
        const int64_t row = i / (2 * size),
                      seen = row % kLength + 1 - (row < kLength ? padding : 0);
        if (seen <= 0) return 0.0;
        const double* query = &x[0][(4 * row + i / size % 2) * size];
        const auto key = [&](int64_t j) { return &x[0][(4 * (row + 1 - seen + j) + 2) * size]; };
        for (int64_t j = 0; i % size == 0 && j < seen; ++j)
          weights[j] = std::exp(scale * dot_of(query, key(j), size));
        return sum_of_terms(seen, [&](int64_t j) { return weights[j] * key(j)[size + i % size]; }) /
               sum_of_terms(seen, [&](int64_t j) { return weights[j]; });
      }};
}

// Token i of the batch is at position 7 i mod 100 if `given`, and else at its place in its
// sequence.
KernelReference rope_reference(const std::string& name, int64_t size, bool given) {
  return {name,
          {{given ? 1 : 2, given ? kRows : kLength, 4 * size}},
          {},
          [=](InputVars v) {
            const Tensor positions = given ? stepping_ids(100).reshaped({1, kRows}) : Tensor();
            return rope(v[0], {.heads = {2, 1, size}, .positions = positions});
          },
          [=](InputValues x, int64_t i) {
            if (i / size % 4 == 3) return x[0][i];
            const int64_t half = size / 2, token = i / (4 * size);
            const double angle =
                static_cast<double>(given ? 7 * token % 100 : token % kLength) *
                std::pow(10000.0, -static_cast<double>(i % half) / static_cast<double>(half));
            const double other = i % size < half ? -x[0][i + half] : x[0][i - half];
            return x[0][i] * std::cos(angle) + other * std::sin(angle);
          }};
}

void add_attention_references(References& all) {
  constexpr int64_t kSize = 6;
  all.push_back(rope_reference("rope", kSize, false));
  all.push_back(rope_reference("rope at given positions", kSize, true));
  all.push_back(attention_reference("attention", kSize));
  all.push_back(attention_reference("attention, left-padded", 8, 35));
  all.push_back(attention_reference("attention, heads of 64", 64));  // which may be in int16
}

// A GPU has other kernels for these sizes, or cuts the work up in another way.
void add_gpu_references(References& all) {
  for (const int64_t size : {24, 72})
    all.push_back(attention_reference("attention, heads of " + std::to_string(size), size));
  all.push_back(linear_reference("linear, aligned", 32, 48));
  all.push_back(norm_reference("norm of many rows", 1100, 8));
  all.push_back(norm_reference("norm of long rows", 3, 768));
  all.push_back(norm_reference("norm of very long rows", 2, 4104));
  constexpr int64_t kWidth = 8, kTokens = 1027;
  all.push_back({"head of an odd vocabulary",
                 {{kRows, kWidth}},
                 {{kTokens, kWidth}},
                 [](InputVars v) {
                   return cross_entropy(linear(v[0], v[1], {}, DType::kF32), stepping_ids(kTokens));
                 },
                 [logits = Doubles(kTokens)](InputValues x, int64_t i) mutable {
                   for (int64_t token = 0; token < kTokens; ++token)
                     logits[token] = dot_of(&x[0][i * kWidth], &x[1][token * kWidth], kWidth);
                   return log_sum_exp(logits.data(), kTokens) - logits[7 * i % kTokens];
                 }});
}

void add_mixing_references(References& all) {
  all.push_back({"normed linear",
                 {},
                 {{kRows, kColumns}, {5, kColumns}},
                 [](InputVars v) { return normed_linear(v[0], v[1], 1e-5F); },
                 [](InputValues x, int64_t i) {
                   const double* row = &x[0][i / 5 * kColumns];
                   return dot_of(row, &x[1][i % 5 * kColumns], kColumns) /
                          std::sqrt(dot_of(row, row, kColumns) / kColumns + 1e-5);
                 }});
  all.push_back({"mix",
                 {},
                 {{kRows, 3 * kColumns}, {kRows, 3}},
                 [](InputVars v) { return mix({v[0]}, v[1], kColumns); },
                 [](InputValues x, int64_t i) {
                   return sum_of_terms(3, [&](int64_t run) {
                     const int64_t source = i / kColumns * 3 + run;
                     return x[1][source] * x[0][source * kColumns + i % kColumns];
                   });
                 }});
  all.push_back({"sinkhorn",
                 {},
                 {{kRows, 9}},
                 [](InputVars v) { return sinkhorn(v[0], 1); },
                 [](InputValues x, int64_t i) {
                   const auto by_row = [&](int64_t row) {
                     const double* logits = &x[0][i / 9 * 9 + row * 3];
                     return std::exp(logits[i % 3]) /
                            sum_of_terms(3, [&](int64_t j) { return std::exp(logits[j]); });
                   };
                   return by_row(i % 9 / 3) / sum_of_terms(3, by_row);
                 }});
}

// The weights after one update at a rate of 1/2, from the inputs: weights, gradients and momentum.
Var updated_weights(InputVars v, const std::function<void(const kernel::Update&)>& apply) {
  const kernel::Segment segment{.rows = kRows, .columns = kColumns, .rate = 0.5F};
  kernel::Update update{
      .segments = {&segment, 1}, .clip_norm = 1, .beta1 = 0.5F, .beta2 = 0.75F, .epsilon = 1};
  update.values = v[0].value().clone();
  update.gradients = v[1].value();
  update.first_moments = v[2].value().clone();
  update.second_moments = Tensor::zeros(v[0].shape());
  update.step = Tensor::full({3}, 1);
  update.gradient_norm = Tensor::full({}, 0.5F);
  apply(update);
  return Var(update.values);
}

void add_optimizer_references(References& all) {
  constexpr int64_t kCount = kRows * kColumns;
  const std::vector<Shape> state(3, Shape{kCount});
  all.push_back(
      {"gradient norm",
       {},
       {{kCount}},
       [](InputVars v) {
         const Tensor length = Tensor::empty({});
         kernels().l2_norm(v[0].value(), length);
         return Var(length);
       },
       [](InputValues x, int64_t) { return std::sqrt(dot_of(x[0].data(), x[0].data(), kCount)); }});
  all.push_back({"sgd",
                 {},
                 state,
                 [](InputVars v) { return updated_weights(v, kernels().sgd); },
                 [](InputValues x, int64_t i) { return x[0][i] - (x[2][i] / 2 + x[1][i]) / 2; }});
  all.push_back({"adam",
                 {},
                 state,
                 [](InputVars v) { return updated_weights(v, kernels().adam); },
                 [](InputValues x, int64_t i) {
                   return x[0][i] - (x[2][i] + x[1][i]) / 4 / (std::abs(x[1][i]) / 2 + 1);
                 }});
  all.push_back({"muon's momentum",
                 {},
                 state,
                 [](InputVars v) {
                   return updated_weights(v, [](kernel::Update update) {
                     const Tensor directions = Tensor::empty({1, kRows, kColumns});
                     kernels().nesterov(update, directions);
                     update.direction_gain = 100;
                     kernels().descend(update, directions);
                   });
                 },
                 [length = 0.0](InputValues x, int64_t i) mutable {
                   const auto ahead = [&](int64_t j) { return x[2][j] + 3 * x[1][j]; };
                   if (i == 0)
                     length = std::sqrt(
                         sum_of_terms(kCount, [&](int64_t j) { return ahead(j) * ahead(j); }));
                   return x[0][i] - 50 * ahead(i) / length;
                 }});
}

}  // namespace

std::vector<KernelReference> kernel_references() {
  References all;
  add_elementwise_references(all);
  add_row_references(all);
  add_attention_references(all);
  add_mixing_references(all);
  add_optimizer_references(all);
  if (!backend().shares_host_memory()) add_gpu_references(all);
  return all;
}

}  // namespace tapeformer
