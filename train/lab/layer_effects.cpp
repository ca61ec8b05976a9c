#include "train/lab/layer_effects.h"

#include <algorithm>
#include <map>

#include "core/check.h"
#include "train/engine/cost.h"
#include "train/engine/evaluation.h"
#include "train/engine/model_scores.h"
#include "train/io/progress.h"
#include "train/lab/depth_states.h"

namespace tapeformer {
namespace {

// `most` of 0, 1, ... count - 1, with the first and the last among them.
std::vector<int64_t> evenly_spaced(int64_t count, int64_t most) {
  const int64_t taken = std::min(count, most);
  std::vector<int64_t> chosen(taken);
  for (int64_t i = 1; i < taken; ++i) chosen[i] = (i * (count - 1) + (taken - 1) / 2) / (taken - 1);
  return chosen;
}

// How many examples of this mean length come nearest to so many tokens. It is at least one.
int64_t examples_with(int64_t tokens, double length, const Dataset& data) {
  const double wanted = std::max(1.0, static_cast<double>(tokens) / length);
  return std::llround(std::min(wanted, static_cast<double>(data.size())));
}

double mean_length(const Dataset& data) {
  return static_cast<double>(data.tokens()) / static_cast<double>(data.size());
}

// A decoder's windows of running text are cut short, so that a long context does not make the
// sample large, or leave it with one window.
std::unique_ptr<Dataset> sample_for_maps(const ModelConfig& model, const Dataset& data,
                                         int64_t tokens) {
  constexpr size_t kWindow = 256;
  const Example first = data.at(0);
  const bool cuts = model.family == Family::kDecoder && data.length(0) == 0 &&
                    first.values.empty() && first.others.empty() && first.tokens.size() > kWindow;
  const int64_t count = examples_with(tokens, cuts ? kWindow : mean_length(data), data);
  std::vector<Example> examples;
  for (int64_t i = 0; i < count; ++i) {
    Example& example = examples.emplace_back(data.spread(i, count));
    for (Ids* ids : {&example.tokens, &example.targets, &example.positions, &example.types}) {
      if (cuts && ids->size() > kWindow) ids->resize(kWindow);
    }
  }
  return list_dataset(std::move(examples), true);
}

PairMaps::Matrix values_of(const std::vector<std::vector<RunningMean>>& means) {
  PairMaps::Matrix values;
  for (const std::vector<RunningMean>& row : means) {
    values.emplace_back();
    for (const RunningMean& mean : row)
      values.back().push_back(mean.count > 0 ? mean.value() : NAN);
  }
  return values;
}

// One stack of a model, with its blocks skipped and swapped, on `count` examples of the data.
class Rearranger {
 public:
  Rearranger(const Transformer& model, const Stack& stack, const Task& task, const Dataset& data,
             int64_t count)
      : model_(model), stack_(stack), task_(task), data_(data), count_(count) {}

  std::vector<BlockEffect> each_block() const {
    std::vector<RunningMean> angles(stack_.layers().size());
    for (int64_t i = 0; i < count_; ++i) {
      check_for_stop();
      Tensor before;
      read_states(model_, stack_, data_.spread(i, count_), [&](int64_t state, const Tensor& value) {
        if (before) angles[state - 1] += angular_distance(before, value);
        before = value;
      });
    }
    std::vector<BlockEffect> effects;
    for (int64_t block = 0; block < std::ssize(angles); ++block) {
      show_status(fmt::format("{} block {}/{}", stack_.name(), block + 1, angles.size()));
      effects.push_back({angles[block].value(), loss_skipped(block),
                         block + 1 < std::ssize(angles) ? loss_swapped(block, block + 1) : NAN});
    }
    return effects;
  }

  PairMaps each_pair(int64_t most_blocks) const {
    const std::vector<int64_t> blocks = evenly_spaced(std::ssize(stack_.layers()), most_blocks);
    const size_t size = blocks.size();
    std::vector<int64_t> ends = blocks;
    ends.push_back(std::ssize(stack_.layers()));
    std::vector angles(size + 1, std::vector<RunningMean>(size + 1));
    std::vector skips(size, std::vector<RunningMean>(size));
    for (int64_t example = 0; example < count_; ++example) {
      show_status(fmt::format("skip scores {}/{}", example, count_));
      const States usual = states_around(blocks, example);
      for (size_t i = 0; i < size; ++i) {
        for (size_t j = i + 1; j <= size; ++j)
          angles[i][j] += angular_distance(usual.at(ends[i]), usual.at(ends[j]));
        if (i + 1 == size) break;
        const BlockOrder order(stack_, without(blocks[i]));
        const States changed = states_around(blocks, example);
        for (size_t j = i + 1; j < size; ++j) {
          skips[i][j] += change_in_update({usual.at(blocks[j]), usual.at(blocks[j] + 1)},
                                          {changed.at(blocks[j]), changed.at(blocks[j] + 1)});
        }
      }
    }
    return {blocks, values_of(angles), values_of(skips), swap_scores(blocks)};
  }

 private:
  using States = std::map<int64_t, Tensor>;

  // The input and the output of each of these blocks.
  States states_around(const std::vector<int64_t>& blocks, int64_t example) const {
    check_for_stop();
    States states;
    read_states(model_, stack_, data_.spread(example, count_), [&](int64_t state, const Tensor& x) {
      if (std::ranges::count(blocks, state) + std::ranges::count(blocks, state - 1) > 0)
        states[state] = x;
    });
    return states;
  }

  PairMaps::Matrix swap_scores(const std::vector<int64_t>& blocks) const {
    const size_t size = blocks.size();
    const double usual = loss_in(BlockOrder::of(stack_), "as it is");
    PairMaps::Matrix scores(size, std::vector<double>(size, NAN));
    for (size_t i = 0, done = 0; i < size; ++i) {
      for (size_t j = i + 1; j < size; ++j) {
        show_status(fmt::format("swap scores {}/{}", done++, size * (size - 1) / 2));
        scores[i][j] = std::abs(loss_swapped(blocks[i], blocks[j]) / usual - 1);
      }
    }
    return scores;
  }

  std::vector<int64_t> without(int64_t block) const {
    std::vector<int64_t> order = BlockOrder::of(stack_);
    std::erase(order, block);
    return order;
  }

  double loss_skipped(int64_t block) const {
    return loss_in(without(block), fmt::format("without block {}", block));
  }

  double loss_swapped(int64_t first, int64_t second) const {
    std::vector<int64_t> order = BlockOrder::of(stack_);
    std::swap(order[first], order[second]);
    return loss_in(order, fmt::format("with blocks {} and {} swapped", first, second));
  }

  // A user's block may need something that an earlier one has made.
  double loss_in(const std::vector<int64_t>& blocks, const std::string& change) const try {
    const BlockOrder order(stack_, blocks);
    return evaluate(model_, task_, data_, {.most = count_}).loss.value();
  } catch (const Stopped&) {
    throw;
  } catch (const Error& error) {
    refuse("the {} cannot run {}: {}", stack_.name(), change, error.what());
  }

  const Transformer& model_;
  const Stack& stack_;
  const Task& task_;
  const Dataset& data_;
  int64_t count_;
};

void note_if_slow(const Transformer& model, double tokens) {
  constexpr double kSomeMinutes = 3e13;  // FLOPs
  const int64_t passes = 2 * (model.config().source_layers() + model.config().layers);
  if (static_cast<double>(passes) * tokens * training_flops_per_token(model) / 3 < kSomeMinutes)
    return;
  note(fmt::format("this takes {} passes over {} tokens. --tokens scores a smaller sample", passes,
                   with_commas(std::llround(tokens))));
}

}  // namespace

LayerEffects measure_layers(const Model& model, const LayerOptions& options) {
  if (options.tokens < 1 || options.map_tokens < 0 || options.map_blocks < 2)
    refuse("tokens must be 1 or more, map_tokens 0 or more, and map_blocks 2 or more");
  const UseCompute in_use(model.compute());
  const NoTape no_tape;
  const Transformer& network = model.transformer();
  const auto [task, data] = scoring_data(model, options.files);
  task->setup().shared->is_scored_often = true;
  const double length = mean_length(*data);
  const int64_t count = examples_with(options.tokens, length, *data);
  note_if_slow(network, length * static_cast<double>(count));

  const Score score = evaluate(network, *task, *data, {.most = count});
  LayerEffects effects{score.loss.value(), score.examples, data->size()};
  std::unique_ptr<Dataset> sample;
  if (options.map_tokens > 0) {
    sample = sample_for_maps(network.config(), *data, std::min(options.map_tokens, options.tokens));
    effects.map_tokens = sample->tokens();
  }
  for (const Stack* stack : network.stacks()) {
    StackEffects& own = effects.stacks.emplace_back(StackEffects{stack->name()});
    own.blocks = Rearranger(network, *stack, *task, *data, count).each_block();
    if (!sample) continue;
    own.maps =
        Rearranger(network, *stack, *task, *sample, sample->size()).each_pair(options.map_blocks);
  }
  return effects;
}

}  // namespace tapeformer
