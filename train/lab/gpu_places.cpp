#include "train/lab/gpu_places.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <sstream>

#include "core/check.h"
#include "core/cuda/backend.h"
#include "train/config/config_value.h"

namespace tapeformer {
namespace {

// One by default, since a run checks its memory against the whole card's.
int wanted_cells_per_gpu() try {
  const char* value = std::getenv("TAPEFORMER_CELLS_PER_GPU");
  if (value == nullptr || *value == 0) return 1;
  return static_cast<int>(integer(1, 1024).read({{value}}));
} catch (const InputError& error) {
  refuse("TAPEFORMER_CELLS_PER_GPU: {}", error.what());
}

// Each rank fills in its own rows, of a 1 and a UUID's bytes, and the sum has them all.
std::vector<std::vector<std::string>> cards_of_each_rank(const Ranks& ranks) {
  constexpr int64_t kRow = 17;
  const std::vector<std::string> own = cuda::list_cards();
  const int64_t most = ranks.largest(static_cast<int>(own.size()));
  std::vector<float> rows(ranks.count * most * kRow);
  for (int64_t card = 0; card < std::ssize(own); ++card) {
    const auto row = rows.begin() + (ranks.index * most + card) * kRow;
    *row = 1;
    std::copy_n(own[card].begin(), kRow - 1, row + 1);
  }
  ranks.sum(rows);
  std::vector<std::vector<std::string>> cards(ranks.count);
  for (int64_t i = 0; i < ranks.count * most; ++i) {
    const auto row = rows.begin() + i * kRow;
    if (*row != 0) cards[i / most].emplace_back(row + 1, row + kRow);
  }
  return cards;
}

}  // namespace

std::vector<GpuPlace> deal_gpu_places(const std::vector<std::vector<std::string>>& cards,
                                      int cells_per_gpu) {
  std::map<std::string, std::vector<GpuPlace>> seen_by;
  for (int rank = 0; rank < std::ssize(cards); ++rank) {
    for (int card = 0; card < std::ssize(cards[rank]); ++card)
      seen_by[cards[rank][card]].push_back({rank, card});
  }
  std::vector<GpuPlace> places;
  std::vector<int> held(cards.size());
  for (int round = 0; round < cells_per_gpu; ++round) {
    for (const auto& [uuid, takers] : seen_by) {
      places.push_back(
          std::ranges::min(takers, {}, [&](const GpuPlace& taker) { return held[taker.rank]; }));
      ++held[places.back().rank];
    }
  }
  return places;
}

std::vector<GpuPlace> gpu_places(const Ranks& ranks) {
  const int cells_per_gpu = ranks.largest(wanted_cells_per_gpu());
  return deal_gpu_places(cards_of_each_rank(ranks), cells_per_gpu);
}

std::string only_this_card(int card) {
  std::string name = std::to_string(card);
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream names(visible);
    for (int i = 0; i <= card; ++i) std::getline(names, name, ',');
  }
  return "CUDA_VISIBLE_DEVICES=" + name;
}

}  // namespace tapeformer
