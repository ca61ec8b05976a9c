#include "train/lab/measures.h"

#include <cmath>

namespace tapeformer {

int64_t layer_count(const ModelConfig& model) { return model.layers + model.source_layers(); }

std::optional<int64_t> layer_of(const std::string& name, const ModelConfig& model) {
  constexpr std::string_view kMarker = ".blocks.";
  const size_t place = name.find(kMarker);
  if (place == std::string::npos) return std::nullopt;
  return std::stoll(name.substr(place + kMarker.size())) +
         (name.starts_with("decoder") ? model.source_layers() : 0);
}

double l2_norm(const Tensor& x) {
  const Tensor norm = Tensor::empty({});
  kernels().l2_norm(x, norm);
  return norm.item();
}

std::vector<double> norms_by_layer(const Transformer& model, const Tensor& flat) {
  std::vector<double> norms(layer_count(model.config()));
  for (const Parameter& parameter : model.parameters().all()) {
    if (parameter.frozen()) continue;
    if (const auto layer = layer_of(parameter.spec().name, model.config())) {
      const double norm = l2_norm(flat.view(parameter.offset(), parameter.spec().shape));
      norms[*layer] = std::hypot(norms[*layer], norm);
    }
  }
  return norms;
}

Var stream_of(const Op& mark) {
  return mark.inputs[1] ? mark.inputs[0] + mark.inputs[1] : mark.inputs[0];
}

kernel::AttentionDetail attention_detail(const Op& attention, bool with_probabilities) {
  const auto& options = std::any_cast<const AttentionOptions&>(attention.attributes);
  const Tensor& queries = attention.inputs[0].value();
  const Tensor& keys_values = attention.inputs[1].value();
  const Shape rows = {queries.shape()[0], options.heads.queries, queries.shape()[1]};
  kernel::AttentionDetail detail{Tensor::empty(rows), Tensor::empty(rows)};
  if (with_probabilities) {
    detail.probabilities = Tensor::zeros({rows[0], rows[1], rows[2], keys_values.shape()[1]});
  }
  const Tensor output = Tensor::empty(queries.shape().with(2, options.heads.query_width()));
  const Tensor log_sums = Tensor::empty(rows);
  kernels().attention(
      {options, queries, keys_values, attention.inputs[2].value(), output, log_sums}, detail);
  return detail;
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
