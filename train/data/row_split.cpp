#include "train/data/row_split.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>

#include "core/random.h"

namespace tapeformer {
namespace {

using Counts = std::unordered_map<size_t, int64_t>;

Counts sizes_of_strata(std::span<const RowKind> rows, std::span<const size_t> chosen) {
  Counts sizes;
  for (const size_t index : chosen) ++sizes[rows[index].stratum];
  return sizes;
}

// Sorts `order` so that any stretch of it has its share of each stratum: the n rows of one take the
// places (0.5, 1.5, ...) / n. A stratum of under `rare` rows would never reach the end that way, so
// those of one size each take another offset than 0.5.
void spread_strata(std::span<const RowKind> rows, std::vector<size_t>& order, double rare) {
  const Counts sizes = sizes_of_strata(rows, order);
  Counts strata_of_size, seen;
  for (const auto& [stratum, size] : sizes) ++strata_of_size[size];
  std::map<std::pair<int64_t, int64_t>, double>
      turns;  // by a stratum's size, and a row's rank in it
  std::vector<double> places(rows.size());
  for (const size_t index : order) {
    const int64_t size = sizes.at(rows[index].stratum), rank = seen[rows[index].stratum]++;
    const double offset =
        static_cast<double>(size) < rare
            ? (turns[{size, rank}]++ + 0.5) / static_cast<double>(strata_of_size[size])
            : 0.5;
    places[index] = (static_cast<double>(rank) + offset) / static_cast<double>(size);
  }
  std::ranges::stable_sort(order, {}, [&](size_t index) { return places[index]; });
}

// Whether a row that is held out is learnt already, or has a copy that is not held out.
bool leaks(std::span<const RowKind> rows, const std::vector<bool>& is_held) {
  std::unordered_map<size_t, bool> sides;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (is_held[i] && rows[i].is_learnt) return true;
    if (sides.emplace(rows[i].identity, is_held[i]).first->second != is_held[i]) return true;
  }
  return false;
}

std::vector<bool> hold_out_with_copies(std::span<const RowKind> rows, std::span<const size_t> order,
                                       int64_t wanted, double rare) {
  // The first of some copies stands for them all, so a row that repeats is no likelier to be drawn.
  struct Copies {
    size_t first;
    int64_t count = 0;
    bool is_held = false;
  };
  std::unordered_map<size_t, Copies> copies;
  for (size_t i = 0; i < rows.size(); ++i)
    ++copies.try_emplace(rows[i].identity, Copies{i}).first->second.count;
  std::vector<size_t> distinct;
  std::ranges::copy_if(order, std::back_inserter(distinct), [&](size_t index) {
    return !rows[index].is_learnt && copies[rows[index].identity].first == index;
  });
  spread_strata(rows, distinct, rare);

  const Counts sizes = sizes_of_strata(rows, distinct);
  int64_t held = 0;
  for (auto index = distinct.rbegin(); index != distinct.rend() && held < wanted; ++index) {
    Copies& group = copies[rows[*index].identity];
    const bool is_whole_stratum = group.count > 1 && sizes.at(rows[*index].stratum) == 1;
    group.is_held = held + group.count / 2 <= wanted && !is_whole_stratum;
    held += group.is_held ? group.count : 0;
  }
  std::vector<bool> result;
  result.reserve(rows.size());
  for (const RowKind& row : rows) result.push_back(copies[row.identity].is_held);
  return result;
}

}  // namespace

std::vector<size_t> stratified_order(std::span<const RowKind> rows) {
  std::vector<size_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  Random(0).fork("split").shuffle(std::span(order));
  spread_strata(rows, order, 0);
  return order;
}

std::vector<bool> hold_out_rows(std::span<const RowKind> rows, std::span<const size_t> order,
                                int64_t wanted) {
  const double rare = static_cast<double>(rows.size()) / static_cast<double>(wanted);
  std::vector<size_t> all(order.begin(), order.end());
  spread_strata(rows, all, rare);
  std::vector<bool> result(rows.size());
  for (const size_t index : std::span(all).last(wanted)) result[index] = true;
  return leaks(rows, result) ? hold_out_with_copies(rows, order, wanted, rare) : result;
}

}  // namespace tapeformer
