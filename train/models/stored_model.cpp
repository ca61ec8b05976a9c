#include "train/models/stored_model.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/formats/checkpoint.h"
#include "train/formats/hugging_face.h"
#include "train/io/files.h"
#include "train/io/progress.h"
#include "train/models/factory.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

ModelSource open_checkpoint(const fs::path& file) {
  const auto reader = std::make_shared<CheckpointReader>(file);
  return {.config = reader->header().config,
          .tokenizer = reader->header().tokenizer,
          .read_weights = [reader](Transformer& model) { reader->read(model.parameters()); },
          .data_fingerprint = reader->header().state.data_fingerprint};
}

ModelSource open_model(const fs::path& path) {
  if (!fs::is_directory(path)) return open_checkpoint(path);
  for (const char* name : {"best.ckpt", "last.ckpt", "previous.ckpt"}) {
    if (fs::exists(path / name)) return open_checkpoint(path / name);
  }
  if (fs::exists(path / "config.json")) return open_hugging_face(path);
  refuse("{} holds no model: it has no best.ckpt, last.ckpt or config.json", path.string());
}

}  // namespace

StoredModel::StoredModel(const fs::path& path, const std::vector<std::string>& overrides)
    : source_(open_model(path)) {
  Config& config = source_.config;
  const TrainConfig defaults;
  config.train.device = defaults.device;
  config.train.threads = defaults.threads;
  config.train.precision = defaults.precision;
  const Settings settings = parse_overrides(overrides);
  apply_settings(settings, config);
  for (const Setting& setting : settings) {
    const std::string& key = setting.key;
    if (key == "train.device" || key == "train.threads" || key == "train.precision" ||
        key == "data.encoding")
      continue;
    refuse(
        "command line: a trained model takes only train.device, train.threads, "
        "train.precision and data.encoding, not {}",
        key);
  }
}

bool StoredModel::is_at(const fs::path& path) {
  return fs::is_directory(path) || CheckpointReader::recognises(path);
}

void save_model(const fs::path& file, const ModelSource& source, const Transformer& model) {
  check_replaceable(file, kCheckpointMagic, "a checkpoint");
  save_checkpoint(file,
                  {source.config, source.tokenizer, {.data_fingerprint = source.data_fingerprint}},
                  model.parameters());
}

const Tokenizer& tokenizer_of(const ModelSource& source) {
  if (!source.tokenizer) {
    refuse(
        "this model works from ids only, as in 'logits --ids', since it has no tokenizer that can "
        "be used: {}",
        source.why_no_tokenizer);
  }
  return *source.tokenizer;
}

std::unique_ptr<Transformer> StoredModel::load() const {
  prepare_device(config());
  Config unfrozen = config();
  unfrozen.train.freeze.clear();
  auto model = make_model(unfrozen);
  source_.read_weights(*model);
  return model;
}

void adopt_architecture(const Config& source, Config& config) {
  const Config asked = config;
  config.model = source.model;
  config.model.dropout = asked.model.dropout;
  if (asked.model.block != ModelConfig().block) config.model.block = asked.model.block;
  config.data.tokenizer = source.data.tokenizer;
  config.data.vocab_size = source.data.vocab_size;
  if (!config.objective.kind) config.objective.kind = source.objective.kind;
  if (asked.origins.contains("model.context")) config.model.context = asked.model.context;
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

void copy_weights(const Parameters& from, const Parameters& to) {
  std::vector<std::string> fresh, unused;
  for (const Parameter& parameter : to.all()) {
    const ParameterSpec& spec = parameter.spec();
    const Parameter stored = from.find(spec.name);
    if (!stored) {
      fresh.push_back(spec.name);
      continue;
    }
    if (stored.spec().shape.with(0, 1) != spec.shape.with(0, 1)) {
      refuse("init_from: {} is {} there, but {} here", spec.name, stored.spec().shape, spec.shape);
    }
    const std::span<const float> source = stored.var().value().floats();
    const std::span<float> target = parameter.var().value().mutable_floats();
    std::copy_n(source.begin(), std::min(source.size(), target.size()), target.begin());
  }
  for (const Parameter& parameter : from.all()) {
    if (!to.find(parameter.spec().name)) unused.push_back(parameter.spec().name);
  }
  if (!fresh.empty())
    note("init_from lacks these, which start from their init: " + first_few(fresh));
  if (!unused.empty()) note("this model has no place for these of init_from: " + first_few(unused));
}

}  // namespace tapeformer
