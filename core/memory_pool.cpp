#include "core/memory_pool.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "core/check.h"

namespace tapeformer {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;

struct Pool {
  std::mutex mutex;
  std::map<size_t, std::vector<std::byte*>> free_by_size;
  size_t reserved = 0;
};

// Never destroyed: tensors in static storage may outlive any other object.
Pool& pool() {
  static Pool* const instance = new Pool;
  return *instance;
}

// Eight classes to each doubling, so that near sizes share a free list.
size_t size_class(size_t bytes) {
  const size_t unit = std::max(kCacheLine, std::bit_floor(bytes) / 8);
  return std::max(kCacheLine, (bytes + unit - 1) / unit * unit);
}

std::byte* take_from_system(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, bytes >= kHugePage ? kHugePage : kCacheLine, bytes) != 0) {
    fail("out of memory: the system refused {} MiB more", bytes >> 20);
  }
  // Huge pages spare the matrix products most of their TLB misses. It is only advice.
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(memory);
}

}  // namespace

PooledBlock::PooledBlock(int64_t bytes) : capacity_(size_class(bytes)) {
  Pool& shared = pool();
  const std::lock_guard lock(shared.mutex);
  // A block of up to twice the size will do. Without that, batches of varying length would each
  // keep a full set of activations in their own classes.
  const auto last = shared.free_by_size.lower_bound(2 * capacity_);
  const auto found = std::find_if(shared.free_by_size.lower_bound(capacity_), last,
                                  [](const auto& list) { return !list.second.empty(); });
  if (found != last) {
    capacity_ = found->first;
    data_ = found->second.back();
    found->second.pop_back();
  } else {
    data_ = take_from_system(capacity_);
    shared.reserved += capacity_;
  }
  ASAN_POISON_MEMORY_REGION(data_, capacity_);
  ASAN_UNPOISON_MEMORY_REGION(data_, bytes);
}

PooledBlock::~PooledBlock() {
  ASAN_POISON_MEMORY_REGION(data_, capacity_);
  const std::lock_guard lock(pool().mutex);
  pool().free_by_size[capacity_].push_back(data_);
}

int64_t pool_reserved_bytes() {
  const std::lock_guard lock(pool().mutex);
  return static_cast<int64_t>(pool().reserved);
}

void release_free_blocks() {
  const std::lock_guard lock(pool().mutex);
  for (const auto& [size, blocks] : pool().free_by_size) {
    for (std::byte* block : blocks) std::free(block);
    pool().reserved -= size * blocks.size();
  }
  pool().free_by_size.clear();
}

}  // namespace tapeformer
