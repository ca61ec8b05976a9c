#include "train/formats/architectures/fields.h"

#include <algorithm>

namespace tapeformer {

void ConfigFields::size(const char* key, int64_t& field, std::optional<int64_t> fallback) {
  if (!reading()) return write_only({{key, field}});
  const Json& value = read_->use(key);
  if (value.is_null() && !fallback) refuse("{}: it lacks {}", read_->file(), key);
  if (!value.is_null() && (!value.is_number_integer() || value < 1 || value > 1 << 24)) {
    reject(key, "a size");
  }
  field = value.is_null() ? *fallback : value.get<int64_t>();
}

void ConfigFields::size(const char* key, std::optional<int64_t>& field,
                        std::optional<int64_t> fallback) {
  field = field.value_or(0);
  size(key, *field, fallback);
}

void ConfigFields::number(const char* key, double& field, double fallback) {
  if (!reading()) return write_only({{key, field}});
  const Json& value = read_->use(key);
  if (!value.is_null() && !value.is_number()) reject(key, "a number");
  field = value.is_null() ? fallback : value.get<double>();
}

void ConfigFields::flag(const char* key, bool& field, bool fallback) {
  if (!reading()) return write_only({{key, field}});
  const Json& value = read_->use(key);
  if (!value.is_null() && !value.is_boolean()) reject(key, "true or false");
  field = value.is_null() ? fallback : value.get<bool>();
}

void ConfigFields::activation(const char* key, Activation& field, const char* fallback,
                              const Names& names) {
  const Json value = reading() && !read_->use(key).is_null() ? read_->use(key) : Json(fallback);
  const auto found = std::ranges::find_if(names, [&](const auto& name) {
    return reading() ? value == name.first : field == name.second;
  });
  if (!reading()) return write_only({{key, found != names.end() ? Json(found->first) : value}});
  if (found == names.end()) {
    std::string known;
    for (const auto& [name, activation] : names)
      known += (known.empty() ? "" : ", ") + std::string(name);
    refuse("{}: {}: {} is not supported, only {}", read_->file(), key, value.dump(), known);
  }
  field = found->second;
}

void ConfigFields::constant(const char* key, const Json& value,
                            const std::optional<Json>& fallback) {
  if (!reading()) return write_only({{key, value}});
  if (read_->use(key).is_null() && fallback.value_or(value) != value)
    refuse("{}: {}: {} is not supported, only {}", read_->file(), key, fallback->dump(),
           value.dump());
  read_->only(key, {value});
}

void ConfigFields::synonym(const char* key, const char* of, int64_t value) {
  if (reading()) read_->only(key, {value}, fmt::format("It is another name for {}", of));
}

void ConfigFields::reject(const char* key, const char* wanted) const {
  refuse("{}: {} is {}, and not {}", read_->file(), key, read_->use(key).dump(), wanted);
}

void ConfigFields::write_only(const Json& keys) {
  if (!reading()) written_->update(keys);
}

const ConfigFields::Names& plain_activations() {
  using enum Activation;
  static const ConfigFields::Names names = {{"relu", kRelu},
                                            {"gelu", kGelu},
                                            {"gelu_new", kGeluTanh},
                                            {"gelu_pytorch_tanh", kGeluTanh},
                                            {"relu2", kReluSquared}};
  return names;
}

int64_t window_period(const ModelConfig& model) {
  const int64_t period = std::ranges::find(model.window, 0) - model.window.begin() + 1;
  for (int64_t layer = 0; layer < std::ssize(model.window); ++layer) {
    if ((model.window[layer] == 0) != (layer % period == period - 1)) return 0;
  }
  return period;
}

void describe_sizes(ConfigFields& f, ModelConfig& m, int64_t usual_context) {
  f.size("num_hidden_layers", m.layers);
  f.size("num_attention_heads", m.heads);
  f.size("hidden_size", m.width);
  f.size("max_position_embeddings", m.context, usual_context);
}

void describe_synonyms(ConfigFields& f, const ModelConfig& m, const char* layers, const char* heads,
                       const char* width) {
  f.synonym("num_hidden_layers", layers, m.encoder_layers.value_or(m.layers));
  f.synonym("num_attention_heads", heads, m.heads);
  f.synonym("hidden_size", width, m.width);
}

}  // namespace tapeformer
