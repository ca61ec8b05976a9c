#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

namespace tapeformer {

class Backend;

// A back end's freed memory, in lists by size. A training step frees what the next one needs, so
// after the first few steps nothing is taken from the system.
class MemoryPool {
 public:
  explicit MemoryPool(Backend& owner) : owner_(owner) {}

  // All the bytes that the pool holds, lent out or free.
  int64_t reserved_bytes();
  // Hands the free blocks back to the system, for when the work changes shape.
  void release_free_blocks();

 private:
  friend class PooledBlock;

  Backend& owner_;
  std::mutex mutex_;
  std::map<size_t, std::vector<std::byte*>> free_by_size_;
  size_t reserved_ = 0;
};

// Memory borrowed from the pool of the back end in use.
class PooledBlock {
 public:
  explicit PooledBlock(int64_t bytes);
  ~PooledBlock();
  PooledBlock(const PooledBlock&) = delete;
  PooledBlock& operator=(const PooledBlock&) = delete;

  std::byte* data() const { return data_; }
  Backend& owner() const { return pool_.owner_; }

 private:
  MemoryPool& pool_;
  std::byte* data_ = nullptr;
  size_t capacity_ = 0;
};

}  // namespace tapeformer
