// Matrix products, as calls for cuBLAS. Its fast kernels want each row to be whole packs, which a
// vocabulary's seldom is. So the rows of such a matrix are padded, and the product is cut in two: a
// large one over the whole packs, and a thin one over the rest.

#include "core/cuda/lowering.h"

namespace tapeformer::cuda {
namespace {

bool can_be_padded(const Tensor& matrix) {
  return matrix.elements() == TensorInternals::whole_storage(matrix).elements();
}

bool is_worth_padding(const Tensor& matrix, int64_t columns) {
  constexpr int64_t kLeastRows = 16, kLeastColumns = 1024;
  return matrix.columns() == columns && columns % kPack != 0 && columns >= kLeastColumns &&
         matrix.rows() >= kLeastRows && can_be_padded(matrix);
}

Tensor padded_like(const Tensor& matrix) {
  return Tensor::empty({matrix.rows(), packs_of(matrix.columns()) * kPack}, matrix.dtype());
}

// An operand that is stored with so many columns. With `pad`, it is padded first.
Matrix operand_of(const Tensor& tensor, int64_t columns, bool pad) {
  if (pad && !TensorInternals::padded(tensor)) {
    const Tensor wider = padded_like(tensor);
    kernels().copy(
        {{tensor.rows(), columns}, {tensor, {columns, 1}}, {wider, {wider.columns(), 1}}});
    TensorInternals::set_padded(tensor, wider);
  }
  return pad ? matrix_of(tensor) : Matrix{on_gpu(tensor), columns};
}

void skip(Array& array, int64_t elements) {
  if (array.data == nullptr) return;
  const int64_t bytes = elements * (array.bf16 ? 2 : 4);
  array.data += bytes;
  array.bytes -= bytes;
}

// Shortens `side` to whole packs, and returns the product over the rest of it.
Gemm cut_off(Gemm& c, int64_t Gemm::*side) {
  Gemm rest = c;
  rest.*side %= kPack;
  const int64_t kept = c.*side -= rest.*side;
  if (side == &Gemm::m) {
    skip(rest.a, c.transpose_a ? kept : kept * c.a_stride);
    skip(rest.out, kept * c.out_stride);
  } else if (side == &Gemm::n) {
    skip(rest.b, c.transpose_b ? kept * c.b_stride : kept);
    skip(rest.bias, kept);
    skip(rest.out, kept);
  } else {
    skip(rest.a, c.transpose_a ? kept * c.a_stride : kept);
    skip(rest.b, c.transpose_b ? kept : kept * c.b_stride);
    rest.bias = {};
    rest.out.add = true;
  }
  return rest;
}

// The operands are not empty, and cuBLAS can write the output's type.
void append_gemm(const kernel::Matmul& c) {
  const bool on_tensor_cores = c.a.dtype() == DType::kBF16 && c.batch == 1;
  const int64_t a_columns = c.transpose_a ? c.m : c.k;
  const bool pad_a = on_tensor_cores && is_worth_padding(c.a, a_columns);
  const bool pad_out = on_tensor_cores && c.transpose_b && is_worth_padding(c.out.tensor, c.n);
  const Tensor bias = c.bias ? TensorInternals::operand(c.bias, c.out.tensor.dtype()) : Tensor();
  const Matrix b = operand_of(c.b, c.transpose_b ? c.k : c.n, false);
  const Matrix a = operand_of(c.a, a_columns, pad_a);
  const Matrix out = pad_out ? matrix_of(c.out, true) : Matrix{on_gpu(c.out), c.n};
  Gemm call{a.array, b.array,  on_gpu(bias), out.array,  c.batch,       c.m,          c.n,
            c.k,     a.stride, b.stride,     out.stride, c.transpose_a, c.transpose_b};
  if (!pad_a && !pad_out) return append(call);
  const Gemm rest = cut_off(call, pad_out ? &Gemm::n : c.transpose_a ? &Gemm::m : &Gemm::k);
  append(call);
  append(rest);
}

}  // namespace

Matrix matrix_of(const Tensor& tensor) {
  if (!tensor) return {};
  const Tensor wider = TensorInternals::padded(tensor);
  const Tensor& stored = wider ? wider : tensor;
  return {on_gpu(stored), stored.columns()};
}

Matrix matrix_of(const Destination& out, bool pad) {
  if (pad && out && !out.add && can_be_padded(out.tensor) && !TensorInternals::padded(out.tensor))
    TensorInternals::set_padded(out.tensor, padded_like(out.tensor));
  Matrix matrix = matrix_of(out.tensor);
  matrix.array.add = out.add;
  return matrix;
}

void multiply(const kernel::Matmul& c) {
  const Tensor& out = c.out.tensor;
  if (out.elements() == 0) return;
  if (c.k == 0) {
    if (!c.out.add) kernels().zero(out);
    if (c.bias) kernels().copy({{c.batch * c.m, c.n}, {c.bias, {0, 1}}, {out, {c.n, 1}}, true});
  } else if (c.a.dtype() == DType::kF32 && out.dtype() == DType::kBF16) {
    kernel::Matmul unrounded = c;  // cuBLAS cannot round the product of f32 operands
    unrounded.out = {Tensor::empty(out.shape())};
    append_gemm(unrounded);
    kernels().combine({.a = unrounded.out.tensor, .out = c.out});
  } else {
    append_gemm(c);
  }
}

// The bias goes last, since its sum can wait only while nothing else uses the output's gradient.
void linear_backward(const kernel::LinearGradients& gradients) {
  if (gradients.weight) multiply(*gradients.weight);
  if (gradients.input) multiply(*gradients.input);
  if (gradients.bias) sum_in_passes(*gradients.bias);
}

}  // namespace tapeformer::cuda
