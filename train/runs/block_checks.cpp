#include "train/runs/block_checks.h"

#include "nn/promises.h"

namespace tapeformer {

void check_promises(const RunSetup& run) {
  const auto seed = static_cast<uint64_t>(run.state.step);
  check_causal(*run.model, seed);
  check_padding_is_hidden(*run.model, run.training->length(0) > 0, seed);
}

}  // namespace tapeformer
