// The coordinate check (Yang et al., 2022). If a few training steps move each layer's activations
// as far in a wide model as in a narrow one, then the two share a best learning rate.
#pragma once

#include <string>
#include <vector>

#include "train/config/config.h"
#include "train/lab/plot/page.h"

namespace tapeformer {

struct Movement {
  int64_t width = 0;
  bool mup = false;
  // The RMS change of each block's output, and then of the logits: a mean over the seeds.
  std::vector<double> by_layer;
};

// Trains `base` at each width, on random tokens at its peak learning rate: as a plain model, and
// under muP from model.base_width, or else from the first width. Heads keep their size.
std::vector<Movement> check_coordinates(const Config& base, const std::vector<std::string>& widths,
                                        int64_t seeds);

std::string movement_json(const std::vector<Movement>& results);
Table movement_table(const std::vector<Movement>& results);
Page movement_page(const std::vector<Movement>& results);

}  // namespace tapeformer
