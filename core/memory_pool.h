#pragma once

#include <cstddef>
#include <cstdint>

namespace tapeformer {

// Memory borrowed from the process's free lists, aligned to a cache line. A training step frees
// what the next one needs, so a steady step takes nothing from the system.
class PooledBlock {
 public:
  explicit PooledBlock(int64_t bytes);
  ~PooledBlock();
  PooledBlock(const PooledBlock&) = delete;
  PooledBlock& operator=(const PooledBlock&) = delete;

  std::byte* data() const { return data_; }

 private:
  std::byte* data_ = nullptr;
  size_t capacity_ = 0;
};

// All the bytes that the pool holds, lent out or free.
int64_t pool_reserved_bytes();

// Hands the free blocks back to the system, for when the work changes shape.
void release_free_blocks();

}  // namespace tapeformer
