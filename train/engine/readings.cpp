#include "train/engine/readings.h"

#include <utility>

#include "core/backend.h"

namespace tapeformer {

void Readings::add(const Tensor& values, Use use) {
  if (backend().shares_host_memory()) return use(values.floats());
  waiting_.emplace_back(values, std::move(use));
}

void Readings::add_norm(const Tensor& x, std::function<void(double)> use) {
  const Tensor norm = Tensor::empty({});
  kernels().l2_norm(x, norm);
  add(norm, [use = std::move(use)](std::span<const float> value) { use(value[0]); });
}

void Readings::finish() {
  int64_t count = 0;
  for (const auto& [values, use] : waiting_) count += values.elements();
  const Tensor all = Tensor::empty({count});
  std::vector<Tensor> parts;
  int64_t first = 0;
  for (const auto& [values, use] : waiting_) {
    parts.push_back(all.view(first, values.shape()));
    kernels().combine({.a = values, .out = {parts.back()}});
    first += values.elements();
  }
  for (size_t i = 0; i < parts.size(); ++i) waiting_[i].second(parts[i].floats());
  waiting_.clear();
}

}  // namespace tapeformer
