#include "train/tasks/retrieval.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "nn/pooling.h"
#include "train/io/progress.h"
#include "train/tasks/metrics.h"
#include "train/tasks/row_task.h"

namespace tapeformer {
namespace {

// Texts, each once, in the order that they came.
class DistinctTexts {
 public:
  size_t add(double hash, const Example& text) {
    const auto [place, is_new] = places_.emplace(hash, texts_.size());
    if (is_new) texts_.push_back({.tokens = text.tokens, .targets = text.targets});
    return place->second;
  }
  std::optional<size_t> find(double hash) const {
    const auto place = places_.find(hash);
    return place != places_.end() ? std::optional(place->second) : std::nullopt;
  }

  // [texts, width], each of length 1.
  Var vectors(const Transformer& model) const {
    const Tensor all = Tensor::empty({std::ssize(texts_), model.config().width});
    for_outputs(model, texts_, [&](size_t index, std::span<const float> vector) {
      std::ranges::copy(vector, all.mutable_floats().subspan(index * vector.size()).begin());
    });
    return unit_length(Var(all));
  }

 private:
  std::map<double, size_t> places_;
  std::vector<Example> texts_;
};

struct Search {
  std::shared_ptr<std::set<size_t>> relevant;  // passages. The texts of a class share theirs
  std::optional<size_t> itself;                // among the passages, where it does not compete
};

// Calls visit(query, its cosine with each passage).
void for_cosines(const Var& queries, const Var& passages,
                 const std::function<void(int64_t, std::span<const float>)>& visit) {
  constexpr int64_t kMostCosines = 1 << 22;
  const Precision exact(DType::kF32);
  const int64_t count = passages.shape()[0], at_once = std::max<int64_t>(1, kMostCosines / count);
  for (int64_t first = 0; first < queries.shape()[0]; first += at_once) {
    check_for_stop();
    const int64_t end = std::min(first + at_once, queries.shape()[0]);
    const Tensor cosines = linear(slice(queries, 0, first, end), passages).value();
    for (int64_t query = first; query < end; ++query)
      visit(query, cosines.floats().subspan((query - first) * count, count));
  }
}

void rank_passages(Means& metrics, const Var& queries, const Var& passages,
                   std::span<const Search> searches) {
  for_cosines(queries, passages, [&](int64_t query, std::span<const float> cosines) {
    std::vector<RankedPassage> ranked;
    ranked.reserve(cosines.size());
    for (const float cosine : cosines) ranked.push_back({cosine});
    // A tie, to within rounding, is no hit.
    for (const size_t passage : *searches[query].relevant)
      ranked[passage] = {ranked[passage].score - 1e-6F, 1, true};
    if (const std::optional<size_t> itself = searches[query].itself)
      ranked.erase(ranked.begin() + static_cast<int64_t>(*itself));
    add_ranking(metrics, std::move(ranked));
  });
}

void add_retrieval_by_class(Means& metrics, const Transformer& model, const Dataset& data) {
  DistinctTexts texts;
  std::map<double, std::shared_ptr<std::set<size_t>>> classes;
  std::vector<Search> searches;
  for (int64_t i = 0; i < data.size(); ++i) {
    const Example example = data.at(i);
    auto& members = classes[example.value("class")];
    if (!members) members = std::make_shared<std::set<size_t>>();
    const size_t place = texts.add(example.value("text"), example);
    members->insert(place);
    if (place == searches.size()) searches.push_back({members, place});
  }
  const Var vectors = texts.vectors(model);
  rank_passages(metrics, vectors, vectors, searches);
}

}  // namespace

void add_retrieval(Means& metrics, const Transformer& model, const Dataset& data) {
  const NoTape no_tape;
  if (data.at(0).values.contains("class")) return add_retrieval_by_class(metrics, model, data);
  DistinctTexts queries, passages;
  std::vector<Search> searches;
  std::vector<double> hashes_of_queries;
  for (int64_t i = 0; i < data.size(); ++i) {
    const Example example = data.at(i);
    const std::vector<double>& hashes = example.values.at("hashes");
    const size_t query = queries.add(hashes[0], example);
    if (query == searches.size()) {
      searches.push_back({std::make_shared<std::set<size_t>>()});
      hashes_of_queries.push_back(hashes[0]);
    }
    for (size_t other = 0; other < example.others.size(); ++other) {
      const size_t passage = passages.add(hashes[other + 1], example.others[other]);
      if (other == 0) searches[query].relevant->insert(passage);
    }
  }
  // A text that is another's partner would always find itself first.
  for (size_t query = 0; query < searches.size(); ++query) {
    const std::optional<size_t> itself = passages.find(hashes_of_queries[query]);
    if (itself && !searches[query].relevant->contains(*itself)) searches[query].itself = itself;
  }
  rank_passages(metrics, queries.vectors(model), passages.vectors(model), searches);
}

void add_retrieval(Means& metrics, const Transformer& model, const Dataset& data,
                   const JudgedPairs& pairs) {
  if (pairs.queries().empty()) return;
  const NoTape no_tape;
  DistinctTexts queries, passages;
  for (const int64_t index : pairs.passages()) {
    const Example example = data.at(index);
    passages.add(example.values.at("hashes")[1], example.others[0]);
  }
  std::vector<std::optional<size_t>> themselves;
  for (const JudgedPairs::Query& query : pairs.queries()) {
    const Example example = data.at(query.example);
    queries.add(example.value("hashes"), example);
    themselves.push_back(passages.find(example.value("hashes")));
  }
  for_cosines(queries.vectors(model), passages.vectors(model),
              [&](int64_t index, std::span<const float> cosines) {
                const JudgedPairs::Query& query = pairs.queries()[index];
                std::vector<float> scores(cosines.begin(), cosines.end());
                if (const auto itself = themselves[index];
                    itself && !query.judged.contains(*itself))
                  scores[*itself] = -INFINITY;
                add_whole_ranking(metrics, query, scores);
              });
}

}  // namespace tapeformer
