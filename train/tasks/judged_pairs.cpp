#include "train/tasks/judged_pairs.h"

#include <algorithm>

#include "train/tasks/row_task.h"

namespace tapeformer {

JudgedPairs::JudgedPairs(const Dataset& data) {
  const std::vector<double> scores = first_values(data, "score");
  auto [least, most] = std::ranges::minmax(scores);
  const bool are_all_right = least == most && most > 0;
  if (are_all_right) least = 0;
  std::map<double, Query> by_hash;
  std::map<double, size_t> places;
  for (int64_t i = 0; i < data.size(); ++i) {
    const std::vector<double> hashes = data.at(i).values.at("hashes");
    const auto [place, is_new] = places.emplace(hashes[1], passages_.size());
    if (is_new) passages_.push_back(i);
    Query& query = by_hash.try_emplace(hashes[0], Query{i}).first->second;
    const double gain = scores[i] - least;
    // A pair that is judged twice has the higher of its scores.
    if (RankedPassage& passage = query.judged[place->second]; gain >= passage.gain)
      passage = {0, static_cast<float>(gain), gain > 0 && 2 * gain >= most - least};
    query.examples[place->second] = i;
  }
  int64_t alone = 0;
  for (auto& [hash, query] : by_hash) {
    alone += query.judged.size() < 2 ? 1 : 0;
    if (std::ranges::any_of(query.judged, [](const auto& each) { return each.second.is_relevant; }))
      queries_.push_back(std::move(query));
  }
  is_a_search_ = are_all_right || 2 * alone < data.size();
}

void add_judged_rankings(Means& metrics, const JudgedPairs& pairs,
                         std::span<const RowResult> outcomes) {
  if (!pairs.is_a_search()) return;
  Means all;
  for (const JudgedPairs::Query& query : pairs.queries()) {
    std::vector<RankedPassage> ranked;
    for (const auto& [place, passage] : query.judged)
      ranked.emplace_back(passage).score = outcomes[query.examples.at(place)].given;
    if (ranked.size() > 1) add_ranking(all, std::move(ranked));
  }
  for (const std::string name : {"mrr@10", "ndcg@10"}) {
    if (all.contains(name)) metrics["judged_" + name] = all.at(name);
  }
}

void add_whole_ranking(Means& metrics, const JudgedPairs::Query& query,
                       std::span<const float> scores) {
  std::vector<RankedPassage> ranked(scores.size());
  for (const auto& [place, passage] : query.judged) ranked[place] = passage;
  for (size_t place = 0; place < scores.size(); ++place) ranked[place].score = scores[place];
  add_ranking(metrics, std::move(ranked));
}

}  // namespace tapeformer
