#include "core/tensor.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/backend.h"
#include "core/check.h"
#include "core/tensor_internals.h"

namespace tapeformer {

// On a back end with memory of its own, the host works on a mirror. Whichever side used the values
// last has the current ones, and they are copied across when the other side asks.
struct Tensor::Storage {
  Storage(int64_t elements, DType dtype)
      : block(elements * size_of(dtype)),
        elements(elements),
        bytes(elements * size_of(dtype)),
        mirrored(!block.owner().shares_host_memory()) {}

  std::byte* for_device(bool writing) {
    if (!mirrored) return block.data();
    if (newest == kHost) block.owner().upload(block.data(), mirror.data(), bytes);
    newest = writing || newest == kDevice ? kDevice : kBoth;
    return block.data();
  }

  std::byte* for_host(bool writing) {
    if (!mirrored) return block.data();
    mirror.resize(bytes);
    if (newest == kDevice) block.owner().download(mirror.data(), block.data(), bytes);
    newest = writing || newest == kHost ? kHost : kBoth;
    return mirror.data();
  }

  PooledBlock block;
  int64_t elements, bytes;
  bool mirrored;
  enum { kBoth, kHost, kDevice } newest = kBoth;
  std::vector<std::byte> mirror;
  bool is_master = false;
  bool copy_is_current = false;
  Tensor bf16_copy;
  Tensor padded;  // if defined, only this has the values, in its first `unpadded_columns`
  int64_t unpadded_columns = 0;
};

namespace {

template <typename T>
std::span<T> host_span(const Tensor& tensor, DType expected) {
  check(static_cast<bool>(tensor), "the tensor is undefined");
  check(tensor.dtype() == expected, "the tensor holds {}, not {}", name_of(tensor.dtype()),
        name_of(expected));
  return {static_cast<T*>(TensorInternals::host_address(tensor, !std::is_const_v<T>)),
          static_cast<size_t>(tensor.elements())};
}

template <typename T>
Tensor from_values(const Shape& shape, const std::vector<T>& values, DType dtype) {
  check(std::ssize(values) == shape.elements(), "{} values do not fill the shape {}", values.size(),
        shape);
  Tensor tensor = Tensor::empty(shape, dtype);
  std::copy(values.begin(), values.end(), host_span<T>(tensor, dtype).begin());
  return tensor;
}

}  // namespace

const char* name_of(DType dtype) {
  if (dtype == DType::kI32) return "i32";
  if (dtype == DType::kInt16) return "int16";
  return dtype == DType::kF32 ? "f32" : "bf16";
}

Tensor Tensor::empty(const Shape& shape, DType dtype) {
  check(dtype != DType::kInt16, "int16 is a precision, and no tensor holds it. Use f32");
  Tensor tensor;
  tensor.storage_ = std::make_shared<Storage>(shape.elements(), dtype);
  tensor.shape_ = shape;
  tensor.dtype_ = dtype;
  return tensor;
}

Tensor Tensor::zeros(const Shape& shape, DType dtype) {
  Tensor tensor = empty(shape, dtype);
  kernels().zero(tensor);
  return tensor;
}

Tensor Tensor::full(const Shape& shape, float value) {
  Tensor tensor = empty(shape);
  std::ranges::fill(tensor.mutable_floats(), value);
  return tensor;
}

Tensor Tensor::from_floats(const Shape& shape, const std::vector<float>& values) {
  return from_values(shape, values, DType::kF32);
}

Tensor Tensor::from_ints(const Shape& shape, const std::vector<int32_t>& values) {
  return from_values(shape, values, DType::kI32);
}

Tensor Tensor::reshaped(const Shape& shape) const {
  check(shape.elements() == elements(), "reshape: {} has {} elements, but {} has {}", shape_,
        elements(), shape, shape.elements());
  return view(0, shape);
}

Tensor Tensor::view(int64_t first_element, const Shape& shape) const {
  check(first_element >= 0 && first_element + shape.elements() <= elements(),
        "a view of {} from element {} does not fit in {}", shape, first_element, shape_);
  Tensor result = *this;
  result.offset_ += first_element;
  result.shape_ = shape;
  return result;
}

Tensor Tensor::clone() const {
  if (dtype_ == DType::kI32) return from_ints(shape_, {ints().begin(), ints().end()});
  Tensor result = empty(shape_, dtype_);
  kernels().combine({.a = *this, .out = {result}});
  return result;
}

Tensor Tensor::to(DType dtype) const {
  if (dtype == dtype_) return *this;
  check(dtype != DType::kI32 && dtype_ != DType::kI32, "{} does not convert to {}", name_of(dtype_),
        name_of(dtype));
  Tensor result = empty(shape_, dtype);
  kernels().combine({.a = *this, .out = {result}});
  return result;
}

std::span<const float> Tensor::floats() const { return host_span<const float>(*this, DType::kF32); }

std::span<float> Tensor::mutable_floats() const { return host_span<float>(*this, DType::kF32); }

std::span<const int32_t> Tensor::ints() const {
  return host_span<const int32_t>(*this, DType::kI32);
}

std::vector<float> Tensor::to_vector() const {
  std::optional<UseBackend> owner;  // the host can read a tensor of any device
  if (storage_ && &storage_->block.owner() != &backend()) owner.emplace(storage_->block.owner());
  const Tensor wide = to(DType::kF32);
  return {wide.floats().begin(), wide.floats().end()};
}

float Tensor::item() const {
  check(elements() == 1, "item: the shape {} holds more than one value", shape_);
  return to_vector()[0];
}

void* TensorInternals::address(const Tensor& tensor, bool writing) {
  if (!tensor) return nullptr;
  if (tensor.storage_->mirrored) check_device(tensor);
  if (tensor.storage_->padded) unpad(tensor);
  return tensor.storage_->for_device(writing) + tensor.offset_ * size_of(tensor.dtype_);
}

void* TensorInternals::host_address(const Tensor& tensor, bool writing) {
  if (tensor.storage_->padded) unpad(tensor);
  if (writing) tensor.storage_->copy_is_current = false;
  return tensor.storage_->for_host(writing) + tensor.offset_ * size_of(tensor.dtype_);
}

void TensorInternals::check_device(const Tensor& tensor) {
  check(&tensor.storage_->block.owner() == &backend(),
        "this tensor was made on another device than the one in use. Give every model the same "
        "train.device");
}

bool TensorInternals::is_shared(const Tensor& tensor) { return tensor.storage_.use_count() > 1; }

void TensorInternals::mark_as_master(const Tensor& tensor) { tensor.storage_->is_master = true; }

Tensor TensorInternals::operand(const Tensor& tensor, DType dtype) {
  Tensor::Storage& storage = *tensor.storage_;
  if (!storage.is_master || dtype != DType::kBF16) return tensor.to(dtype);
  if (!storage.copy_is_current) {
    storage.bf16_copy = whole_storage(tensor).to(dtype);
    storage.copy_is_current = true;
  }
  return current_copy(tensor);
}

Tensor TensorInternals::current_copy(const Tensor& tensor) {
  const Tensor::Storage& storage = *tensor.storage_;
  return storage.copy_is_current ? storage.bf16_copy.view(tensor.offset_, tensor.shape_) : Tensor();
}

Tensor TensorInternals::whole_storage(const Tensor& tensor) {
  Tensor whole = tensor;
  whole.offset_ = 0;
  whole.shape_ = {tensor.storage_->elements};
  return whole;
}

Tensor TensorInternals::padded(const Tensor& matrix) {
  const Tensor::Storage& storage = *matrix.storage_;
  return matrix.elements() == storage.elements && matrix.columns() == storage.unpadded_columns
             ? storage.padded
             : Tensor();
}

void TensorInternals::set_padded(const Tensor& matrix, const Tensor& wider) {
  matrix.storage_->padded = wider;
  matrix.storage_->unpadded_columns = matrix.columns();
  matrix.storage_->newest = Tensor::Storage::kDevice;
}

void TensorInternals::unpad(const Tensor& tensor) {
  const UseBackend owner(tensor.storage_->block.owner());
  const Tensor wider = std::exchange(tensor.storage_->padded, {});
  const int64_t columns = tensor.storage_->unpadded_columns;
  kernels().copy({{wider.rows(), columns},
                  {wider, {wider.columns(), 1}},
                  {whole_storage(tensor), {columns, 1}}});
}

}  // namespace tapeformer
