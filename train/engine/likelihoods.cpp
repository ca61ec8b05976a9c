// Sequences of like length run as a batch, and the head runs only where a token is scored. The
// continuations of one context start alike, so that part is read once, into a KV cache.

#include "train/engine/likelihoods.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "core/kernels.h"
#include "nn/kv_cache.h"
#include "train/data/batch.h"
#include "train/io/progress.h"
#include "train/tasks/loss.h"

namespace tapeformer {
namespace {

// One sequence for the model. It reads all the tokens but the last, and each predicts the next.
struct ScoredWindow {
  Ids tokens;
  int64_t scored = 0;  // how many of the last tokens count
  Likelihood* result = nullptr;

  int64_t inputs() const { return std::ssize(tokens) - 1; }
};

// Windows whose first `shared` tokens are the same.
struct WindowGroup {
  std::vector<ScoredWindow> windows;
  int64_t shared = 0;
  int64_t longest = 0;  // the most inputs of a window
};

void add_scored_windows(const Ids& context, const Ids& continuation, int64_t room,
                        Likelihood& result, std::vector<ScoredWindow>& windows) {
  const Ids all = joined({context, continuation});
  const int64_t stride = std::ssize(continuation) <= room ? room : (room + 1) / 2;
  for (int64_t end = std::ssize(all); end > std::ssize(context); end -= stride) {
    windows.push_back({{all.begin() + std::max<int64_t>(0, end - room - 1), all.begin() + end},
                       std::min(stride, end - std::ssize(context)),
                       &result});
  }
}

// How many first inputs they share. Each keeps one of its own. The groups of a batch must share
// equally many, so it is rounded down to one of a few lengths: 0, 4, 8, ... 32, 40, 48, ...
int64_t shared_inputs(std::span<const ScoredWindow> windows) {
  const Ids& first = windows.front().tokens;
  int64_t shared = std::ssize(first);
  for (const ScoredWindow& window : windows) {
    const int64_t same = std::ranges::mismatch(first, window.tokens).in1 - first.begin();
    shared = std::min({shared, same, window.inputs() - 1});
  }
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(shared)));
  return shared - shared % std::max<int64_t>(4, power / 4);
}

void add_window_groups(std::span<const ScoredWindow> windows, const Transformer& model,
                       std::vector<WindowGroup>& groups) {
  constexpr size_t kLargestGroup = 8;  // each window gets a copy of the cache
  while (!windows.empty()) {
    std::span<const ScoredWindow> some = windows.first(std::min(kLargestGroup, windows.size()));
    const int64_t shared = some.size() > 1 && model.can_use_cache() ? shared_inputs(some) : 0;
    if (shared == 0) some = some.first(1);
    groups.push_back({{some.begin(), some.end()},
                      shared,
                      std::ranges::max_element(some, {}, &ScoredWindow::inputs)->inputs()});
    windows = windows.subspan(some.size());
  }
}

// How many of the first groups make a batch. They are in order of `shared`, and then of `longest`.
size_t groups_in_batch(std::span<const WindowGroup> groups) {
  constexpr int64_t kMostTokens = 2048;
  const WindowGroup& first = groups.front();
  const int64_t most_padding = (first.longest - first.shared) / 4 + 4;
  int64_t windows = std::ssize(first.windows);
  size_t count = 1;
  for (; count < groups.size(); ++count) {
    const WindowGroup& next = groups[count];
    windows += std::ssize(next.windows);
    if (next.shared != first.shared || next.longest > first.longest + most_padding ||
        windows * next.longest > kMostTokens)
      break;
  }
  return count;
}

// f32 [rows * length, width], for ids of [rows, length]. No token sees the padding after it.
Var hidden_rows(const Transformer& model, const Ids& ids, int64_t length, KvCache* cache) {
  const Tensor batch = Tensor::from_ints({std::ssize(ids) / length, length}, ids);
  const Var hidden = model.hidden({.tokens = {.ids = batch}}, cache);
  return reshape(hidden, {std::ssize(ids), hidden.shape()[2]});
}

void score_window_batch(const Transformer& model, std::span<const WindowGroup> groups) {
  const int64_t shared = groups.front().shared, own = groups.back().longest - shared;
  Ids shared_ids, own_ids;  // [groups, shared] and [windows, own]
  Ids group_of_window;
  // For each scored token: the row of `hidden` that predicts it, its id, and where its score goes.
  Ids places, targets;
  std::vector<Likelihood*> results;
  for (int32_t group = 0; group < std::ssize(groups); ++group) {
    const Ids& first = groups[group].windows.front().tokens;
    shared_ids.insert(shared_ids.end(), first.begin(), first.begin() + shared);
    for (const ScoredWindow& window : groups[group].windows) {
      const int64_t own_start = std::ssize(groups) * shared + std::ssize(own_ids);
      for (int64_t i = window.inputs() - window.scored; i < window.inputs(); ++i) {
        places.push_back(
            static_cast<int32_t>(i < shared ? group * shared + i : own_start + i - shared));
        targets.push_back(window.tokens[i + 1]);
        results.push_back(window.result);
      }
      group_of_window.push_back(group);
      own_ids.insert(own_ids.end(), window.tokens.begin() + shared, window.tokens.end() - 1);
      own_ids.resize(group_of_window.size() * own);
    }
  }

  Var hidden;  // [groups * shared + windows * own, width]
  if (shared == 0) {
    hidden = hidden_rows(model, own_ids, own, nullptr);
  } else {
    KvCache cache(shared + own);
    const Var start = hidden_rows(model, shared_ids, shared, &cache);
    cache.select_rows(group_of_window);
    hidden = concat({start, hidden_rows(model, own_ids, own, &cache)}, 0);
  }

  const int64_t count = std::ssize(targets), chunk = head_chunk_rows(model.config());
  for (int64_t first = 0; first < count; first += chunk) {
    const int64_t rows = std::min(chunk, count - first);
    const auto part_of = [&](const Ids& ids) {
      return Tensor::from_ints({rows}, Ids(ids.begin() + first, ids.begin() + first + rows));
    };
    const Var logits = model.head(embedding(hidden, part_of(places)));
    const Tensor likeliest = Tensor::empty({rows}, DType::kI32);
    kernels().argmax(logits.value(), likeliest);
    const std::vector<float> losses = cross_entropy(logits, part_of(targets)).value().to_vector();
    for (int64_t i = 0; i < rows; ++i) {
      results[first + i]->log_probability -= losses[i];
      if (likeliest.ints()[i] != targets[first + i]) results[first + i]->is_greedy = false;
    }
  }
}

// The index of the first continuation that equals this one.
size_t first_equal(const Alternatives& item, size_t index) {
  return std::ranges::find(item.continuations, item.continuations[index]) -
         item.continuations.begin();
}

}  // namespace

std::vector<std::vector<Likelihood>> likelihoods(const Transformer& model,
                                                 std::span<const Alternatives> items) {
  const NoTape no_tape;
  std::vector<std::vector<Likelihood>> results(items.size());
  std::vector<WindowGroup> groups;
  for (size_t i = 0; i < items.size(); ++i) {
    const Alternatives& item = items[i];
    check(!item.context.empty(), "likelihoods: a context needs at least one token");
    results[i].resize(item.continuations.size());
    std::vector<ScoredWindow> windows;
    for (size_t j = 0; j < results[i].size(); ++j) {
      if (first_equal(item, j) != j) continue;
      add_scored_windows(item.context, item.continuations[j], model.config().context, results[i][j],
                         windows);
    }
    add_window_groups(windows, model, groups);
  }
  std::ranges::stable_sort(
      groups, {}, [](const WindowGroup& group) { return std::pair(group.shared, group.longest); });

  const Stopwatch watch;
  for (std::span<const WindowGroup> left = groups; !left.empty();) {
    check_for_stop();
    const size_t count = groups_in_batch(left);
    score_window_batch(model, left.first(count));
    left = left.subspan(count);
    if (watch.seconds() > 1)
      show_status(fmt::format("scoring {}/{}", groups.size() - left.size(), groups.size()));
  }
  for (size_t i = 0; i < items.size(); ++i) {
    for (size_t j = 0; j < results[i].size(); ++j)
      results[i][j] = results[i][first_equal(items[i], j)];
  }
  return results;
}

}  // namespace tapeformer
