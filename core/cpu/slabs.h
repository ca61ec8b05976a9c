#pragma once

#include <cstddef>
#include <memory>
#include <unordered_map>

namespace tapeformer::cpu {

// Memory in huge pages, which spare the kernels most of their TLB misses. Blocks that are smaller
// than such a page are cut from a slab, which goes back to the system with the last of them.
class Slabs {
 public:
  std::byte* allocate(size_t bytes);
  void release(std::byte* block) { owners_.erase(block); }

 private:
  std::unordered_map<std::byte*, std::shared_ptr<std::byte>> owners_;
  std::weak_ptr<std::byte> open_slab_;
  size_t used_ = 0;  // of that slab
};

}  // namespace tapeformer::cpu
