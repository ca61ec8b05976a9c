#pragma once

#include <map>
#include <span>
#include <vector>

#include "core/cuda/calls.h"
#include "core/tensor.h"

namespace tapeformer::cuda {

// Sums whose results nothing has asked for yet. A backward pass has one for the gradient of each
// bias and gain. Each alone is too small to be worth a launch, and only the optimizer reads them.
class WaitingSums {
 public:
  static constexpr size_t kMost = 1024;

  // No earlier sum may use the memory of this one.
  void add(const Sums& sums, const Tensor& x, const Tensor& out) {
    table_.push_back({blocks_, sums});
    blocks_ += sums.blocks;
    owners_.insert(owners_.end(), {x, out});
    for (const Array& array : {sums.x, sums.out}) {
      if (array.bytes > 0) ends_by_start_[array.data] = array.data + array.bytes;
      bytes_ += array.bytes;
    }
  }

  bool uses(const Array& array) const {
    const auto after = ends_by_start_.lower_bound(array.data + array.bytes);
    return after != ends_by_start_.begin() && std::prev(after)->second > array.data;
  }

  // Their terms take memory for as long as they wait.
  bool is_full() const { return table_.size() == kMost || bytes_ > 128 << 20; }

  std::span<const ListedSums> table() const { return table_; }
  ManySums as_one_call(std::byte* table_on_device) const {
    return {{table_on_device, static_cast<int64_t>(table().size_bytes())}, blocks_, bytes_};
  }

 private:
  std::vector<ListedSums> table_;
  std::vector<Tensor> owners_;
  std::map<std::byte*, std::byte*> ends_by_start_;
  int64_t blocks_ = 0, bytes_ = 0;
};

}  // namespace tapeformer::cuda
