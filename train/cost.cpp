#include "train/cost.h"

#include <cmath>
#include "core/check.h"
#include "core/machine.h"
#include "train/loss.h"

namespace tapeformer {
namespace {

constexpr double kGibibyte = 1 << 30;

double real(int64_t count) { return static_cast<double>(count); }

// The mean number of keys that a query sees, summed over a stack's layers.
double keys_seen(const ModelConfig& model, int64_t layers, bool causal) {
  const double context = real(model.context);
  double total = 0;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const int64_t window = model.window[layer % model.window.size()];
    const double reach = window > 0 ? std::min(context, real(window)) : context;
    total += (causal ? 1 : 2) * (reach - reach * reach / (2 * context));
  }
  return total;
}

// A token meets only some of the routed experts.
double used_per_token(const Parameter& parameter, const ModelConfig& model) {
  const bool routed = parameter.spec().name.find(".experts.") != std::string::npos;
  return real(parameter.spec().shape.elements()) *
         (routed ? real(model.experts_per_token()) / real(model.experts) : 1);
}

// What the tape keeps of one block for each token, in bytes.
double saved_per_block(const ModelConfig& model, double operand, bool cross_attention) {
  const Heads heads = model.head_layout();
  const double width = real(model.width);
  const double sublayers = cross_attention ? 3 : 2;
  double operands = sublayers * width +
                    real(heads.packed_width() + heads.query_width()) * (sublayers - 1) +
                    real(model.inner_width() * (model.experts_per_token() + model.shared_experts)) *
                        (is_gated(model.activation) ? 3 : 2);
  double floats = sublayers * width;
  if (model.experts > 1) {
    operands += real(2 * model.experts_per_token() - 1) * width;
    floats += width;
  }
  if (model.residual == ResidualKind::kHyperConnections) {
    operands += sublayers * width;
    floats += sublayers * width * real(model.residual_streams);
  }
  if (model.residual == ResidualKind::kAttention) floats += sublayers * width;
  if (model.qk_norm != QueryKeyNorm::kNone) operands += real(heads.packed_width());
  if (model.norm_placement == NormPlacement::kSandwich) operands += sublayers * width;
  return operand * operands + 4 * floats;
}

}  // namespace

int64_t active_parameters(const Transformer& model) {
  double total = 0;
  for (const Parameter& parameter : model.parameters().all())
    total += used_per_token(parameter, model.config());
  return std::llround(total);
}

double training_flops_per_token(const Transformer& model) {
  const ModelConfig& config = model.config();
  double weights = config.tie_embeddings ? real(*config.vocab_size * config.width) : 0;
  for (const Parameter& parameter : model.parameters().all()) {
    const ParameterGroup group = parameter.spec().group;
    if (group == ParameterGroup::kMatrix || group == ParameterGroup::kHead) {
      weights += used_per_token(parameter, config);
    }
  }
  const bool two_stacks = config.family == Family::kEncoderDecoder;
  const double keys = keys_seen(config, config.layers, config.family != Family::kEncoder) +
                      keys_seen(config, config.source_layers(), false) +
                      (two_stacks ? real(config.layers * config.context) : 0);
  return 6 * (weights + 2 * keys * real(config.head_layout().query_width())) / (two_stacks ? 2 : 1);
}

double training_memory_bytes(const Config& config, const Transformer& model, DType precision) {
  constexpr double kProgram = 20 << 20;
  const ModelConfig& shape = model.config();
  const double operand = real(size_of(precision));
  // Values, gradients, moments, and the copy that the diagnostics measure an update from.
  const double copies = (config.optimizer.name == OptimizerKind::kSgd ? 3 : 4) +
                        (config.diagnostics.every > 0 ? 1 : 0);
  const double weights = real(model.parameters().count()) * (precision == DType::kBF16 ? 6 : 4) +
                         real(model.parameters().count_trainable()) * 4 * (copies - 1);

  const double last_block = saved_per_block(shape, operand, shape.source_layers() > 0);
  const double streams =
      shape.residual == ResidualKind::kHyperConnections ? real(shape.residual_streams) : 1;
  const double blocks =
      config.train.recompute
          ? last_block +
                real(shape.layers + shape.source_layers()) * streams * 4 * real(shape.width)
          : real(shape.layers) * last_block +
                real(shape.source_layers()) * saved_per_block(shape, operand, false);
  const double in_flight =
      operand * real(shape.inner_width()) + 4 * 4 * streams * real(shape.width);
  const double tokens = real(config.train.micro_batch()) * real(shape.context);
  const double logits = std::min(tokens, real(head_chunk_rows(shape))) * real(*shape.vocab_size) *
                        (precision == DType::kBF16 ? 6 : 4);
  const double examples = 8 * real(config.train.batch_size) * real(shape.context);
  return kProgram + weights + tokens * (blocks + in_flight) + logits + examples;
}

void check_memory(const Config& config, const Transformer& model, DType precision) {
  const double needed = training_memory_bytes(config, model, precision);
  const double limit = real(memory_limit_bytes());
  if (needed <= limit) return;
  Config leanest = config;
  leanest.train.micro_batch_size = 1;
  leanest.train.recompute = true;
  refuse("training this needs about {:.1f} GiB of memory, and this machine allows {:.1f} GiB. {}",
         needed / kGibibyte, limit / kGibibyte,
         training_memory_bytes(leanest, model, precision) <= limit
             ? "Lower train.micro_batch_size, or set train.recompute: true; neither changes what "
               "is learnt"
             : "Even a train.micro_batch_size of 1 is too much: lower model.width, model.layers "
               "or model.context");
}

}  // namespace tapeformer
