#pragma once

// A reranker against a whole set of passages. It reads each pair of a query and a passage anew, so
// this costs far more than any other metric, and may have to take a sample of the queries.

#include "train/tasks/judged_pairs.h"

namespace tapeformer {

// How many queries to rank `passages` for, unless train.ranked_queries says. In a run,
// `affordable_pairs` is a further bound.
int64_t usual_ranked_queries(int64_t passages, std::optional<int64_t> affordable_pairs);

// Adds the metrics of add_ranking for the first `most` queries, and the counts "ranked_queries" and
// "ranked_passages". input_of(a, b) joins the query of example a and the passage of example b.
void add_reranking(Means& metrics, const Transformer& model, const JudgedPairs& pairs, int64_t most,
                   const std::function<Example(int64_t, int64_t)>& input_of);

}  // namespace tapeformer
