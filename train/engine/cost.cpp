#include "train/engine/cost.h"

#include <algorithm>
#include <any>
#include <cmath>
#include <exception>

#include "autograd/tape.h"
#include "core/backend.h"
#include "core/check.h"
#include "core/machine.h"
#include "nn/positions.h"
#include "nn/stack.h"
#include "train/tasks/loss.h"

namespace tapeformer {
namespace {

constexpr double kGibibyte = 1 << 30;

double real(int64_t count) { return static_cast<double>(count); }

// The bytes of activations that the tape holds for each token at the end of the forward pass. It
// holds none of the blocks before the first parameter that learns.
double saved_bytes(const Config& config, const Transformer& model, double operand) {
  const ModelConfig& shape = model.config();
  const auto bytes = [&](const Cost& cost) {
    return operand * cost.saved_operands + 4 * cost.saved_floats;
  };
  const double stream = 4 * real(shape.stream_count() * shape.width);
  double total = bytes(model.cost());
  double largest_block = 0;
  for (const Stack* stack : model.stacks()) {
    for (const Stack::Layer& layer : stack->layers()) {
      const bool taped =
          layer.module.offset() > 0 || !std::ranges::all_of(layer.parameters, &Parameter::frozen);
      if (!taped || config.train.recompute) total -= bytes(layer.cost);
      if (taped && config.train.recompute) total += stream;
      largest_block = std::max(largest_block, bytes(layer.cost));
    }
  }
  const double in_flight = operand * real(shape.inner_width()) + 4 * stream;
  return total + in_flight + (config.train.recompute ? largest_block : 0);
}

// Counts the multiply-adds for each token in a pass of a stack's blocks over `length` tokens. It
// counts the attention op as over a full context.
class ProductCounter : public Recorder {
 public:
  static double per_token(const ModelConfig& model, const Stack& stack, int64_t length) {
    const NoTape no_tape;
    const Var x(Tensor::full({1, length, model.width}, 1));
    ProductCounter counter(model, length);
    stack.run_blocks(x, {}, {.memory = x});
    return counter.total_ / real(length);
  }

 private:
  ProductCounter(const ModelConfig& model, int64_t length) : model_(model), length_(length) {}

  void record(const Op& op, const std::vector<Var>& outputs) override {
    if (op.inputs.size() < 2) return;  // a custom op may have any name
    if (op.name == "linear" || op.name == "matmul")
      total_ += real(outputs[0].shape().elements() * op.inputs[0].value().columns());
    const auto* options = std::any_cast<AttentionOptions>(&op.attributes);
    if (options == nullptr) return;
    const AttentionMask& mask = options->mask;
    // Rows shorter than the input are chunks of it, which do not grow with the context.
    const int64_t context = mask.causal ? model_.context : model_.source_context();
    const int64_t growth = op.inputs[0].shape()[1] == length_ ? context - length_ : 0;
    const int64_t keys = std::max<int64_t>(1, op.inputs[1].shape()[1] + growth);
    total_ += 2 * real(outputs[0].shape().elements()) * keys_seen(keys, mask.window, mask.causal);
  }

  const ModelConfig& model_;
  int64_t length_;
  double total_ = 0;
};

}  // namespace

// A product of tokens with tokens costs more for each as the input grows, so two short passes give
// a line that leads to the full context.
void count_undeclared_flops(const Transformer& model) {
  const ModelConfig& config = model.config();
  for (const Stack* stack : model.stacks()) {
    const int64_t context = stack == &model.last_stack() ? config.context : config.source_context();
    double measured = 0;
    try {
      measured = ProductCounter::per_token(config, *stack, std::min<int64_t>(context, 4));
      const double slope = (ProductCounter::per_token(config, *stack, 2) - measured) / -2;
      if (context > 4) measured += std::max(0.0, slope) * real(context - 4);
    } catch (const std::exception&) {  // the block takes only certain lengths
      measured = ProductCounter::per_token(config, *stack, context);
    }
    const double declared = stack->cost().multiply_adds;
    if (measured > 1.001 * declared) stack->add_cost({.multiply_adds = measured - declared});
  }
}

double training_flops_per_token(const Transformer& model) {
  return 6 * model.cost().multiply_adds / real(std::ssize(model.stacks()));
}

double training_tensor_bytes(const Config& config, const Transformer& model, DType precision) {
  const ModelConfig& shape = model.config();
  // Gradients, moments, and the copies that the diagnostics measure an update or sharpness with.
  const double copies =
      (config.optimizer.name == OptimizerKind::kSgd ? 2 : 3) + (config.diagnostics.sharpness   ? 5
                                                                : config.diagnostics.every > 0 ? 1
                                                                                               : 0);
  const double with_copy = precision == DType::kBF16 ? 6 : 4;  // f32, and bf16 beside it
  const double weights = real(model.parameters().count()) * with_copy +
                         real(model.parameters().count_trainable()) * 4 * copies;
  const double row = real(shape.context + shape.source_context()) / 2;
  const double tokens = std::clamp(real(config.train.micro_batch_tokens.value_or(INT64_MAX)), row,
                                   real(config.train.micro_batch()) * row);
  const double padded_copies = backend().shares_host_memory() ? 1 : 2;
  const double logits = std::min(tokens, real(head_chunk_rows(shape))) * real(*shape.vocab_size) *
                        with_copy * padded_copies;
  return weights + tokens * saved_bytes(config, model, real(size_of(precision))) + logits;
}

double training_memory_bytes(const Config& config, const Transformer& model, DType precision) {
  constexpr double kProgram = 20 << 20;
  const double examples = 8 * real(config.train.batch_size) * real(config.model.context);
  const double bytes = kProgram + training_tensor_bytes(config, model, precision) + examples;
  constexpr double kMostBytes = 1e24;  // so that the MiB fit in 64 bits
  if (bytes > kMostBytes) {
    config.refuse_keys({"train.batch_size", "train.micro_batch_size", "model.context"},
                       fmt::format("a step would need {:.1e} bytes of memory, and the limit is "
                                   "{:.0e}. Lower train.micro_batch_size or model.context",
                                   bytes, kMostBytes));
  }
  return bytes;
}

std::string memory_advice(const Config& config, const Transformer& model, DType precision) {
  const double limit = real(backend().memory_bytes());
  Config leanest = config;
  leanest.train.micro_batch_size = 1;
  leanest.train.recompute = true;
  return fmt::format(
      "training this needs about {:.1f} GiB of memory, and {} {:.1f} GiB. {}",
      training_memory_bytes(config, model, precision) / kGibibyte,
      backend().shares_host_memory() ? "this machine allows" : "the GPU has", limit / kGibibyte,
      training_memory_bytes(leanest, model, precision) <= limit
          ? "Lower train.micro_batch_size, or set train.recompute: true; neither changes what "
            "is learnt"
          : "Even a train.micro_batch_size of 1 is too much: lower model.width, model.layers "
            "or model.context");
}

void check_memory(const Config& config, const Transformer& model, DType precision) {
  if (training_memory_bytes(config, model, precision) > real(backend().memory_bytes()))
    throw InputError(memory_advice(config, model, precision));
}

}  // namespace tapeformer
