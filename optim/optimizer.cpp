#include "optim/optimizer.h"

#include <cmath>

#include "core/check.h"
#include "core/kernels.h"
#include "core/tensor_internals.h"
#include "optim/muon.h"

namespace tapeformer {

struct Optimizer::Segments {
  std::vector<kernel::Segment> elementwise, orthogonalised;
};

namespace {

double rate_of(ParameterGroup group, const OptimizerConfig& config) {
  if (group == ParameterGroup::kMatrix) return config.matrix_lr.value_or(config.lr);
  if (group == ParameterGroup::kEmbedding) return config.embedding_lr.value_or(config.lr);
  return group == ParameterGroup::kHead ? config.head_lr.value_or(config.lr) : config.lr;
}

}  // namespace

Optimizer::Optimizer(Parameters& parameters, const OptimizerConfig& config)
    : parameters_(parameters), config_(config), segments_(std::make_unique<Segments>()) {
  for (const Parameter& parameter : parameters.all()) {
    if (parameter.frozen()) continue;
    const ParameterSpec& spec = parameter.spec();
    const bool muon = config.name == OptimizerKind::kMuon && spec.group == ParameterGroup::kMatrix;
    kernel::Segment segment{.offset = parameter.offset(),
                            .columns = spec.shape.with(0, 1).elements(),
                            .rate = static_cast<float>(rate_of(spec.group, config)),
                            .decay = spec.group == ParameterGroup::kVector
                                         ? 0
                                         : static_cast<float>(config.weight_decay),
                            .lazy = spec.lazy};
    // An update by Adam acts on a wider input, so it must be smaller. Muon's has the same spectral
    // norm at any width. Decoupled decay is multiplied by the rate, and must not shrink with it.
    if (!muon) segment.rate /= spec.width_ratio;
    if (!muon && config.name != OptimizerKind::kAdam) segment.decay *= spec.width_ratio;
    for (const ParameterSpec::Part& part : spec.parts) {
      segment.rows = part.rows;
      (muon ? segments_->orthogonalised : segments_->elementwise).push_back(segment);
      segment.offset += segment.rows * segment.columns;
    }
  }
  check(parameters.values() && parameters.trainable_size() > 0,
        "an optimizer needs at least one parameter that is not frozen");
  moments_.push_back(Tensor::zeros({parameters.trainable_size()}));
  if (config.name != OptimizerKind::kSgd) moments_.push_back(Tensor::zeros(moments_[0].shape()));
}

Optimizer::~Optimizer() = default;

Tensor Optimizer::step(double rate_factor) {
  check(parameters_.trainable_size() == moments_[0].elements(),
        "parameters were frozen after their optimizer was made. Make a new one");
  const Tensor& gradients = parameters_.gradients();
  Tensor norm = Tensor::empty({});
  kernels().l2_norm(gradients, norm);
  ++steps_;
  const auto correction = [&](double beta) {
    return static_cast<float>(1 / (1 - std::pow(beta, static_cast<double>(steps_))));
  };
  kernel::Update update{.segments = segments_->elementwise,
                        .values = parameters_.values(),
                        .gradients = gradients,
                        .first_moments = moments_.front(),
                        .second_moments = moments_.back(),
                        .rounded_values = TensorInternals::current_copy(parameters_.values()),
                        .step = Tensor::from_floats(
                            {3}, {static_cast<float>(rate_factor), correction(config_.betas[0]),
                                  correction(config_.betas[1])}),
                        .gradient_norm = norm,
                        .clip_norm = static_cast<float>(config_.clip_norm),
                        .beta1 = static_cast<float>(config_.betas[0]),
                        .beta2 = static_cast<float>(config_.betas[1]),
                        .epsilon = static_cast<float>(config_.eps),
                        .decoupled_decay = config_.name == OptimizerKind::kAdamW ||
                                           config_.name == OptimizerKind::kMuon};
  if (config_.name != OptimizerKind::kSgd) kernels().adam(update);
  update.beta1 = static_cast<float>(config_.momentum);
  if (config_.name == OptimizerKind::kSgd) kernels().sgd(update);
  update.segments = segments_->orthogonalised;
  muon_update(update);
  parameters_.clear_gradients();
  return norm;
}

}  // namespace tapeformer
