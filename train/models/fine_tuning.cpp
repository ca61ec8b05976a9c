#include "train/models/fine_tuning.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "train/formats/hugging_face.h"
#include "train/io/progress.h"
#include "train/models/pooling_block.h"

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

bool have_one_kind_of_head(const ModelConfig& a, const ModelConfig& b) {
  return a.labels.empty() == b.labels.empty() &&
         (a.pooling == Pooling::kNone) == (b.pooling == Pooling::kNone);
}

// Copies the rows of a head's last layer for the classes that both models have.
void copy_shared_classes(const Parameter& from, const ModelConfig& before, const Parameter& to,
                         const ModelConfig& now) {
  std::map<std::string, int64_t> old_rows;
  for (int64_t row = 0; row < std::ssize(before.labels); ++row) old_rows[before.labels[row]] = row;
  const int64_t width = to.spec().shape.with(0, 1).elements();
  for (int64_t row = 0; row < std::ssize(now.labels); ++row) {
    const auto old = old_rows.find(now.labels[row]);
    if (old == old_rows.end()) continue;
    std::ranges::copy(from.var().value().floats().subspan(old->second * width, width),
                      to.var().value().mutable_floats().begin() + row * width);
  }
}

}  // namespace

// Every tagger has the class O, so that alone does not count.
bool has_new_head(const ModelConfig& before, const ModelConfig& now) {
  if (now.labels.empty()) return false;
  const std::set<std::string> known(before.labels.begin(), before.labels.end());
  return !have_one_kind_of_head(before, now) ||
         std::ranges::none_of(now.labels, [&](const std::string& label) {
           return label != "O" && known.contains(label);
         });
}

ModelMetadata take_weights(const StoredModel& source, const Transformer& model) {
  const std::unique_ptr<Transformer> from = load_transformer(source);
  const int64_t context = from->config().context;
  ModelMetadata metadata = source.metadata;
  if (model.config().context < context) metadata.context = context;
  const ModelConfig &before = from->config(), &now = model.config();
  const bool same_head = have_one_kind_of_head(before, now);
  const std::vector<std::string> filled =
      same_head ? std::vector<std::string>() : take_unused_tensors(metadata, model);
  std::vector<std::string> fresh, unused;
  for (const Parameter& parameter : model.parameters().all()) {
    const ParameterSpec& spec = parameter.spec();
    const Parameter stored = from->parameters().find(spec.name);
    const bool by_class = spec.name.starts_with("head.output.") && before.labels != now.labels;
    if (stored && by_class && !now.labels.empty() && !has_new_head(before, now)) {
      copy_shared_classes(stored, before, parameter, now);
      continue;
    }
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
  if (now.layers > before.layers) {
    const std::string block = wire_pooling_block(model);
    std::erase_if(fresh, [&](const std::string& name) { return name.starts_with(block); });
    note("the model gains a last block, which starts by averaging the tokens for the new head");
  }
  if (!fresh.empty())
    note("init_from lacks these, which start from their init: " + first_few(fresh));
  if (!unused.empty()) note("this model has no place for these of init_from: " + first_few(unused));
  return metadata;
}

}  // namespace tapeformer
