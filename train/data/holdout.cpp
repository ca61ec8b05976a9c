#include "train/data/holdout.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <tuple>

#include "core/random.h"

namespace tapeformer {
namespace {

// More entries than this in data.path are a folder's files, as a shell's pattern lists them.
constexpr size_t kMostSources = 32;
// A file may be a corpus of its own, such as one language's, if it has this many units or this
// share of its source. To hold all of it out would be never to train on that corpus.
constexpr double kLongFile = 32'768, kLongFileShare = 1.0 / 32;

std::pair<int64_t, uint32_t> identity_of(const Document& document) {
  return {document.size, document.checksum};
}

// For each document, the index of the first one with the same `key`.
template <typename Key>
std::vector<size_t> originals_of(const Documents& documents, const Key& key) {
  const auto identity = [&](size_t index) { return key(documents[index]); };
  std::vector<size_t> sorted(documents.size()), originals(documents.size());
  std::iota(sorted.begin(), sorted.end(), 0);
  std::ranges::stable_sort(sorted, {}, identity);
  for (size_t i = 0; i < sorted.size(); ++i) {
    const bool is_copy = i > 0 && identity(sorted[i]) == identity(sorted[i - 1]);
    originals[sorted[i]] = is_copy ? originals[sorted[i - 1]] : sorted[i];
  }
  return originals;
}

// Sets `held[i]`, the units that document i gives from its end, for the members of one source.
void hold_out_of_source(const Documents& documents, const std::vector<size_t>& members,
                        double fraction, std::vector<int64_t>& held) {
  double total = 0;
  for (const size_t i : members) total += static_cast<double>(documents[i].size);
  const double long_file = std::min(kLongFile, kLongFileShare * total);
  const double long_row = std::max(kLongFile, fraction * total);
  std::vector<size_t> short_ones;
  for (const size_t i : members) {
    const auto size = static_cast<double>(documents[i].size);
    held[i] = documents[i].size - static_cast<int64_t>((1 - fraction) * size);
    if (size <= (documents[i].is_row ? long_row : long_file)) short_ones.push_back(i);
  }
  const int64_t count = std::ssize(short_ones);
  // Where there are too few to spare a whole one, each gives its end. Of two rows, one is spared.
  const int64_t least = count > 1 && documents[short_ones[0]].is_row ? 1 : 0;
  const int64_t share = std::llround(fraction * static_cast<double>(count));
  const int64_t wanted = std::min(count - 1, std::max(least, share));
  if (wanted <= 0) return;
  for (const size_t i : short_ones) held[i] = 0;
  // One at random from each of `wanted` equal runs. Taking every tenth would miss one of two kinds
  // of document that alternate.
  Random random = Random(0).fork("split");
  for (int64_t run = 0; run < wanted; ++run) {
    const int64_t first = run * count / wanted, end = (run + 1) * count / wanted;
    const size_t chosen = short_ones[first + random.below(end - first)];
    held[chosen] = documents[chosen].size;
  }
}

// The last `length(i)` units of each document i.
template <typename Length>
Ranges ends_of_documents(const Documents& documents, const Length& length) {
  Ranges ranges;
  int64_t end = 0;
  for (size_t i = 0; i < documents.size(); ++i) {
    end += documents[i].size;
    if (const int64_t units = length(i); units > 0) ranges.push_back({end - units, end});
  }
  return ranges;
}

// All of `ranges` that is in none of `holes`.
Ranges without(const Ranges& ranges, const Ranges& holes) {
  Ranges left;
  auto hole = holes.begin();
  for (auto [begin, end] : ranges) {
    for (; hole != holes.end() && hole->begin < end; ++hole) {
      if (begin < hole->begin) left.push_back({begin, hole->begin});
      begin = std::max(begin, hole->end);
      if (hole->end > end) break;  // it may reach into the next range
    }
    if (begin < end) left.push_back({begin, end});
  }
  return left;
}

}  // namespace

int64_t units_in(const Ranges& ranges) {
  int64_t units = 0;
  for (const auto [begin, end] : ranges) units += end - begin;
  return units;
}

std::vector<int32_t> sources_of(const Paths& paths, const DataFiles& files,
                                const DataConfig& config) {
  const bool has_weights = !config.weights.empty();
  std::vector<int32_t> sources(files.size());
  if (paths.size() > kMostSources && !has_weights) return sources;
  for (size_t i = 0; i < files.size(); ++i) {
    const auto holds_file = [&](const std::filesystem::path& path) {
      return files[i].path == path || files[i].path.native().starts_with((path / "").native());
    };
    const auto first = paths.begin() + (has_weights && i > 0 ? sources[i - 1] : 0);
    sources[i] = static_cast<int32_t>(std::find_if(first, paths.end(), holds_file) - paths.begin());
  }
  return sources;
}

Ranges ranges_of_sources(const Documents& documents, size_t count) {
  std::vector<int64_t> sizes(count);
  for (const Document& document : documents) sizes.at(document.source) += document.size;
  Ranges ranges;
  int64_t end = 0;
  for (const int64_t size : sizes) {
    end += size;
    ranges.push_back({end - size, end});
  }
  return ranges;
}

Ranges choose_held_out(const Documents& documents, double fraction) {
  const std::vector<size_t> originals = originals_of(documents, identity_of);
  std::map<int32_t, std::vector<size_t>> sources;
  for (size_t i = 0; i < documents.size(); ++i) {
    if (originals[i] == i) sources[documents[i].source].push_back(i);
  }
  std::vector<int64_t> held(documents.size());
  for (const auto& [source, members] : sources)
    hold_out_of_source(documents, members, fraction, held);
  return ends_of_documents(documents, [&](size_t i) { return held[originals[i]]; });
}

Ranges find_duplicates(const Documents& documents) {
  const std::vector<size_t> originals = originals_of(documents, [](const Document& document) {
    return std::tuple(document.size, document.checksum, document.hash);
  });
  return ends_of_documents(documents,
                           [&](size_t i) { return originals[i] == i ? 0 : documents[i].size; });
}

Ranges find_copies(const Documents& documents, const Documents& others) {
  std::set<std::pair<int64_t, uint32_t>> not_found;
  for (const Document& document : documents) not_found.insert(identity_of(document));
  for (const Document& other : others) not_found.erase(identity_of(other));
  return ends_of_documents(documents, [&](size_t i) {
    return not_found.contains(identity_of(documents[i])) ? 0 : documents[i].size;
  });
}

bool has_copies_across(const Documents& documents, const Ranges& ranges) {
  auto cut = documents.begin();
  for (int64_t end = 0; !ranges.empty() && cut != documents.end() && end < ranges[0].begin; ++cut)
    end += cut->size;
  return !find_copies({cut, documents.end()}, {documents.begin(), cut}).empty();
}

Holdout::Holdout(int64_t text_size, const Ranges& held_out, Ranges dropped)
    : kept_(without(without({{0, text_size}}, held_out), dropped)),
      held_out_(without(held_out, dropped)),
      dropped_(std::move(dropped)),
      kept_size_(units_in(kept_)),
      size_(kept_size_ + units_in(held_out_)) {}

Ranges Holdout::places_of(Range units) const {
  const bool are_kept = units.end <= kept_size_;
  Ranges places;
  int64_t first = are_kept ? 0 : kept_size_;  // the unit at which the next range begins
  for (const auto [begin, end] : are_kept ? kept_ : held_out_) {
    const Range part{std::max(begin, begin + units.begin - first),
                     std::min(end, begin + units.end - first)};
    if (part.begin < part.end) places.push_back(part);
    first += end - begin;
  }
  return places;
}

std::vector<int64_t> Holdout::starts_of(const Ranges& stretches, const Split& split) const {
  const Ranges places = places_of({split.begin, split.end});
  std::vector<int64_t> starts;
  auto place = places.begin();
  int64_t first = split.begin;  // the unit at which that place begins
  for (const Range& stretch : stretches) {
    for (; place != places.end() && place->end <= stretch.begin; ++place)
      first += place->end - place->begin;
    const bool is_inside = place != places.end() && place->begin < stretch.begin;
    starts.push_back(first + (is_inside ? stretch.begin - place->begin : 0));
  }
  starts.push_back(split.end);
  return starts;
}

uint32_t Holdout::fingerprint(uint32_t of_text) const {
  const uint32_t of_rest = checksum(bytes_of(std::span(dropped_)), of_text);
  const bool keeps_order = held_out_.empty() || held_out_.front().begin == kept_size_;
  return keeps_order ? of_rest : checksum(bytes_of(std::span(held_out_)), of_rest);
}

}  // namespace tapeformer
