// Where the cells of a sweep run, if they ask for a GPU.
#pragma once

#include <string>
#include <vector>

#include "train/engine/ranks.h"

namespace tapeformer {

// Room on a GPU for one cell at a time, and the rank that starts the cells there.
struct GpuPlace {
  int rank = 0;
  int card = 0;  // among those that this rank sees

  bool operator==(const GpuPlace&) const = default;
};

// `cards[rank]` identifies the GPUs that a rank sees. Each GPU has `cells_per_gpu` places, however
// many ranks see it, and each place goes to that one of them which has the fewest so far.
std::vector<GpuPlace> deal_gpu_places(const std::vector<std::vector<std::string>>& cards,
                                      int cells_per_gpu);

// The same for the GPUs of this job, and TAPEFORMER_CELLS_PER_GPU. Every rank must call it.
std::vector<GpuPlace> gpu_places(const Ranks& ranks);

// The entry of the environment with which a new process sees only this card of ours.
std::string only_this_card(int card);

}  // namespace tapeformer
