// Our own matrix products, for AVX2, AVX-512 and NEON, and the choice among them. oneDNN shares out
// its work without regard to which core holds which rows, and is slow to pack a transposed operand.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/blocked_matmul.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/column_sums-inl.h"
#include "core/cpu/few_rows-inl.h"
#include "core/cpu/float_product-inl.h"
#include "core/cpu/int16_product-inl.h"
#include "core/cpu/shared_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

#if TAPEFORMER_OWN_PRODUCTS

constexpr int64_t kFewestToPack = 12;  // rows

const Method* int16_method([[maybe_unused]] const kernel::Matmul& call) {
#if !TAPEFORMER_NEON
  if (int16::repays(call)) return &int16::kMethod;
#endif
  return nullptr;
}

bool has_few_rows(const kernel::Matmul& call) {
  if (call.batch != 1 || !call.transpose_b || (call.transpose_a && call.m > 1)) return false;
  // With long rows, the sums across lanes cost little. bf16 multiplies faster if it is packed.
  const bool long_rows =
      call.k >= 256 && call.m <= few_rows::kMostRows && call.a.dtype() == DType::kF32;
  return call.m > 0 && (call.m < kFewestToPack || (long_rows && int16_method(call) == nullptr));
}

// The blocked product that suits a call, if one does.
const Method* method_for(const kernel::Matmul& call) {
  if (has_few_rows(call)) return nullptr;
  if (const Method* rounded = int16_method(call)) return rounded;
  if ((call.m < kFewestToPack && !call.transpose_a) || call.m == 0 || call.n == 0 || call.k == 0 ||
      call.batch == 0)
    return nullptr;
  const bool wide_result = call.out.tensor.dtype() == DType::kF32;
  if (call.a.dtype() == DType::kF32) return wide_result ? &floats::kMethod : nullptr;
  const bool fits = goes_in_pairs(call.a) && (wide_result || call.k <= 2 * floats::kWholeDepth) &&
                    (!call.transpose_b || call.k % 2 == 0);
  return fits ? &floats::kMethod : nullptr;
}

Job whole_of(const kernel::Matmul& call) {
  return {call,        call.a,      call.b,     call.out, address_of(call.bias),
          {0, call.m}, {0, call.n}, {0, call.k}};
}

int threads_for_product(const kernel::Matmul& call) {
  constexpr int64_t kResultsInABlock = 256;
  return threads_for((call.batch * call.m * call.n - 1) / kResultsInABlock + 1,
                     call.k * kResultsInABlock / 32);
}

void matmul(const kernel::Matmul& call) {
  if (has_few_rows(call)) return few_rows::multiply(call);
  const Method* method = method_for(call);
  if (method == nullptr) return onednn_matmul(call);
  multiply_in_parallel(whole_of(call), {0, call.batch}, *method, threads_for_product(call));
}

// All in one parallel region, which matters where a layer is narrow.
void linear_backward(const kernel::LinearGradients& wanted) {
  if (!wanted.weight || !wanted.input) return compute_in_turn(wanted);
  const kernel::Matmul &weight = *wanted.weight, &input = *wanted.input;
  const Method *for_weight = method_for(weight), *for_input = method_for(input);
  const float* dx = address_of(input.out.tensor);  // x may also be the weight or the bias
  if (for_weight == nullptr || for_input == nullptr || dx == address_of(weight.out.tensor) ||
      (wanted.bias && dx == address_of(wanted.bias->out.tensor)))
    return compute_in_turn(wanted);
  const int threads = threads_for_product(input);
  const Plan first(whole_of(weight), {0, 1}, *for_weight, threads);
  const Plan second(whole_of(input), {0, 1}, *for_input, threads);
  if (first.shared_words() + second.shared_words() > kSharedWords) return compute_in_turn(wanted);
  SharedProduct weight_product(first, threads, shared_memory());
  SharedProduct input_product(second, threads, shared_memory() + first.shared_words());
  std::optional<ColumnSums> sums;
  if (wanted.bias) sums.emplace(wanted.bias->inner);
  on_threads(threads, [&](int thread) HWY_ATTR {
    weight_product.pack(thread);
    input_product.pack(thread);
    if (wanted.bias && sums) {
      const Range rows = share_of(wanted.bias->count, thread, threads);
      WorkCount::add({.bytes = 4 * (rows.end - rows.begin) * wanted.bias->inner});
      add_rows(wanted.bias->x, wanted.bias->inner, rows, wanted.bias->scale, sums->start(thread));
    }
    weight_product.multiply(thread);
    input_product.multiply(thread);
    weight_product.finish(thread);  // the input's has no transposed a, and so no spare copy
  });
  if (wanted.bias && sums) sums->finish(wanted.bias->out);
}

void install_blocked_matmul(Kernels& table) {
  table.matmul = matmul;
  table.linear_backward = linear_backward;
}

#else

void install_blocked_matmul(Kernels& /*table*/) {}

#endif

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_blocked_matmul)
