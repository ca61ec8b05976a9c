#pragma once

#include "train/tasks/judged_pairs.h"

namespace tapeformer {

// Adds the metrics of add_ranking for an embedder's examples. Each distinct text searches all the
// distinct partners and hard negatives, and its own partners are relevant. A text with a class
// searches all the other texts, and those of its class are relevant.
void add_retrieval(Means& metrics, const Transformer& model, const Dataset& data);
// The same for scored pairs, where each query searches all the second texts.
void add_retrieval(Means& metrics, const Transformer& model, const Dataset& data,
                   const JudgedPairs& pairs);

}  // namespace tapeformer
