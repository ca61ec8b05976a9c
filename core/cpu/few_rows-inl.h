// A few rows by a weight matrix, as in generation. Packing the weights would cost more than the
// product, so this reads each of their rows once, where it lies. A row gets the same bits whichever
// rows go with it.

#if defined(TAPEFORMER_FEW_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_FEW_ROWS_INL_H
#undef TAPEFORMER_FEW_ROWS_INL_H
#else
#define TAPEFORMER_FEW_ROWS_INL_H
#endif

#include "core/cpu/tile_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

#if TAPEFORMER_OWN_PRODUCTS
namespace few_rows {

constexpr int kOutputs = 4;  // rows of the weights, whose sums are in registers with those of ...
constexpr int kInputs = 3 * kWidestBlock / 2;  // ... this many rows of the input

constexpr int64_t kBlock = 32, kMostRows = 64;  // outputs that are one piece of work, and inputs

// Some inputs by kOutputs rows of the weights.
struct Dots {
  const float* inputs;
  char* weights[kOutputs];
  int64_t depth;
  float* results;  // with room for a whole vector in each row
  // The next weights are fetched evenly while these are multiplied.
  const char* ahead;
  int64_t ahead_step;
};

constexpr int64_t kResultStride = kBlock + kLanes;

HWY_INLINE void add_product(Register& sum, Register a, Register b) {
#if TAPEFORMER_NEON
  sum = hn::MulAdd(a, b, sum);
#else  // left alone, g++ keeps some sums on the stack
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
}

template <int kRows, bool kBf16>
HWY_NOINLINE void take_dots(Dots& p) {
  const Dots own = p;
  Register sums[kRows * kOutputs];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kOutputs; ++i) sums[i] = in_register(splat(0));
  const char* ahead = own.ahead;
  for_chunks(own.depth, [&](auto at) TAPEFORMER_INLINED {
    Register inputs[kRows];
#pragma GCC unroll 6
    for (int64_t i = 0; i < kRows; ++i)
      inputs[i] = in_register(at.load(own.inputs + i * own.depth));
#pragma GCC unroll 4
    for (int64_t j = 0; j < kOutputs; ++j) {
      Cursor row;
      row.data = own.weights[j];
      row.bf16 = kBf16;
      const Register weight = in_register(at.load(row));
#pragma GCC unroll 6
      for (int64_t i = 0; i < kRows; ++i) add_product(sums[i * kOutputs + j], inputs[i], weight);
    }
#pragma GCC unroll 4
    for (int64_t line = 0; line < kLanes / 4; ++line, ahead += own.ahead_step) prefetch(ahead);
  });
#pragma GCC unroll 6
  for (int64_t i = 0; i < kRows; ++i) {
    Square square;
#pragma GCC unroll 4
    for (int64_t j = 0; j < kOutputs; ++j) square.rows[j] = Vec{sums[i * kOutputs + j]};
    hn::StoreU(square.sums(), Floats(), own.results + i * kResultStride);
  }
  p.ahead = ahead;
  p.inputs += kRows * own.depth;
  p.results += kRows * kResultStride;
}

template <bool kBf16>
void multiply_block(const kernel::Matmul& call, const float* x, int64_t first) {
  const Cursor weights = call.b, out = call.out;
  const int64_t count = std::min(kBlock, call.n - first);
  const int64_t passes = (call.m + kInputs - 1) / kInputs;
  float results[kMostRows * kResultStride];
  for (int64_t j = 0; j < count; j += kOutputs) {
    Dots dots{x,
              {},
              call.k,
              results + j,
              (weights + (first + j + kOutputs) * call.k).data,
              (weights.bytes(16) - 1) / passes + 1};
    for (int64_t i = 0; i < kOutputs; ++i)
      dots.weights[i] = (weights + (first + std::min(j + i, count - 1)) * call.k).data;
    int64_t left = call.m;
    for (; left >= kInputs && left != kInputs + 1; left -= kInputs) take_dots<kInputs, kBf16>(dots);
    for (; left >= 2; left -= 2) take_dots<2, kBf16>(dots);
    if (left > 0) take_dots<1, kBf16>(dots);
  }
  const float* bias = call.bias ? address_of(call.bias) + first : nullptr;
  for (int64_t i = 0; i < call.m; ++i) {
    for_chunks(count, [&](auto at) HWY_ATTR {
      at.store(at.load(results + i * kResultStride) + at.load_or_zeros(bias),
               out + (i * call.n + first));
    });
  }
}

// The weights are transposed, there is one product, and it has at most kMostRows.
inline void multiply(const kernel::Matmul& call) {
  const Tensor x = call.a.to(DType::kF32);
  const auto block = call.b.dtype() == DType::kBF16 ? multiply_block<true> : multiply_block<false>;
  parallel_for((call.n + kBlock - 1) / kBlock, kBlock / kOutputs * call.m * call.k,
               [&](Range range) HWY_ATTR {
                 WorkCount::add({(range.end - range.begin) * kBlock * call.m * call.k});
                 for (int64_t i = range.begin; i < range.end; ++i)
                   block(call, address_of(x), i * kBlock);
               });
}

}  // namespace few_rows
#endif

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
