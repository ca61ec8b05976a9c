#include "core/cpu/work_count.h"

#include <algorithm>

namespace tapeformer::cpu {

WorkCount::WorkCount() { open_ = this; }
WorkCount::~WorkCount() { open_ = nullptr; }

void WorkCount::start_region(int threads) { open_->by_thread_.assign(threads, {}); }

void WorkCount::end_region() {
  std::vector<Work> shares;
  shares.swap(open_->by_thread_);
  add({std::ranges::max(shares, {}, &Work::multiplications).multiplications,
       std::ranges::max(shares, {}, &Work::bytes).bytes});
  ++open_->regions;
}

void WorkCount::record(Work work) {
  Work& total = by_thread_.empty() ? busiest : by_thread_[thread_];
  total.multiplications += work.multiplications;
  total.bytes += work.bytes;
}

}  // namespace tapeformer::cpu
