#pragma once

// What each block of a trained model does, by the measures of DepthBench. docs/lab.md defines them.

#include <cmath>

#include "train/config/config.h"
#include "train/models/model.h"

namespace tapeformer {

struct LayerOptions {
  Paths files;                 // as for evaluate_model
  int64_t tokens = INT64_MAX;  // the size of the sample that is scored
  // The maps take a pass for each pair of blocks. So they have a smaller sample, and blocks that
  // are evenly spaced if there are more than this. With no tokens, there are no maps.
  int64_t map_tokens = 2048, map_blocks = 16;
};

struct BlockEffect {
  double angular_distance = NAN, loss_skipped = NAN;
  double loss_swapped = NAN;  // with the next block, if there is one
};

// Entry [i][j] is about blocks[i] and blocks[j]. It is NaN unless i < j.
struct PairMaps {
  using Matrix = std::vector<std::vector<double>>;

  std::vector<int64_t> blocks;
  Matrix angular_distance;  // between their inputs. One more row and column is the stack's output
  Matrix skip_score;        // how much skipping the first changes the update of the second
  Matrix swap_score;        // how much swapping them changes the loss, as a share of it
};

struct StackEffects {
  std::string name;  // "encoder" or "decoder"
  std::vector<BlockEffect> blocks;
  PairMaps maps;
};

struct LayerEffects {
  double loss = NAN;  // of the whole model
  int64_t examples = 0, all_examples = 0, map_tokens = 0;
  std::vector<StackEffects> stacks;
};

LayerEffects measure_layers(const Model& model, const LayerOptions& options);

}  // namespace tapeformer
