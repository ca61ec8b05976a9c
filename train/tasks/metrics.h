#pragma once

// The metrics of classes and of rankings, as scikit-learn and sentence-transformers define them.

#include "train/tasks/task.h"

namespace tapeformer {

// ---- Classes. Each has the metrics "precision/NAME", "recall/NAME", "f1/NAME" and "support/NAME".

// Counts one case of a class: a row, a label of a row, or an entity.
void count_case(Means& metrics, const std::string& name, bool is_wanted, bool is_given);
// Once all are counted: adds "precision", "recall" and "f1", over the cases of all the classes.
void add_micro_means(Means& metrics);
// After that: completes each class's metrics, and adds "macro_precision", "macro_recall"
// and "macro_f1". Those are means over the classes that were wanted or given at least once.
void finalize_classes(Means& metrics);

// The class that a metric belongs to, if any.
std::optional<std::string> class_of_metric(std::string_view metric);
// A header, and a row for each class that `values` has the metrics of. Empty if there is none.
std::vector<std::vector<std::string>> table_of_classes(const std::map<std::string, double>& values);

// ---- Rankings

struct RankedPassage {
  float score = 0;  // the model's
  float gain = 0;   // what nDCG counts, 0 or more
  bool is_relevant = false;
};

// Adds one query's "accuracy@1", "recall@1", "recall@5", "recall@10", "mrr@10" and "ndcg@10". A
// tie goes against the model. A query with no relevant passage adds nothing.
void add_ranking(Means& metrics, std::vector<RankedPassage> passages);

// ---- Scores

// The correlation between the wanted and the given scores, and that between their ranks.
double pearson(std::span<const RowResult> outcomes);
double spearman(std::span<const RowResult> outcomes);

}  // namespace tapeformer
