#pragma once

#include "core/tensor.h"

namespace tapeformer {

// What kernels, the tape and the optimizers need of a tensor, and users do not.
struct TensorInternals {
  // Where the elements are on the device, for kernels, and where the host may read or write them.
  // A kernel that promises only to read leaves the host's copy current.
  static void* address(const Tensor& tensor, bool writing = true);
  static void* host_address(const Tensor& tensor, bool writing);
  // Throws unless it is on the back end in use.
  static void check_device(const Tensor& tensor);
  static bool is_shared(const Tensor& tensor);

  // Master weights keep a bf16 copy of their whole storage. A write from the host marks it stale.
  static void mark_as_master(const Tensor& tensor);
  // `tensor` in `dtype`: a view of that copy, refreshed if stale, for a master; else `to(dtype)`.
  static Tensor operand(const Tensor& tensor, DType dtype);
  // The copy if it is current, for a kernel that updates both. Undefined otherwise.
  static Tensor current_copy(const Tensor& tensor);

  // All of the storage that `tensor` is a view of, as a vector.
  static Tensor whole_storage(const Tensor& tensor);

  // A GPU multiplies fast only if rows start at multiples of 16 bytes, which those of 50,257 logits
  // do not. So a kernel may leave the values of a matrix, which must be its whole storage, in the
  // first columns of a wider one. They move to their own place when anything asks for their
  // address.
  static void set_padded(const Tensor& matrix, const Tensor& wider);
  static Tensor padded(const Tensor& matrix);  // that wider one, or undefined

 private:
  static void unpad(const Tensor& tensor);
};

}  // namespace tapeformer
