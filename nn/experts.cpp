#include "nn/experts.h"

#include "autograd/ops/mixing.h"
#include "autograd/tape.h"

namespace tapeformer {

Experts::Experts(const Module& parent, std::string_view name, const ModelConfig& config,
                 const BlockOptions& block)
    : Module(parent, name),
      active_(config.experts_per_token()),
      router_(*this, "router", config.width, config.experts, {false, config.init}) {
  const Module routed(*this, "experts");
  routed.set_share(static_cast<double>(active_) / static_cast<double>(config.experts));
  for (int64_t i = 0; i < config.experts; ++i)
    experts_.emplace_back(routed, std::to_string(i), config, block);
  routed.add_cost({.saved_operands = static_cast<double>(config.experts * config.width)});  // gated
  // An expert's rows differ in number from step to step, so the memory pool keeps spare blocks.
  add_cost({.saved_operands = routed.cost().saved_operands / 2});
  if (config.shared_experts == 0) return;
  ModelConfig wider = config;
  wider.ffn_width = config.shared_experts * config.inner_width();
  shared_.emplace(*this, "shared", wider, block);
}

Var Experts::operator()(const Var& x, const Pass& pass) const {
  Var probabilities;  // [batch, length, experts]
  {
    const Precision exact(DType::kF32);
    probabilities = softmax(router_(cast(x, DType::kF32)));
  }
  const Var chosen = top_k_mask(probabilities, active_);
  pass.hook(*this, Site::kRouting, chosen);
  if (pass.auxiliary != nullptr) balance(probabilities, chosen.value(), pass);
  // A lone gate is not renormalised: it would be 1, and the router would get no gradient.
  Var gates = probabilities * chosen;
  if (active_ > 1) gates = gates / reshape(sum(gates, -1), gates.shape().with(-1, 1));

  // An expert with no token runs on no rows, and so gets a gradient of zero.
  std::vector<Var> outputs;
  for (int64_t i = 0; i < std::ssize(experts_); ++i) {
    const Var gate = take_rows(slice(gates, -1, i, i + 1), chosen, i);
    outputs.push_back(gate * experts_[i](take_rows(x, chosen, i)));
  }
  const Var routed = put_rows(outputs, chosen);
  return pass.hook(*this, Site::kOutput, shared_ ? routed + (*shared_)(x) : routed);
}

// For each sequence, 0.01 E sum_i f_i p_i: f_i is expert i's share of the assignments, and p_i its
// mean probability. Only p has a gradient, so the loss is a weighted sum of the probabilities.
void Experts::balance(const Var& probabilities, const Tensor& chosen, const Pass& pass) const {
  const Shape& shape = chosen.shape();
  const int64_t experts = shape[2];
  const std::span<const float> marks = chosen.floats();
  std::vector<float> weights(marks.size());
  for (int64_t sequence = 0; sequence < shape[0]; ++sequence) {
    const Tensor& lengths = pass.mask.key_lengths;
    const int64_t length = lengths ? lengths.ints()[sequence] : shape[1];
    const int64_t first = sequence * shape[1] * experts;
    std::vector<double> counts(experts);
    for (int64_t i = 0; i < length * experts; ++i) counts[i % experts] += marks[first + i];
    const double scale =
        0.01 * static_cast<double>(experts) / static_cast<double>(active_ * length * length);
    for (int64_t i = 0; i < length * experts; ++i)
      weights[first + i] = static_cast<float>(scale * counts[i % experts]);
  }
  pass.add_summed_loss("balance_loss",
                       sum(probabilities * Var(Tensor::from_floats(shape, weights))));
}

}  // namespace tapeformer
