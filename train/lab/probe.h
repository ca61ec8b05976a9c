#pragma once

#include "train/config/config.h"
#include "train/engine/measures.h"
#include "train/lab/plot/page.h"

namespace tapeformer {

// An untrained stack fed N(0, 1) vectors, over several seeds.
struct ProbeResult {
  Config config;
  int64_t seeds = 0;
  // Forward, for each token, before any final norm.
  Spread cosine;            // between the stack's input and its output
  Spread norm_growth;       // the output's length over the input's
  Spread token_similarity;  // the cosine between two tokens of one sequence
  // Backward, from cross-entropy on random targets through the head and the final norm.
  Spread last_ffn_gradient;  // of the last FFN's output matrix
  std::vector<Spread> gradient_by_layer;
};

// The input is [train.batch_size, model.context, model.width]. Seeds count up from `seed`.
ProbeResult probe(const Config& config, int64_t seeds);

// Probes `base` at each depth, under each norm placement.
std::vector<ProbeResult> probe_each(const Config& base, const std::vector<std::string>& depths,
                                    const std::vector<std::string>& placements, int64_t seeds);

std::string probe_json(const std::vector<ProbeResult>& results);
Table probe_table(const std::vector<ProbeResult>& results);
Page probe_page(const std::vector<ProbeResult>& results);

}  // namespace tapeformer
