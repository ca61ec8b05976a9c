#include "train/engine/measures.h"

#include <cmath>

#include "core/kernels.h"
#include "nn/stack.h"

namespace tapeformer {

double l2_norm(const Tensor& x) {
  const Tensor norm = Tensor::empty({});
  kernels().l2_norm(x, norm);
  return norm.item();
}

void read_norms_by_layer(const Transformer& model, const Tensor& flat, Readings& readings,
                         std::vector<double>& norms) {
  norms.clear();
  for (const Stack* stack : model.stacks()) {
    for (const Stack::Layer& layer : stack->layers()) {
      norms.push_back(0);
      for (const Parameter& parameter : layer.parameters) {
        if (parameter.frozen()) continue;
        readings.add_norm(
            flat.view(parameter.offset(), parameter.spec().shape),
            [&norms, i = norms.size() - 1](double own) { norms[i] = std::hypot(norms[i], own); });
      }
    }
  }
}

void read_streams(Hooks& hooks, const ModelConfig& model, const Hooks::Reader& reader) {
  const bool plain = model.residual == ResidualKind::kAdd || model.residual == ResidualKind::kNone;
  const auto read = std::make_shared<Var>();
  const auto update = std::make_shared<Var>();
  if (!plain) {
    hooks.read(Site::kResidual, [=](const Site&, const Var& x) { *read = x; });
    hooks.read(Site::kUpdate, [=](const Site&, const Var& x) { *update = x; });
  }
  hooks.read(Site::kOutput, [=](const Site& site, const Var& x) {
    if (site.layer >= 0 && site.part.empty()) reader(site, *update ? *read + *update : x);
  });
}

Spread spread_of(const std::vector<double>& values) {
  const auto count = static_cast<double>(values.size());
  double total = 0;
  for (const double value : values) total += value;
  double squares = 0;
  for (const double value : values) squares += std::pow(value - total / count, 2);
  return {total / count, count > 1 ? std::sqrt(squares / (count - 1)) : 0};
}

}  // namespace tapeformer
