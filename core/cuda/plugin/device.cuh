// All that differs between a GPU and the emulator in tests/cuda/. Kernels use no other launch
// syntax, shared memory or PTX, so that the same source runs on both.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "core/cuda/calls.h"

namespace tapeformer::cuda {

inline void succeed(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

struct Grid {
  int64_t blocks;
  unsigned threads;
  size_t shared_bytes = 0;
};

}  // namespace tapeformer::cuda

#ifndef __CUDACC__
#include <emulated_intrinsics.h>
#else

namespace tapeformer::cuda {

template <typename Arguments>
void launch(void (*kernel)(Arguments), const Grid& grid, cudaStream_t stream,
            const Arguments& arguments) {
  constexpr size_t kSharedWithoutAsking = 48 << 10;
  if (grid.blocks > INT32_MAX) throw std::runtime_error("a kernel has too many blocks");
  if (grid.shared_bytes > kSharedWithoutAsking) {
    succeed(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(grid.shared_bytes)));
  }
  kernel<<<static_cast<unsigned>(grid.blocks), grid.threads, grid.shared_bytes, stream>>>(
      arguments);
  succeed(cudaGetLastError());
}

// The emulator checks that these bytes are within the array, and that within the device.
__device__ inline void check_access(const Array&, int64_t /*first*/, int64_t /*count*/) {}

template <typename T>
__device__ T* shared_memory() {
  extern __shared__ uint4 memory_of_block[];
  return reinterpret_cast<T*>(memory_of_block);
}

// Both rounded to bf16, to nearest even, in one word.
__device__ inline uint32_t bf16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// 2 to the power of x, in one instruction, and right to 22 bits.
__device__ inline float quick_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Starts to copy 4 or 16 bytes to shared memory, or to write zeros there if the source is not
// `present`. They have arrived when this thread has called wait_for_copies.
template <typename T>
__device__ void start_copy(T* to, const T* from, bool present) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  const auto source = __cvta_generic_to_global(from);
  const uint32_t bytes = present ? sizeof(T) : 0;
  if constexpr (sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(source),
                 "r"(bytes)
                 : "memory");
  }
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The value of the lane whose index differs from this one's by the bits of `mask`.
__device__ inline float from_other_lane(float value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

// c[16, 8] += a[16, 16] b[16, 8], on a tensor core. A warp holds the three as the PTX manual says.
__device__ inline void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                          uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices of bf16 from shared memory. Lane i names row i % 8 of matrix i / 8.
__device__ inline void load_fragments(uint32_t (&to)[4], const uint16_t* row, bool transposed) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  if (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

}  // namespace tapeformer::cuda
#endif
