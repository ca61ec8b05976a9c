#include "nn/promises.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "autograd/tape.h"
#include "core/check.h"
#include "core/random.h"

namespace tapeformer {
namespace {

// Two ways to compute the same hidden states, [batch, length, width].
struct Outputs {
  Var wanted, found;
};

// One test on random tokens. It gives the hooks to the pass that computes `wanted`.
using Trial = std::function<Outputs(Random random, const Hooks* hooks)>;

// The largest change in any token's vector, relative to its length. NaN if `a` is not finite, as
// in a run that has diverged, and `if_broken` if only `b` is not.
double largest_change(const Var& a, const Var& b, double if_broken) {
  const std::vector<float> x = a.value().to_vector(), y = b.value().to_vector();
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (!std::ranges::all_of(x, is_finite)) return NAN;
  if (!std::ranges::all_of(y, is_finite)) return if_broken;
  const auto width = static_cast<size_t>(a.shape()[-1]);
  double largest = 0;
  for (size_t first = 0; first < x.size(); first += width) {
    double size = 1e-30, change = 0;
    for (size_t i = first; i < first + width; ++i) {
      size += std::pow(x[i], 2);
      change += std::pow(x[i] - y[i], 2);
    }
    largest = std::max(largest, std::sqrt(change / size));
  }
  return largest;
}

// The two ways may round differently, and an unstable model magnifies that. So a difference counts
// only if it is far above what a rounding-sized nudge to the input does. Rounding can also tip a
// router's choice, so a failure counts only if it comes again with other tokens.
bool holds(const Trial& trial, uint64_t seed, double if_broken = NAN) {
  constexpr double kTolerance = 1e-4;
  const NoTape no_tape;
  const Precision exact(DType::kF32);
  const auto fails = [&](uint64_t attempt) {
    const Random random = Random(seed).fork("promises").fork(attempt);
    const auto [wanted, found] = trial(random, nullptr);
    const double change = largest_change(wanted, found, if_broken);
    if (!(change > kTolerance)) return false;
    Hooks nudge;
    nudge.edit("*coder.input", [&](const Site&, const Var& x) {
      return x + x * Var(random.fork("nudge").normal(x.shape(), 1e-6F));
    });
    return change > 30 * largest_change(wanted, trial(random, &nudge).wanted, NAN);
  };
  return !fails(0) || !(fails(1) || fails(2) || fails(3));
}

// How many tokens, from `least` to `most`, take the model about a hundredth of a second.
int64_t affordable_tokens(const Transformer& model, int64_t least, int64_t most) {
  constexpr double kMultiplyAdds = 2e8;
  const double tokens = kMultiplyAdds / std::max(1.0, model.cost().multiply_adds);
  return std::clamp(static_cast<int64_t>(tokens), least, most);
}

Var random_ids(const Transformer& model, const Shape& shape, Random& random) {
  std::vector<int32_t> ids(shape.elements());
  for (int32_t& id : ids) id = static_cast<int32_t>(random.below(*model.config().vocab_size));
  return Var(Tensor::from_ints(shape, ids));
}

// One row of ids, with a different token at each place from `first` on.
Var changed_from(const Transformer& model, const Var& ids, int64_t first) {
  std::vector<int32_t> other(ids.value().ints().begin(), ids.value().ints().end());
  for (int64_t i = first; i < std::ssize(other); ++i)
    other[i] = static_cast<int32_t>((other[i] + 1) % *model.config().vocab_size);
  return Var(Tensor::from_ints(ids.shape(), other));
}

Tensor in_each_row(int64_t rows, int64_t count) {
  return Tensor::from_ints({rows}, std::vector(rows, static_cast<int32_t>(count)));
}

// A prefix model's first two tokens are its prefix. A decoder that has an encoder reads a fixed,
// made-up output of it.
constexpr int64_t kTrialPrefix = 2;
ModelInput trial_input(const Transformer& model, const Var& ids, const Hooks* hooks = nullptr) {
  const int64_t rows = ids.shape()[0];
  ModelInput input{
      .tokens = {.ids = ids.value(), .prefix_lengths = in_each_row(rows, kTrialPrefix)},
      .hooks = hooks};
  if (model.config().family == Family::kEncoderDecoder) {
    const Var memory(Random(0).normal({1, 3, model.config().width}));
    input.memory = concat(std::vector(rows, memory), 0).value();
  }
  return input;
}

// Some blocks take only certain lengths, such as a whole context. `test` gets the short length
// first, and if that throws, `full`.
bool at_a_length_that_works(int64_t length, int64_t full,
                            const std::function<bool(int64_t length, bool any_length)>& test) {
  try {
    return test(std::min(length, full), true);
  } catch (const std::exception&) {
    return test(full, false);
  }
}

bool is_causal(const Transformer& model, int64_t length, uint64_t seed) {
  const int64_t first = model.config().family == Family::kPrefix ? kTrialPrefix : 1;
  if (length <= first) return true;
  const int64_t cuts =
      std::min(length - first, affordable_tokens(model, length, 6 * length) / length);
  const auto trial = [&](Random random, const Hooks* hooks) {
    const Var ids = random_ids(model, {1, length}, random);
    const Var whole = model.hidden(trial_input(model, ids, hooks));
    std::vector<Var> wanted, found;
    // Neighbouring cuts show a leak that is only at every second or fourth place.
    const int64_t start = random.below(length - first);
    for (int64_t i = 0; i < cuts; ++i) {
      const int64_t cut = first + (start + i) % (length - first);
      wanted.push_back(slice(whole, 1, 0, cut));
      found.push_back(
          slice(model.hidden(trial_input(model, changed_from(model, ids, cut))), 1, 0, cut));
    }
    return Outputs{concat(wanted, 1), concat(found, 1)};
  };
  return holds(trial, seed);
}

// Of the last stack, or with `in_source`, of an encoder-decoder's encoder.
bool hides_padding(const Transformer& model, bool in_source, int64_t length, bool any_length,
                   uint64_t seed) {
  const int64_t real = length - std::max<int64_t>(1, length / 3);
  if (real < kTrialPrefix) return true;
  const auto run = [&](const Var& ids, const Hooks* given) {
    const Tensor lengths = in_each_row(1, real);
    if (!in_source) {
      ModelInput input = trial_input(model, ids, given);
      input.tokens.lengths = lengths;
      return slice(model.hidden(input), 1, 0, real);
    }
    Var encoded;
    Hooks hooks = given != nullptr ? *given : Hooks();
    hooks.read("encoder.output", [&](const Site&, const Var& x) { encoded = x; });
    const Tensor start = Tensor::zeros({1, any_length ? 1 : model.config().context}, DType::kI32);
    model.hidden({.tokens = {start}, .source = {ids.value(), lengths}, .hooks = &hooks});
    return slice(encoded, 1, 0, real);
  };
  const auto trial = [&](Random random, const Hooks* hooks) {
    const Var ids = random_ids(model, {1, length}, random);
    return Outputs{run(any_length ? slice(ids, 1, 0, real) : changed_from(model, ids, real), hooks),
                   run(ids, nullptr)};
  };
  return holds(trial, seed);
}

bool keeps_rows_apart(const Transformer& model, int64_t length, uint64_t seed) {
  const auto trial = [&](Random random, const Hooks* hooks) {
    const Var ids = random_ids(model, {2, length}, random);
    const auto alone = [&](int64_t row) {
      return model.hidden(trial_input(model, slice(ids, 0, row, row + 1), hooks));
    };
    return Outputs{concat({alone(0), alone(1)}, 0), model.hidden(trial_input(model, ids))};
  };
  return holds(trial, seed);
}

// A block that reaches this far back without a Cache is still found out.
constexpr int64_t kLongestCacheTrial = 512;

int64_t cache_trial_length(const Transformer& model) {
  return std::min(model.config().context, affordable_tokens(model, 5, kLongestCacheTrial));
}

bool cache_agrees(const Transformer& model) {
  const int64_t length = cache_trial_length(model);
  const int64_t prompt = std::max(kTrialPrefix, length - 3);
  if (length <= prompt) return true;
  // A prompt, one token and then two. The rows swap on the way, as they may in a beam search.
  const auto trial = [&](Random random, const Hooks* hooks) {
    const Var ids = random_ids(model, {2, length}, random);
    const Var wanted = model.hidden(trial_input(model, ids, hooks));
    const auto swapped = [](const Var& x) {
      return concat({slice(x, 0, 1, 2), slice(x, 0, 0, 1)}, 0);
    };
    KvCache cache(length);
    const auto read = [&](const Var& rows, int64_t end) {
      return model.hidden(trial_input(model, slice(rows, 1, cache.length(), end)), &cache);
    };
    try {
      std::vector<Var> found = {swapped(read(swapped(ids), prompt))};
      cache.select_rows({1, 0});
      found.push_back(read(ids, prompt + 1));
      if (cache.length() < length) found.push_back(read(ids, length));
      return Outputs{wanted, concat(found, 1)};
    } catch (const std::exception& error) {
      refuse("the block '{}' declares a cache, but fails with one: {}", model.config().block,
             error.what());
    }
  };
  return holds(trial, 0);
}

bool hides_left_padding(const Transformer& model) try {
  constexpr int64_t kPadding = 2, kLength = 6;
  if (model.config().context < kLength) return false;
  const auto trial = [&](Random random, const Hooks* hooks) {
    const Var ids = random_ids(model, {2, kLength}, random);
    KvCache cache(kLength);
    std::vector<Var> found;
    for (const int64_t end : {kLength - 1, kLength}) {
      ModelInput input = trial_input(model, slice(ids, 1, cache.length(), end));
      input.tokens.left_padding = Tensor::from_ints({2}, {kPadding, 0});
      input.tokens.prefix_lengths = Tensor::from_ints({2}, {kPadding + kTrialPrefix, kTrialPrefix});
      found.push_back(model.hidden(input, &cache));
    }
    const auto unpadded = [&](const Var& x) {
      return slice(slice(x, 0, 0, 1), 1, kPadding, kLength);
    };
    return Outputs{model.hidden(trial_input(model, unpadded(ids), hooks)),
                   unpadded(concat(found, 1))};
  };
  return holds(trial, 0, INFINITY);
} catch (const std::exception&) {
  return false;
}

// A model with the same blocks, and the same random weights each time.
std::unique_ptr<Transformer> stand_in(const Transformer& model, bool is_narrow) {
  ModelConfig config = model.config();
  if (is_narrow) {
    config = miniature(config);
    config.layers = model.config().layers;  // since a block may differ from layer to layer
    config.context = std::min(model.config().context, kLongestCacheTrial);
  }
  config.vocab_size = 16;
  auto copy = std::make_unique<Transformer>(config);
  copy->parameters().initialize(0);
  Random random(0);
  for (float& weight : copy->parameters().values().mutable_floats())
    weight += static_cast<float>(0.2 * random.uniform() - 0.1);
  return copy;
}

// Nothing if the test cannot be made, as where a block works only at its true width.
std::optional<bool> on_stand_in(const Transformer& model, bool is_narrow,
                                const std::function<bool(const Transformer&)>& test) try {
  return test(*stand_in(model, is_narrow));
} catch (const std::exception&) {
  return std::nullopt;
}

// On a narrow copy if the block allows one, and otherwise at its true size.
bool holds_on_a_copy(const Transformer& model,
                     const std::function<bool(const Transformer&, bool is_narrow)>& test) {
  for (const bool is_narrow : {true, false}) {
    const auto own = [&](const Transformer& copy) { return test(copy, is_narrow); };
    if (const std::optional<bool> result = on_stand_in(model, is_narrow, own)) return *result;
  }
  return true;
}

bool is_large(const Transformer& model) {
  return model.cost().multiply_adds >= 1e7;  // for each token
}

int64_t short_length(const Transformer& model) {
  return std::min<int64_t>(model.config().context, 8);
}

bool compute_the_same(const Transformer& one, const Transformer& other) {
  const auto trial = [&](Random random, const Hooks* hooks) {
    const Var ids = random_ids(one, {1, short_length(one)}, random);
    return Outputs{one.hidden(trial_input(one, ids, hooks)), other.hidden(trial_input(other, ids))};
  };
  return holds(trial, 0);
}

// Of the gradient that reaches the stack's input.
bool recomputing_keeps_gradient(const Transformer& model) {
  const auto trial = [&](Random random, const Hooks* given) {
    const Var ids = random_ids(model, {1, short_length(model)}, random);
    const auto gradient = [&](bool recompute, Hooks hooks) {
      Var leaf;
      hooks.edit("*coder.input",
                 [&](const Site&, const Var& x) { return leaf = Var::leaf(x.value()); });
      ModelInput input = trial_input(model, ids, &hooks);
      input.recompute = recompute;
      Tape tape;
      const Var hidden = model.hidden(input);
      tape.backward(hidden, random.fork("gradient").normal(hidden.shape()));
      return Var(leaf.gradient());
    };
    return Outputs{gradient(false, given != nullptr ? *given : Hooks()), gradient(true, {})};
  };
  return holds(trial, 0);
}

}  // namespace

void check_causal(const Transformer& model, uint64_t seed) {
  if (model.config().family == Family::kEncoder) return;
  const auto test = [&](int64_t length, bool) { return is_causal(model, length, seed); };
  if (at_a_length_that_works(affordable_tokens(model, 12, 256), model.config().context, test))
    return;
  refuse(
      "the block '{}' sees the future: changing later tokens moves the outputs of earlier ones, so "
      "it can read what it should predict. Mix each token only with those before it, as attention "
      "does under the model's causal mask",
      model.config().block);
}

void check_rows_stay_apart(const Transformer& model, uint64_t seed) {
  const auto test = [&](int64_t length, bool) { return keeps_rows_apart(model, length, seed); };
  if (at_a_length_that_works(short_length(model), model.config().context, test)) return;
  refuse(
      "the block '{}' mixes the rows of a batch: a row's outputs change when another is beside it. "
      "Look for a sum over axis 0, or a reshape where a transpose was meant",
      model.config().block);
}

void check_weights_are_all_its_state(const Transformer& model) {
  const auto test = [&](const Transformer& one, bool is_narrow) {
    return compute_the_same(one, *stand_in(model, is_narrow));
  };
  if (holds_on_a_copy(model, test)) return;
  refuse(
      "the block '{}' computes something else each time that it is made, even with the same "
      "weights, so its checkpoint would not be the model that was trained. Draw any random array "
      "from a fixed seed, or make it a parameter and name it in train.freeze",
      model.config().block);
}

void check_recompute(const Transformer& model) {
  const auto test = [](const Transformer& copy, bool) { return recomputing_keeps_gradient(copy); };
  if (holds_on_a_copy(model, test)) return;
  refuse(
      "the block '{}' gets another gradient under train.recompute, as happens where a layer uses a "
      "value that an earlier one kept. Set train.recompute to false",
      model.config().block);
}

void check_padding_is_hidden(const Transformer& model, bool rows_are_padded, uint64_t seed) {
  const ModelConfig& config = model.config();
  const auto hidden_in = [&](bool source) {
    return at_a_length_that_works(
        9, source ? config.source_context() : config.context,
        [&](int64_t length, bool any) { return hides_padding(model, source, length, any, seed); });
  };
  const bool reads_a_text = config.family == Family::kEncoderDecoder && config.reads_text();
  const bool is_padded = rows_are_padded || config.family == Family::kEncoder;
  if ((!is_padded || hidden_in(false)) && (!reads_a_text || hidden_in(true))) return;
  refuse(
      "the block '{}' sees padding: a row's outputs change when it is padded to the length of a "
      "batch. Multiply by token_mask before you mix tokens, and count them with it too",
      config.block);
}

void check_cache(const Transformer& model) {
  // The narrow copy also affords a longer text than the model itself.
  const bool is_short =
      cache_trial_length(model) < std::min(model.config().context, kLongestCacheTrial);
  const std::optional<bool> narrow =
      is_short || is_large(model) ? on_stand_in(model, true, cache_agrees) : std::nullopt;
  if (narrow.value_or(true) && ((narrow && is_large(model)) || cache_agrees(model))) return;
  refuse(
      "the block '{}' declares a cache, but its outputs with one differ from those of a full pass. "
      "It gets only the new tokens, so take earlier ones from a Cache, call each Cache and each "
      "Attention once in a pass, and count places with the model's positions. Or register it "
      "without a cache",
      model.config().block);
}

bool left_padding_is_hidden(const Transformer& model) {
  return (is_large(model) && on_stand_in(model, true, hides_left_padding) == true) ||
         hides_left_padding(model);
}

ModelConfig miniature(ModelConfig model) {
  if (model.kv_heads) model.kv_heads = 1;
  if (model.head_size) model.head_size = 16;
  if (model.base_layers) model.base_layers = 1;
  if (model.active_experts) model.active_experts = 1;
  if (model.encoder_layers) model.encoder_layers = 2;
  if (model.ffn_width > 0) model.ffn_width = 8;
  model.heads = 2;
  model.width = 16;
  model.layers = 2;
  model.experts = std::min<int64_t>(model.experts, 4);
  return model;
}

}  // namespace tapeformer
