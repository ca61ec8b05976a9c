#pragma once

// Rows that each judge one passage for one query, as a reranker's do.

#include "train/tasks/metrics.h"

namespace tapeformer {

// The distinct queries and passages of such rows. A gain is a row's score less the lowest, and the
// passages in the upper half of the scores' range are relevant. If all have one score above 0, as
// in a file of right answers, all are.
class JudgedPairs {
 public:
  struct Query {
    int64_t example = 0;                     // the first that has it
    std::map<size_t, RankedPassage> judged;  // by their places in `passages`
    std::map<size_t, int64_t> examples;      // likewise, the example that judged each
  };

  // Each example has its "score", and the hashes of its two texts as "hashes".
  explicit JudgedPairs(const Dataset& data);

  // Whether most rows share their query with another, or all are right answers. Other files hold
  // pairs of texts, and no queries.
  bool is_a_search() const { return is_a_search_; }
  // Those that have a relevant passage, in an order that depends only on their texts.
  const std::vector<Query>& queries() const { return queries_; }
  // The first example that has each.
  const std::vector<int64_t>& passages() const { return passages_; }

 private:
  bool is_a_search_ = false;
  std::vector<Query> queries_;
  std::vector<int64_t> passages_;
};

// Adds "judged_mrr@10" and "judged_ndcg@10", for which a query ranks only the passages that were
// judged for it. `outcomes` has the model's score of each example.
void add_judged_rankings(Means& metrics, const JudgedPairs& pairs,
                         std::span<const RowResult> outcomes);

// Adds the metrics of add_ranking for one query, from the model's score of every passage. Those
// that were not judged for it are irrelevant.
void add_whole_ranking(Means& metrics, const JudgedPairs::Query& query,
                       std::span<const float> scores);

}  // namespace tapeformer
