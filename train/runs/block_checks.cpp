#include "train/runs/block_checks.h"

#include "nn/promises.h"

namespace tapeformer {

void check_promises(const RunSetup& run) {
  const auto seed = static_cast<uint64_t>(run.state.step);
  check_causal(*run.model, seed);
  check_padding_is_hidden(*run.model, run.training->length(0) > 0, seed);
  check_rows_stay_apart(*run.model, seed);
}

void check_block_design(const RunSetup& run) {
  check_weights_are_all_its_state(*run.model);
  if (run.config.train.recompute) check_recompute(*run.model);
}

}  // namespace tapeformer
