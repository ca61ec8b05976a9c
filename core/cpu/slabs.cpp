#include "core/cpu/slabs.h"

#include <cstdlib>
#include <utility>

#include "core/check.h"
#include "core/platform.h"
#include "core/poisoning.h"

namespace tapeformer::cpu {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kSlab = 8 * kHugePage;
// Smaller blocks, such as a loss that a program keeps, should not hold on to a slab.
constexpr size_t kLeastShared = 16 << 10;

std::shared_ptr<std::byte> from_the_system(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, bytes >= kHugePage ? kHugePage : kCacheLine, bytes) != 0) {
    fail("out of memory: the system refused {} MiB more", bytes >> 20);
  }
  if (bytes >= kHugePage) platform::prefer_huge_pages(memory, bytes);
  return {static_cast<std::byte*>(memory), std::free};
}

}  // namespace

std::byte* Slabs::allocate(size_t bytes) {
  if (bytes < kLeastShared || bytes >= kHugePage) {
    const std::shared_ptr<std::byte> own = from_the_system(bytes);
    return owners_.emplace(own.get(), own).first->first;
  }
  std::shared_ptr<std::byte> slab = open_slab_.lock();
  if (!slab || used_ + bytes > kSlab) {
    open_slab_ = slab = from_the_system(kSlab);
    used_ = 0;
    ASAN_POISON_MEMORY_REGION(slab.get(), kSlab);
  }
  // The gap keeps blocks of one size out of each other's cache sets.
  const size_t taken = (bytes / kCacheLine + 3) * kCacheLine;
  std::byte* block = slab.get() + std::exchange(used_, used_ + taken);
  ASAN_UNPOISON_MEMORY_REGION(block, bytes);
  owners_.emplace(block, std::move(slab));
  return block;
}

}  // namespace tapeformer::cpu
