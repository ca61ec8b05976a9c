#include "nn/stack.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "autograd/ops/added_loss.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "nn/block_registry.h"
#include "nn/connections.h"
#include "nn/mup.h"
#include "nn/positions.h"

namespace tapeformer {
namespace {

BlockOptions block_options(const ModelConfig& config, Stack::Role role, int64_t layers) {
  BlockOptions options{.layers = layers, .causal = role == Stack::kDecoder};
  options.cross_attention = config.family == Family::kEncoderDecoder && role == Stack::kDecoder;
  if (config.norm_placement == NormPlacement::kDeepNorm) {
    const auto [alpha, beta] = deepnorm_constants(config, role);
    options.stream_scale = static_cast<float>(alpha);
    options.branch_gain = static_cast<float>(beta);
  }
  if (config.init == InitScheme::kGpt2) {
    options.output_gain = 1 / std::sqrt(static_cast<float>(2 * layers) / depth_ratio(config));
  }
  options.ffn = config.inner_width() > 0;
  if (config.zero_init_outputs) options.output_gain = 0;
  return options;
}

// Residual leaves the first sub-layer without a norm, so it must bring its own. It gives any later
// one a norm, under the sub-layer's name, and an attention there would have both.
void check_suits_hybrid_norm(const ModelConfig& config, const Stack::Layer& layer,
                             const std::string& block) {
  if (config.norm_placement != NormPlacement::kHybrid) return;
  const auto refuse_block = [&](std::string_view why) {
    throw ConfigError({"model.norm_placement", "model.block"},
                      fmt::format("model.norm_placement: hybrid needs {}", why));
  };
  std::vector<std::string> attentions, wrapped;  // each ends in a dot
  for (const Parameter& parameter : layer.parameters) {
    const std::string& name = parameter.spec().name;
    if (name.ends_with(".value_norm.weight"))
      attentions.push_back(name.substr(0, name.rfind("value_norm")));
    if (name.ends_with(".norm.weight") && !name.ends_with(block + ".norm.weight"))
      wrapped.push_back(name.substr(0, name.rfind("norm")));
  }
  if (attentions.empty()) {
    refuse_block(
        fmt::format("an attention that normalises its queries, keys and values, and the block '{}' "
                    "has no value_norm. Use the standard Attention, or give yours a query_norm, a "
                    "key_norm and a value_norm",
                    config.block));
  }
  for (const std::string& attention : attentions) {
    if (std::ranges::none_of(wrapped,
                             [&](const std::string& name) { return attention.starts_with(name); }))
      continue;
    refuse_block(
        fmt::format("a block's self-attention to be its first sub-layer, and in the block '{}', {} "
                    "comes later. Put it first, or choose another placement",
                    config.block, attention.substr(0, attention.size() - 1)));
  }
}

// `given`, or else first, first + step, first + 2 step, ... in every row.
Tensor ids_or_count(const Tensor& given, const Shape& shape, int64_t first, int64_t step) {
  if (given) return given;
  std::vector<int32_t> ids(shape.elements());
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    ids[i] = static_cast<int32_t>(first + i % shape[1] * step);
  }
  return Tensor::from_ints(shape, ids);
}

int64_t cached_length(const Pass& pass) { return pass.cache != nullptr ? pass.cache->length() : 0; }

// Each token's place in its own row, or nothing if no row is padded on the left. Padding gets 0.
Tensor places_after_padding(const Tensor& padding, const Shape& shape, int64_t first) {
  if (!padding) return {};
  check(padding.dtype() == DType::kI32 && padding.shape() == Shape{shape[0]},
        "left_padding must be i32 [{}], not {}", shape[0], padding.shape());
  const std::span<const int32_t> skipped = padding.ints();
  std::vector<int32_t> places(shape[0] * shape[1]);
  for (int64_t i = 0; i < std::ssize(places); ++i)
    places[i] = std::max(0, static_cast<int32_t>(first + i % shape[1]) - skipped[i / shape[1]]);
  return Tensor::from_ints({shape[0], shape[1]}, places);
}

// A loss that a block or a hook gives to add_loss is taken as a mean over the pass's sequences.
AddedLossScope weighing_losses(const Pass& pass, int64_t rows) {
  if (pass.auxiliary == nullptr) return AddedLossScope({});
  return AddedLossScope([&pass, rows](const Var& loss, float weight) {
    pass.add_summed_loss("auxiliary_loss",
                         cast(loss, DType::kF32) * (weight * static_cast<float>(rows)));
  });
}

// With activation checkpointing, only the block's input is kept, and backward runs the block again.
Stream run_block(const Stack::Layer& layer, Stream x, const Pass& pass) {
  if (!pass.recompute) return layer.run(std::move(x), pass);
  const auto run = [&layer, own = std::make_shared<Pass>(pass)](const std::vector<Var>& parts) {
    const AddedLossScope losses = weighing_losses(*own, parts[0].shape()[0]);
    std::vector<Var> result = layer.run(Stream(parts), *own).parts();
    own->replaying = true;
    return result;
  };
  return Stream(recompute(run, x.parts()));
}

thread_local const BlockOrder* innermost_order = nullptr;

}  // namespace

BlockOrder::BlockOrder(const Stack& stack, std::vector<int64_t> blocks)
    : stack_(stack), blocks_(std::move(blocks)), outer_(std::exchange(innermost_order, this)) {}

BlockOrder::~BlockOrder() { innermost_order = outer_; }

std::vector<int64_t> BlockOrder::of(const Stack& stack) {
  for (const BlockOrder* order = innermost_order; order != nullptr; order = order->outer_) {
    if (&order->stack_ == &stack) return order->blocks_;
  }
  std::vector<int64_t> all(stack.layers().size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

std::pair<double, double> deepnorm_constants(const ModelConfig& config, Stack::Role role) {
  const auto m = static_cast<double>(config.layers);
  if (config.family != Family::kEncoderDecoder) {
    return {std::pow(2 * m, 0.25), std::pow(8 * m, -0.25)};
  }
  if (role == Stack::kDecoder) return {std::pow(3 * m, 0.25), std::pow(12 * m, -0.25)};
  const auto n = static_cast<double>(config.encoder_layers.value_or(config.layers));
  const double root = std::pow(std::pow(n, 4) * m, 1.0 / 16);
  return {0.81 * root, 0.87 / root};
}

float embedding_deviation(const ModelConfig& config) {
  if (config.init == InitScheme::kGpt2 || config.init == InitScheme::kNormal) return 0.02F;
  return config.tie_embeddings ? 1 / std::sqrt(static_cast<float>(config.width)) : 1;
}

Stack::Stack(const Module& parent, const Parameters& parameters, const ModelConfig& config,
             Role role)
    : Module(parent, role == kEncoder ? "encoder" : "decoder"),
      config_(config),
      role_(role),
      dropout_(*this, "dropout", config.dropout) {
  const auto table = [&](std::string_view name, int64_t rows, int64_t width) {
    return Embedding(*this, name, rows, width, embedding_deviation(config));
  };
  if (config.positions == Positions::kLearned) {
    positions_ = table("positions", config.context, config.width);
  }
  if (config.positions == Positions::kRelative || config.relative_bias) {
    relative_bias_ = table("relative_bias", kRelativeBuckets, config.heads);
  }
  if (config.span_positions)
    span_positions_ = table("span_positions", config.context, config.width);
  if (config.token_types > 0) types_ = table("types", config.token_types, config.width);
  if (config.embedding_norm) embedding_norm_.emplace(*this, "embedding_norm", config);

  const int64_t layers =
      role == kEncoder ? config.encoder_layers.value_or(config.layers) : config.layers;
  BlockOptions options = block_options(config, role, layers);
  const RegisteredBlock block = find_block(config.block);
  block_traits_ = block.traits;
  ModelConfig with_keys = config;
  with_keys.keys = with_defaults(config.keys, KeyOwner::kBlock, config.block);
  for (; options.layer < layers; ++options.layer) {
    const std::string name = fmt::format("blocks.{}", options.layer);
    const Module group(*this, "");
    Layer& layer = layers_.emplace_back(Layer{Module(group, name)});
    const int64_t first = std::ssize(parameters.all());
    layer.run = block.make(group, name, with_keys, options);
    layer.cost = group.cost();
    layer.parameters.assign(parameters.all().begin() + first, parameters.all().end());
    check_suits_hybrid_norm(config, layer, name);
  }
  const int64_t sublayers = layers * options.sublayers();
  exit_ = make_connection(*this, config, sublayers, sublayers, false);
  if (config.has_final_norm()) final_norm_.emplace(*this, "final_norm", config);
}

Var Stack::operator()(const Var& embedded, const Sequences& sequences, Pass pass) const {
  pass.positions =
      places_after_padding(sequences.left_padding, embedded.shape(), cached_length(pass));
  const int64_t length = pass.positions ? std::ranges::max(pass.positions.ints()) + 1
                                        : cached_length(pass) + embedded.shape()[1];
  if (length > config_.context) {
    refuse("the input has {} tokens, but model.{}context is {}", length,
           role_ == kEncoder && config_.encoder_context ? "encoder_" : "", config_.context);
  }
  const Var x = add_positions(embedded, sequences, pass);
  return finish(run_blocks(x, sequences, std::move(pass)));
}

Var Stack::add_positions(Var x, const Sequences& sequences, const Pass& pass) const {
  const Shape shape = {x.shape()[0], x.shape()[1]};
  const auto places = [&] {
    return ids_or_count(sequences.positions ? sequences.positions : pass.positions, shape,
                        cached_length(pass), 1);
  };
  if (positions_) x = x + (*positions_)(places());
  if (config_.positions == Positions::kSinusoidal) {
    if (!sinusoids_) sinusoids_ = sinusoid_table(config_.context, config_.width);
    x = x + embedding(Var(sinusoids_), places());
  }
  if (span_positions_)
    x = x + (*span_positions_)(ids_or_count(sequences.span_positions, shape, 0, 0));
  if (types_) x = x + (*types_)(ids_or_count(sequences.types, shape, 0, 0));
  if (embedding_norm_) x = (*embedding_norm_)(x);
  return dropout_(x, pass.dropout_keys);
}

Stream Stack::run_blocks(const Var& x, const Sequences& sequences, Pass pass) const {
  const bool prefix = config_.family == Family::kPrefix;
  pass.mask = {.causal = role_ == kDecoder,
               .prefix_lengths = prefix ? sequences.prefix_lengths : Tensor(),
               .key_lengths = sequences.lengths,
               .first_query = cached_length(pass),
               .key_starts = sequences.left_padding};
  if (relative_bias_) {
    const int64_t reach = pass.mask.first_query + x.shape()[1] - 1;
    pass.relative_bias = (*relative_bias_)(relative_buckets(reach, role_ == kEncoder || prefix));
  }
  pass.stack = name();
  const AddedLossScope losses = weighing_losses(pass, x.shape()[0]);

  const bool first_only = pass.first_only;
  pass.ids = ids_or_count(sequences.ids, {x.shape()[0], x.shape()[1]}, 0, 0);
  Stream stream(pass.hook(*this, Site::kInput, x));
  const std::vector<int64_t> order = BlockOrder::of(*this);
  for (const int64_t& index : order) {
    const Layer& layer = layers_.at(index);
    pass.block = layer.module.name();
    pass.layer = index;
    pass.first_only = first_only && &index == &order.back();
    if (pass.gradients_ready) {
      on_backward(
          [ready = pass.gradients_ready, offset = layer.module.offset()] { ready(offset); });
    }
    stream.hook(layer.module, Site::kInput, pass);
    stream = run_block(layer, std::move(stream), pass);
    stream.hook(layer.module, Site::kOutput, pass);
  }
  pass.layer = -1;
  if (exit_) stream = Stream(exit_->read(stream).input);
  stream.hook(*this, Site::kOutput, pass);
  return stream;
}

Var Stack::finish(Stream x) const {
  return final_norm_ ? x.normalised(*final_norm_, DType::kF32) : x.value();
}

}  // namespace tapeformer
