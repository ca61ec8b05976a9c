#pragma once

#include "autograd/parameters.h"
#include "core/backend.h"
#include "train/engine/ranks.h"

namespace tapeformer {

// Sums one step's gradients over the ranks. Backward completes the flat buffer from its end to its
// start, so each bucket sets off while the blocks before it are still at work. The embedding comes
// first in the buffer, and so a tied head's gradient goes last.
class GradientSum {
 public:
  explicit GradientSum(const Parameters& parameters)
      : parameters_(parameters), sent_from_(parameters.trainable_size()) {}

  // The gradients from `offset` on are complete.
  void ready(int64_t offset) {
    constexpr int64_t kLeastBucket = 1 << 18;
    // A GPU's gradients go through the host, all at once at the end.
    if (sent_from_ - offset >= kLeastBucket && backend().shares_host_memory()) send(offset);
    sums_.advance();
  }

  void finish() {
    send(0);
    sums_.finish();
  }

 private:
  void send(int64_t offset) {
    sums_.start(
        parameters_.gradients(offset).mutable_floats().subspan(offset, sent_from_ - offset));
    sent_from_ = offset;
  }

  const Parameters& parameters_;
  int64_t sent_from_;
  PendingSums sums_;
};

}  // namespace tapeformer
