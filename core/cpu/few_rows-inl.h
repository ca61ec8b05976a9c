// A few rows by a weight matrix, as in generation. Packing the weights would cost more than the
// product, so this reads each of their rows once, where it lies. A row gets the same bits whichever
// rows go with it.

#if defined(TAPEFORMER_FEW_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_FEW_ROWS_INL_H
#undef TAPEFORMER_FEW_ROWS_INL_H
#else
#define TAPEFORMER_FEW_ROWS_INL_H
#endif

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

#if TAPEFORMER_AVX512 || HWY_TARGET == HWY_AVX2
namespace few_rows {

constexpr int kOutputs = 4;  // rows of the weights, whose sums are in registers with those of ...
constexpr int kInputs = TAPEFORMER_AVX512 ? 6 : 3;  // ... this many rows of the input

// The weights that come next, which are fetched evenly while these are multiplied.
struct Ahead {
  const char* next;
  int64_t step;
};

template <int kRows, bool kBf16>
HWY_NOINLINE void multiply_rows(const kernel::Matmul& call, const float* x, Cursor out,
                                int64_t first, Ahead& ahead) {
  const int64_t count = std::min<int64_t>(kOutputs, call.n - first), depth = call.k;
  Cursor weights[kOutputs];
  for (int64_t j = 0; j < kOutputs; ++j) {
    weights[j] = Cursor(call.b) + (first + std::min(j, count - 1)) * depth;
    weights[j].bf16 = kBf16;  // for the compiler
  }
  Vec sums[kRows * kOutputs];
#pragma GCC unroll 24
  for (Vec& sum : sums) sum = splat(0);
  const char* next = ahead.next;
  const int64_t step = ahead.step;
  for_chunks(depth, [&](auto at) TAPEFORMER_INLINED {
    Vec inputs[kRows];
#pragma GCC unroll 6
    for (int64_t i = 0; i < kRows; ++i) inputs[i] = at.load(x + i * depth);
#pragma GCC unroll 4
    for (int64_t j = 0; j < kOutputs; ++j) {
      const Vec weight = at.load(weights[j]);
#pragma GCC unroll 6
      for (int64_t i = 0; i < kRows; ++i)
        sums[i * kOutputs + j] = hn::MulAdd(inputs[i], weight, sums[i * kOutputs + j]);
    }
#pragma GCC unroll 4
    for (int64_t line = 0; line < kLanes / 4; ++line, next += step) prefetch(next);
  });
  ahead.next = next;
  const Chunk<false> at{0, count};
  const Vec bias = call.bias ? at.load(address_of(call.bias) + first) : splat(0);
#pragma GCC unroll 6
  for (int64_t i = 0; i < kRows; ++i) {
    float dots[kLanes] = {};
#pragma GCC unroll 4
    for (int64_t j = 0; j < kOutputs; ++j) dots[j] = sum_of(sums[i * kOutputs + j]);
    at.store(hn::LoadU(Floats(), dots) + bias, out + (i * call.n + first));
  }
}

template <bool kBf16>
void multiply_outputs(const kernel::Matmul& call, const float* x, int64_t first) {
  const Cursor weights = call.b, out = call.out;
  const int64_t passes = (call.m + kInputs - 1) / kInputs;
  Ahead ahead{(weights + (first + kOutputs) * call.k).data, (weights.bytes(16) - 1) / passes + 1};
  int64_t row = 0;
  const auto take = [&]<int kRows>() HWY_ATTR {
    for (; call.m - row >= kRows; row += kRows)
      multiply_rows<kRows, kBf16>(call, x + row * call.k, out + row * call.n, first, ahead);
  };
  take.template operator()<kInputs>();
  take.template operator()<2>();
  take.template operator()<1>();
}

// The weights are transposed, and there is one product.
inline void multiply(const kernel::Matmul& call) {
  const Tensor x = call.a.to(DType::kF32);
  const auto outputs =
      call.b.dtype() == DType::kBF16 ? multiply_outputs<true> : multiply_outputs<false>;
  parallel_for((call.n + kOutputs - 1) / kOutputs, call.m * call.k, [&](Range range) HWY_ATTR {
    WorkCount::add({(range.end - range.begin) * kOutputs * call.m * call.k});
    for (int64_t i = range.begin; i < range.end; ++i) outputs(call, address_of(x), i * kOutputs);
  });
}

}  // namespace few_rows
#endif

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
