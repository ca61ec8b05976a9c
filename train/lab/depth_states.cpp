#include "train/lab/depth_states.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/check.h"

namespace tapeformer {
namespace {

// A state as a vector for each token. Where there are several streams, the embedding stands for as
// many copies of itself, which is what the first block makes of it.
class TokenVectors {
 public:
  TokenVectors(const Tensor& state, const Tensor& like)
      : values_(state.floats()), width_(state.columns()) {
    if (state.rows() == like.rows()) return;
    refuse("a block turned a stream of {} into one of {}, so its tokens cannot be compared",
           like.shape(), state.shape());
  }

  double at(int64_t token, int64_t column) const {
    return values_[token * width_ + (column < width_ ? column : column % width_)];
  }

 private:
  std::span<const float> values_;
  int64_t width_;
};

}  // namespace

void read_states(const Transformer& model, const Stack& stack, const Example& example,
                 const StateReader& reader) {
  const bool reads_a_mix = model.config().residual == ResidualKind::kAttention;
  Var input, output;  // of the block that is running, and of the one that ran last
  const auto show_input = [&](const Site& site) {
    if (input) reader(site.layer, std::exchange(input, {}).value());
  };
  const auto is_block = [&](const Site& site) {
    return site.stack == stack.name() && site.layer >= 0 && site.part.empty();
  };
  Hooks hooks;
  hooks.read(Site::kInput, [&](const Site& site, const Var& x) {
    if (is_block(site)) input = x;
  });
  if (reads_a_mix) {
    hooks.read(Site::kResidual, [&](const Site& site, const Var& mix) {
      if (input) input = mix;
      show_input(site);
    });
  }
  hooks.read(Site::kOutput, [&](const Site& site, const Var& x) {
    if (!is_block(site)) return;
    show_input(site);
    output = x;
  });
  hooks.read(stack.name() + ".output", [&](const Site&, const Var& x) {
    reader(std::ssize(stack.layers()), (reads_a_mix || !output ? x : output).value());
  });
  ModelInput batch = collate({&example, 1}).input;
  batch.hooks = &hooks;
  model.hidden(batch);
}

RunningMean angular_distance(const Tensor& a, const Tensor& b) {
  const TokenVectors first(a, a), second(b, a);
  const int64_t width = std::max(a.columns(), b.columns());
  RunningMean distance;
  for (int64_t token = 0; token < a.rows(); ++token) {
    double xx = 0, xy = 0, yy = 0;
    for (int64_t column = 0; column < width; ++column) {
      const double x = first.at(token, column), y = second.at(token, column);
      xx += x * x;
      xy += x * y;
      yy += y * y;
    }
    const double cosine = xy == 0 ? 0 : xy / std::sqrt(xx * yy);
    distance += {std::acos(std::clamp(cosine, -1.0, 1.0)) / std::numbers::pi, 1};
  }
  return distance;
}

RunningMean change_in_update(const BlockStates& usual, const BlockStates& changed) {
  const Tensor& like = usual.output;
  const TokenVectors in(usual.input, like), out(usual.output, like);
  const TokenVectors new_in(changed.input, like), new_out(changed.output, like);
  const int64_t width = like.columns();
  RunningMean score;
  for (int64_t token = 0; token < like.rows(); ++token) {
    double size = 0, change = 0;
    for (int64_t column = 0; column < width; ++column) {
      const double update = out.at(token, column) - in.at(token, column);
      size += update * update;
      change += std::pow(new_out.at(token, column) - new_in.at(token, column) - update, 2);
    }
    score += {change == 0 ? 0 : std::sqrt(change / size), 1};
  }
  return score;
}

}  // namespace tapeformer
