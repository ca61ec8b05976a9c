#include "train/tasks/metrics.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace tapeformer {
namespace {

constexpr std::array<std::string_view, 4> kMetricsOfAClass = {"precision/", "recall/", "f1/",
                                                              "support/"};

double ratio_of(double part, double whole) { return whole > 0 ? part / whole : 0; }

// Equal values share the mean of their ranks.
std::vector<float> ranks_of(std::span<const RowResult> outcomes, float RowResult::*field) {
  std::vector<float> sorted;
  for (const RowResult& outcome : outcomes)
    sorted.push_back(std::isnan(outcome.*field) ? 0 : outcome.*field);
  std::ranges::sort(sorted);
  std::vector<float> ranks;
  for (const RowResult& outcome : outcomes) {
    const auto [first, end] = std::equal_range(sorted.begin(), sorted.end(), outcome.*field);
    ranks.push_back(static_cast<float>((first - sorted.begin()) + (end - sorted.begin()) - 1) / 2);
  }
  return ranks;
}

double discounted_gain(std::span<const RankedPassage> passages) {
  double sum = 0;
  for (size_t place = 0; place < passages.size(); ++place)
    sum += passages[place].gain / std::log2(static_cast<double>(place) + 2);
  return sum;
}

}  // namespace

void count_case(Means& metrics, const std::string& name, bool is_wanted, bool is_given) {
  const RunningMean one = {is_wanted && is_given ? 1.0 : 0.0, 1};
  if (is_given) metrics["precision/" + name] += one;
  if (is_wanted) metrics["recall/" + name] += one;
}

void add_micro_means(Means& metrics) {
  RunningMean given, wanted;
  for (const auto& [metric, mean] : metrics) {
    if (metric.starts_with("precision/")) given += mean;
    if (metric.starts_with("recall/")) wanted += mean;
  }
  metrics["precision"] = given;
  metrics["recall"] = wanted;
  metrics["f1"] = {2 * wanted.total, given.count + wanted.count};
}

void finalize_classes(Means& metrics) {
  std::map<std::string, std::pair<RunningMean, RunningMean>> classes;  // precision and recall
  for (const auto& [metric, mean] : metrics) {
    if (metric.starts_with("precision/")) classes[*class_of_metric(metric)].first = mean;
    if (metric.starts_with("recall/")) classes[*class_of_metric(metric)].second = mean;
  }
  for (const auto& [name, counts] : classes) {
    const auto& [given, wanted] = counts;
    for (const auto& [metric, value] :
         {std::pair("precision", ratio_of(given.total, given.count)),
          {"recall", ratio_of(wanted.total, wanted.count)},
          {"f1", ratio_of(2 * wanted.total, given.count + wanted.count)}}) {
      metrics[fmt::format("{}/{}", metric, name)] = {value, 1};
      metrics[fmt::format("macro_{}", metric)] += {value, 1};
    }
    metrics["support/" + name] = {wanted.count, 1};
  }
}

std::optional<std::string> class_of_metric(std::string_view metric) {
  for (const std::string_view start : kMetricsOfAClass) {
    if (metric.starts_with(start)) return std::string(metric.substr(start.size()));
  }
  return std::nullopt;
}

std::vector<std::vector<std::string>> table_of_classes(
    const std::map<std::string, double>& values) {
  std::vector<std::vector<std::string>> table;
  for (const auto& [metric, support] : values) {
    if (!metric.starts_with("support/")) continue;
    if (table.empty()) table.push_back({"class", "precision", "recall", "f1", "support"});
    const std::string name = *class_of_metric(metric);
    table.push_back({name});
    for (const char* start : {"precision/", "recall/", "f1/"}) {
      const auto found = values.find(start + name);
      table.back().push_back(found != values.end() ? fmt::format("{:.3f}", found->second) : "");
    }
    table.back().push_back(fmt::format("{:.0f}", support));
  }
  return table;
}

void add_ranking(Means& metrics, std::vector<RankedPassage> passages) {
  constexpr size_t kDepth = 10;
  const auto relevant = std::ranges::count(passages, true, &RankedPassage::is_relevant);
  if (relevant == 0) return;
  const std::span top = std::span(passages).first(std::min(kDepth, passages.size()));
  const auto sort_top = [&](const auto& key) {
    std::ranges::partial_sort(passages, passages.begin() + std::ssize(top), std::greater(), key);
  };
  sort_top(&RankedPassage::gain);
  const double ideal = discounted_gain(top);
  sort_top([](const RankedPassage& passage) {
    return std::pair(std::isnan(passage.score) ? -INFINITY : passage.score, -passage.gain);
  });
  metrics["ndcg@10"] += {ratio_of(discounted_gain(top), ideal), 1};
  const auto first = std::ranges::find(top, true, &RankedPassage::is_relevant);
  metrics["mrr@10"] +=
      {first == top.end() ? 0 : 1 / static_cast<double>(first - top.begin() + 1), 1};
  metrics["accuracy@1"] += {first == top.begin() ? 1.0 : 0.0, 1};
  for (const size_t depth : {1, 5, 10}) {
    const auto found = std::ranges::count(top.first(std::min(depth, top.size())), true,
                                          &RankedPassage::is_relevant);
    metrics[fmt::format("recall@{}", depth)] +=
        {static_cast<double>(found) / static_cast<double>(relevant), 1};
  }
}

double pearson(std::span<const RowResult> outcomes) {
  RunningMean wanted, given;
  for (const RowResult& outcome : outcomes) {
    wanted += {outcome.wanted, 1};
    given += {outcome.given, 1};
  }
  double ab = 0, aa = 0, bb = 0;
  for (const RowResult& outcome : outcomes) {
    const double a = outcome.wanted - wanted.value(), b = outcome.given - given.value();
    ab += a * b;
    aa += a * a;
    bb += b * b;
  }
  return ratio_of(ab, std::sqrt(aa * bb));
}

double spearman(std::span<const RowResult> outcomes) {
  const std::vector<float> wanted = ranks_of(outcomes, &RowResult::wanted),
                           given = ranks_of(outcomes, &RowResult::given);
  std::vector<RowResult> ranks;
  ranks.reserve(outcomes.size());
  for (size_t i = 0; i < outcomes.size(); ++i) ranks.push_back({wanted[i], given[i]});
  return pearson(ranks);
}

}  // namespace tapeformer
