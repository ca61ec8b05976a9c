#include "train/models/stored_model.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/backend.h"
#include "core/check.h"
#include "train/config/config_file.h"
#include "train/config/config_value.h"
#include "train/formats/checkpoint.h"
#include "train/formats/hugging_face.h"
#include "train/formats/peft.h"
#include "train/io/files.h"
#include "train/io/libraries.h"
#include "train/io/progress.h"
#include "train/models/factory.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

ModelSource open_checkpoint(const fs::path& file) {
  const auto reader = std::make_shared<CheckpointReader>(file);
  const CheckpointHeader& header = reader->header();
  note(fmt::format("loaded {}, from step {}", file.string(), header.state.step));
  ModelSource source{
      .config = header.config,
      .tokenizer = header.tokenizer,
      .read_weights = [reader](Transformer& model) { reader->read(model.parameters()); },
      .data_fingerprint = header.state.data_fingerprint,
      .description = header.description,
      .training_context = header.config.model.context};
  // Outside training, a model has its true context again.
  int64_t& context = source.config.model.context;
  context = std::max(context, std::exchange(source.description.context, 0));
  source.description.later_positions.clear();
  if (header.config.lora.rank == 0) return source;
  source.load_with_adapters = [reader, config = source.config] {
    std::unique_ptr<Transformer> model = make_model(config);
    reader->read(model->parameters());
    return model;
  };
  source.lora = std::exchange(source.config.lora, {});
  source.read_weights = [load = source.load_with_adapters,
                         scale = source.lora.scale()](Transformer& model) {
    merge_adapters(*load(), scale, model);
    backend().pool.release_free_blocks();
  };
  return source;
}

bool is_on_hub(const fs::path& path) { return path.native().starts_with(kHubPrefix); }

// Only what we can read, so no pickles, and no copies of the weights in other formats.
fs::path download(const std::string& typed) {
  std::vector<std::string> patterns = model_files();
  patterns.insert(
      patterns.end(),
      {"model.safetensors", "model.safetensors.index.json", "model*-of-*.safetensors",
       "additional_chat_templates/*.jinja", "adapter_config.json", "adapter_model.safetensors",
       kPeftNotes, "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json",
       "[0-9]*_*/config.json", "[0-9]*_*/model.safetensors"});
  fs::path folder;
  try {
    folder = libraries().download_model(typed.substr(kHubPrefix.size()), patterns);
  } catch (const InputError& error) {
    refuse("{}: {}", typed, error.what());
  }
  if (!fs::exists(folder / "config.json") && !PeftAdapter::is_at(folder))
    refuse("{} has no config.json, so it is not a model in transformers' format", typed);
  note(fmt::format("loaded {}, from {}", typed, folder.string()));
  return folder;
}

// An adapter names its base as PEFT would load it: a folder, or else a model on the hub.
ModelSource open_folder(const fs::path& folder) {
  if (!PeftAdapter::is_at(folder)) return open_hugging_face(folder);
  const std::string base = PeftAdapter(folder).base();
  note(fmt::format("merging the adapter into its base, {}", base));
  if (fs::path(base).is_absolute() && !fs::is_directory(base))
    refuse("{}: its base, {}, is gone. Set base_model_name_or_path in adapter_config.json",
           folder.string(), base);
  return open_hugging_face(
      fs::is_directory(base) ? fs::path(base) : download(std::string(kHubPrefix) + base), folder);
}

// Whether just the last two parts of a path are missing, as when ORG/NAME was typed for one.
bool looks_like_hub_name(const fs::path& path) {
  const fs::path owner = fs::absolute(path).parent_path();
  std::error_code ignored;
  return path.has_filename() && path.extension() != ".ckpt" && path.extension() != ".yaml" &&
         !fs::exists(owner, ignored) && fs::exists(owner.parent_path(), ignored);
}

ModelSource open_model(const fs::path& path) {
  if (path.empty()) refuse("the path of a model cannot be empty");
  if (is_on_hub(path)) return open_folder(download(path));
  if (looks_like_hub_name(path)) {
    refuse("{} does not exist. For a model on Hugging Face's hub, write {}{}", path.string(),
           kHubPrefix, (path.parent_path().filename() / path.filename()).string());
  }
  if (!fs::is_directory(path)) return open_checkpoint(path);
  for (const char* name : {"best.ckpt", "last.ckpt", "previous.ckpt"}) {
    if (fs::exists(path / name)) return open_checkpoint(path / name);
  }
  if (fs::exists(path / "config.json") || PeftAdapter::is_at(path)) return open_folder(path);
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
        key == "data.encoding" || key == "data.format" || key.ends_with("_field"))
      continue;
    refuse(
        "command line: a trained model takes only train.device, train.threads, "
        "train.precision, data.encoding, data.format and the data's fields, not {}",
        key);
  }
}

bool StoredModel::is_at(const fs::path& path) {
  if (is_on_hub(path) || fs::is_directory(path)) return true;
  if (looks_like_hub_name(path)) return !fs::exists(find_config(path));
  return CheckpointReader::recognises(path);
}

void save_model(const fs::path& file, const ModelSource& source, const Transformer& model) {
  check_replaceable(file, CheckpointReader::recognises(file), "a checkpoint");
  save_checkpoint(file,
                  {source.config,
                   source.tokenizer,
                   {.data_fingerprint = source.data_fingerprint},
                   source.description},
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

std::unique_ptr<Transformer> load_model(const ModelSource& source) {
  prepare_device(source.config);
  Config unfrozen = source.config;
  unfrozen.train.freeze.clear();
  auto model = make_model(unfrozen);
  source.read_weights(*model);
  return model;
}

}  // namespace tapeformer
