#include "train/tasks/reranking.h"

#include <algorithm>

#include "train/io/progress.h"
#include "train/tasks/row_task.h"

namespace tapeformer {

int64_t usual_ranked_queries(int64_t passages, std::optional<int64_t> affordable_pairs) {
  constexpr int64_t kUsualPairs = 20'000, kFewestQueries = 10;
  const int64_t usual = std::max(kFewestQueries, kUsualPairs / passages);
  return affordable_pairs ? std::clamp<int64_t>(*affordable_pairs / passages, 1, usual) : usual;
}

void add_reranking(Means& metrics, const Transformer& model, const JudgedPairs& pairs, int64_t most,
                   const std::function<Example(int64_t, int64_t)>& input_of) {
  const int64_t all = std::ssize(pairs.queries()), count = std::min(most, all);
  const int64_t passages = std::ssize(pairs.passages());
  if (count == 0 || passages < 2) return;
  if (count < all) {
    note(fmt::format("ranking all {} for {} of the {} queries. train.ranked_queries sets how many",
                     counted(passages, "passage"), with_commas(count), with_commas(all)));
  }
  const Stopwatch watch;
  for (int64_t done = 0; done < count; ++done) {
    if (watch.seconds() > 1) show_status(fmt::format("ranking {}/{}", done, count));
    const JudgedPairs::Query& query = pairs.queries()[done];
    std::vector<Example> examples;
    examples.reserve(passages);
    for (const int64_t passage : pairs.passages())
      examples.push_back(input_of(query.example, passage));
    std::vector<float> scores(passages);
    const Silence as_one_query_is_no_measure_of_progress(true);
    for_outputs(model, examples,
                [&](size_t index, std::span<const float> output) { scores[index] = output[0]; });
    add_whole_ranking(metrics, query, scores);
  }
  metrics["ranked_queries"] = {static_cast<double>(count), 1};
  metrics["ranked_passages"] = {static_cast<double>(passages), 1};
}

}  // namespace tapeformer
