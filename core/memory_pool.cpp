#include "core/memory_pool.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/backend.h"
#include "core/poisoning.h"

namespace tapeformer {
namespace {

// Eight classes to each doubling, so that near sizes share a free list.
size_t size_class(size_t bytes) {
  constexpr size_t kCacheLine = 64;
  const size_t unit = std::max(kCacheLine, std::bit_floor(bytes) / 8);
  return std::max(kCacheLine, (bytes + unit - 1) / unit * unit);
}

}  // namespace

PooledBlock::PooledBlock(int64_t bytes) : pool_(backend().pool), capacity_(size_class(bytes)) {
  std::unique_lock lock(pool_.mutex_);
  // A block of up to twice the size will do. Without that, batches of varying length would each
  // keep a full set of activations in their own classes. But it takes several steps until every
  // tensor has the address that it had in the last, so a GPU does without while it has room to
  // spare.
  const bool exact = !owner().shares_host_memory() &&
                     static_cast<int64_t>(pool_.reserved_) < owner().memory_bytes() / 16;
  const auto last = pool_.free_by_size_.lower_bound(exact ? capacity_ + 1 : 2 * capacity_);
  const auto found = std::find_if(pool_.free_by_size_.lower_bound(capacity_), last,
                                  [](const auto& list) { return !list.second.empty(); });
  if (found != last) {
    capacity_ = found->first;
    data_ = found->second.back();
    found->second.pop_back();
  } else {
    lock.unlock();  // a back end may free tensors while it holds a lock of its own
    data_ = owner().allocate(capacity_);
    lock.lock();
    pool_.reserved_ += capacity_;
  }
  if (!owner().shares_host_memory()) return;
  ASAN_POISON_MEMORY_REGION(data_, capacity_);
  ASAN_UNPOISON_MEMORY_REGION(data_, bytes);
}

PooledBlock::~PooledBlock() {
  if (owner().shares_host_memory()) ASAN_POISON_MEMORY_REGION(data_, capacity_);
  const std::lock_guard lock(pool_.mutex_);
  // The CPU takes the latest block, which is still in its cache. A GPU takes the highest, so that
  // each step has the same addresses as the one before.
  std::vector<std::byte*>& list = pool_.free_by_size_[capacity_];
  list.insert(owner().shares_host_memory() ? list.end() : std::ranges::lower_bound(list, data_),
              data_);
}

int64_t MemoryPool::reserved_bytes() {
  const std::lock_guard lock(mutex_);
  return static_cast<int64_t>(reserved_);
}

void MemoryPool::release_free_blocks() {
  owner_.wait();
  std::unique_lock lock(mutex_);
  const auto free = std::exchange(free_by_size_, {});
  for (const auto& [size, blocks] : free) reserved_ -= size * blocks.size();
  lock.unlock();
  for (const auto& [size, blocks] : free) {
    for (std::byte* block : blocks) owner_.release(block);
  }
}

}  // namespace tapeformer
