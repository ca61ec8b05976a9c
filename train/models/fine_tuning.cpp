#include "train/models/fine_tuning.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "train/config/own_key_table.h"
#include "train/formats/hugging_face.h"
#include "train/io/progress.h"
#include "train/tasks/fitted_context.h"

namespace tapeformer {
namespace {

// A new token's row starts at the mean of the others. Its logit is then the mean of theirs, where a
// random row's could be far above them all.
void fill_with_mean_row(std::span<const float> known, std::span<float> fresh, size_t columns) {
  if (fresh.empty()) return;
  std::vector<double> sums(columns);
  for (size_t i = 0; i < known.size(); ++i) sums[i % columns] += known[i];
  const double share = static_cast<double>(columns) / static_cast<double>(known.size());
  for (size_t i = 0; i < fresh.size(); ++i)
    fresh[i] = static_cast<float>(sums[i % columns] * share);
}

// Copies the rows of a head's last layer for the classes that both models have. Returns whether
// there are any. Every tagger has the class O, so that alone does not count.
bool copy_shared_classes(const Parameter& from, const ModelConfig& before, const Parameter& to,
                         const ModelConfig& now) {
  std::map<std::string, int64_t> old_rows;
  for (int64_t row = 0; row < std::ssize(before.labels); ++row) old_rows[before.labels[row]] = row;
  if (std::ranges::none_of(now.labels, [&](const std::string& label) {
        return label != "O" && old_rows.contains(label);
      }))
    return false;
  const int64_t width = to.spec().shape.with(0, 1).elements();
  for (int64_t row = 0; row < std::ssize(now.labels); ++row) {
    const auto old = old_rows.find(now.labels[row]);
    if (old == old_rows.end()) continue;
    std::ranges::copy(from.var().value().floats().subspan(old->second * width, width),
                      to.var().value().mutable_floats().begin() + row * width);
  }
  return true;
}

}  // namespace

void adopt_architecture(const Config& source, int64_t window, Config& config) {
  const Config asked = config;
  config.model = source.model;
  config.model.dropout = asked.model.dropout;
  if (asked.origins.contains("model.block") && asked.model.block != source.model.block) {
    config.model.block = asked.model.block;
    config.model.keys = asked.model.keys;
  }
  if (asked.origins.contains("model.labels")) config.model.labels = asked.model.labels;
  if (asked.origins.contains("model.pooling")) config.model.pooling = asked.model.pooling;
  if (asked.origins.contains("model.normalize")) config.model.normalize = asked.model.normalize;
  config.data.tokenizer = source.data.tokenizer;
  config.data.learnt_before = source.data.learnt;
  config.data.vocab_size = source.data.vocab_size;
  if (!asked.origins.contains("objective.language"))
    config.objective.language = source.objective.language;
  const bool lacks_objective = !source.objective.base.empty() && task_kind(source).base.empty();
  if (!config.objective.kind && lacks_objective) {
    config.refuse_keys({"init_from"},
                       fmt::format("the model of init_from was trained with objective.kind: {}, "
                                   "which is not registered. Register it, or set objective.kind, "
                                   "such as to {}",
                                   source.objective.kind.value_or(""), source.objective.base));
  }
  if (!config.objective.kind) {
    config.objective.kind = source.objective.kind;
    config.objective.keys = source.objective.keys;
  }
  bind_own_keys(config);
  if (config.objective.kind == source.objective.kind) {
    config.data.roles = source.data.roles;
    if (!config.data.pair_field && source.data.pair_field == "none")
      config.data.pair_field = "none";
  }
  config.model.context = asked.origins.contains("model.context") ? asked.model.context : window;
  if (config.model.context > source.model.context) {
    asked.refuse_keys({"model.context"},
                      fmt::format("model.context can be at most {}, as in the model of init_from",
                                  source.model.context));
  }
  std::vector<std::string> overruled;
  for (const Difference& difference : differences(asked, config)) {
    if (config.origins.erase(difference.key) > 0) overruled.push_back(difference.key);
  }
  if (!overruled.empty()) {
    note(fmt::format("init_from overrules {}", fmt::join(overruled, ", ")));
  }
  config.validate();
}

Config with_vocabulary(Config config) {
  if (!config.init_from.empty()) adopt_architecture(open_to_fine_tune(config), config);
  task_kind(config);
  const bool needs_labels =
      task_kind(config).choose_head != use_vocabulary_head && !config.data.path.empty();
  if (config.model.vocab_size && !needs_labels) return config;
  if (config.data.path.empty()) refuse("set data.path, or model.vocab_size");
  const Corpus corpus = read_corpus(config);
  task_kind(config).choose_head(config, corpus);
  if (config.model.vocab_size) return config;
  const Tokenizer tokenizer = make_tokenizer(config, corpus);
  config.model.vocab_size = tokenizer.size();
  fit_context(config, corpus, tokenizer);
  return config;
}

ModelMetadata take_weights(const StoredModel& source, const Transformer& model) {
  const std::unique_ptr<Transformer> from = load_transformer(source);
  const int64_t context = from->config().context;
  ModelMetadata metadata = source.metadata;
  if (model.config().context < context) metadata.context = context;
  const ModelConfig &before = from->config(), &now = model.config();
  const auto kind_of_head = [](const ModelConfig& config) {
    return std::pair(config.labels.empty(), config.pooling == Pooling::kNone);
  };
  const bool same_head = kind_of_head(before) == kind_of_head(now);
  const std::vector<std::string> filled =
      same_head ? std::vector<std::string>() : take_unused_tensors(metadata, model);
  std::vector<std::string> fresh, unused;
  for (const Parameter& parameter : model.parameters().all()) {
    const ParameterSpec& spec = parameter.spec();
    const Parameter stored = from->parameters().find(spec.name);
    const bool by_class = spec.name.starts_with("head.output.") && before.labels != now.labels;
    if (stored && by_class && same_head && copy_shared_classes(stored, before, parameter, now))
      continue;
    if (!stored || by_class || (spec.name.starts_with("head.output.") && !same_head)) {
      if (!is_adapter(spec.name) && std::ranges::count(filled, spec.name) == 0)
        fresh.push_back(spec.name);
      continue;
    }
    const Shape& shape = stored.spec().shape;
    const bool by_position = shape[0] == context && spec.shape[0] == model.config().context;
    const bool by_token =
        shape[0] == from->config().vocab_size && spec.shape[0] == model.config().vocab_size;
    if (shape != spec.shape.with(0, by_position || by_token ? shape[0] : spec.shape[0])) {
      refuse("init_from: {} is {} there, but {} here", spec.name, shape, spec.shape);
    }
    const std::span<const float> known = stored.var().value().floats();
    const std::span<float> values = parameter.var().value().mutable_floats();
    const size_t shared = std::min(known.size(), values.size());
    std::copy_n(known.begin(), shared, values.begin());
    fill_with_mean_row(known, values.subspan(shared), shape.with(0, 1).elements());
    if (known.size() == shared) continue;
    const auto rest = std::make_shared<std::string>(bytes_of(known.subspan(shared)));
    metadata.later_positions.push_back(
        {spec.name, "F32", shape.with(0, shape[0] - spec.shape[0]), {rest, *rest}});
  }
  for (const Parameter& parameter : from->parameters().all()) {
    if (!model.parameters().find(parameter.spec().name)) unused.push_back(parameter.spec().name);
  }
  if (!fresh.empty())
    note("init_from lacks these, which start from their init: " + first_few(fresh));
  if (!unused.empty()) note("this model has no place for these of init_from: " + first_few(unused));
  return metadata;
}

}  // namespace tapeformer
