#include "train/models/loading.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/backend.h"
#include "core/check.h"
#include "train/config/config_file.h"
#include "train/config/config_value.h"
#include "train/formats/checkpoint.h"
#include "train/formats/generation_config.h"
#include "train/formats/hugging_face.h"
#include "train/formats/peft.h"
#include "train/io/files.h"
#include "train/io/libraries.h"
#include "train/io/progress.h"
#include "train/models/compute.h"
#include "train/models/factory.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

StoredModel open_checkpoint(const fs::path& file) {
  const auto reader = std::make_shared<CheckpointReader>(file);
  const CheckpointHeader& header = reader->header();
  note(fmt::format("loaded {}, from step {}", file.string(), header.state.step));
  StoredModel source{
      .config = header.config,
      .tokenizer = header.tokenizer,
      .read_weights = [reader](Transformer& model) { reader->read(model.parameters()); },
      .data_fingerprint = header.state.data_fingerprint,
      .metadata = header.metadata,
      .read_from = {fs::absolute(file)}};
  // Outside training, a model has its true context again.
  source.config.trained_context = header.config.example_length();
  int64_t& context = source.config.model.context;
  context = std::max(context, std::exchange(source.metadata.context, 0));
  source.metadata.later_positions.clear();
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

// What a caller wants of a model. One whose head we lack can give all but its answers.
enum class Wanted { kAnything, kAnswers };

// A model's folder. For one on the hub, its weights are fetched only on request. We fetch only what
// we can read, so no pickles, and no copies of the weights in other formats.
class ModelFolder {
 public:
  explicit ModelFolder(const fs::path& typed) : typed_(typed), path_(typed) {
    if (!is_remote()) return;
    std::vector<std::string> patterns = model_files();
    patterns.insert(patterns.end(), {"additional_chat_templates/*.jinja", "adapter_config.json",
                                     kPeftNotes, "sentence_*_config.json", "[0-9]*_*/config.json"});
    download(patterns);
    if (!fs::exists(path_ / "config.json") && !PeftAdapter::is_at(path_))
      refuse("{} has no config.json, so it is not a model in transformers' format", typed.string());
  }

  const fs::path& path() const { return path_; }
  bool is_remote() const { return is_on_hub(typed_); }
  void fetch_weights() {
    if (!is_remote()) return;
    download({"model.safetensors", "model.safetensors.index.json", "model*-of-*.safetensors",
              "adapter_model.safetensors", "[0-9]*_*/model.safetensors"});
    note(fmt::format("loaded {}, from {}", typed_.string(), path_.string()));
  }

 private:
  // Each download adds to the earlier ones, in case the model is revised between them.
  void download(const std::vector<std::string>& more) try {
    patterns_.insert(patterns_.end(), more.begin(), more.end());
    path_ = libraries().download_model(typed_.string().substr(kHubPrefix.size()), patterns_);
  } catch (const InputError& error) {
    refuse("{}: {}", typed_.string(), error.what());
  }

  fs::path typed_, path_;
  std::vector<std::string> patterns_;
};

// An adapter names its base as PEFT would load it: a folder, or else a model on the hub.
StoredModel open_adapter(ModelFolder& adapter, const NamePatterns& vouched) {
  const std::string name = PeftAdapter(adapter.path(), vouched).base();
  note(fmt::format("merging the adapter into its base, {}", name));
  if (fs::path(name).is_absolute() && !fs::is_directory(name))
    refuse("{}: its base, {}, is gone. Set base_model_name_or_path in adapter_config.json",
           adapter.path().string(), name);
  ModelFolder base(fs::is_directory(name) ? name : std::string(kHubPrefix) + name);
  if (base.is_remote() || adapter.is_remote())
    preview_hugging_face(base.path(), vouched, adapter.path());
  adapter.fetch_weights();
  base.fetch_weights();
  list_safetensors(adapter.path(), "adapter_model");  // which refuses a folder without them
  return open_hugging_face(base.path(), vouched, adapter.path());
}

StoredModel open_folder(ModelFolder folder, const NamePatterns& vouched, Wanted wanted) {
  if (PeftAdapter::is_at(folder.path())) return open_adapter(folder, vouched);
  if (folder.is_remote()) {
    const StoredModel preview = preview_hugging_face(folder.path(), vouched);
    if (wanted == Wanted::kAnswers) check_has_head(preview);
    if (fs::exists(folder.path() / kPeftSettings)) {
      const PeftAdapter checked(folder.path(), vouched);
    }
  }
  folder.fetch_weights();
  // An adapter that lies beside a config.json shows only by its weights.
  if (PeftAdapter::is_at(folder.path())) return open_adapter(folder, vouched);
  return open_hugging_face(folder.path(), vouched);
}

// Whether just the last two parts of a path are missing, as when ORG/NAME was typed for one.
bool looks_like_hub_name(const fs::path& path) {
  const fs::path owner = fs::absolute(path).parent_path();
  std::error_code ignored;
  return path.has_filename() && path.extension() != ".ckpt" && path.extension() != ".yaml" &&
         !fs::exists(owner, ignored) && fs::exists(owner.parent_path(), ignored);
}

StoredModel open_path(const fs::path& path, const NamePatterns& vouched, Wanted wanted) {
  if (path.empty()) refuse("the path of a model cannot be empty");
  if (is_on_hub(path)) return open_folder(ModelFolder(path), vouched, wanted);
  if (looks_like_hub_name(path)) {
    refuse("{} does not exist. For a model on Hugging Face's hub, write {}{}", path.string(),
           kHubPrefix, (path.parent_path().filename() / path.filename()).string());
  }
  if (!fs::is_directory(path)) return open_checkpoint(path);
  for (const char* name : {"best.ckpt", "last.ckpt", "previous.ckpt"}) {
    if (fs::exists(path / name)) return open_checkpoint(path / name);
  }
  if (fs::exists(path / "config.json") || PeftAdapter::is_at(path))
    return open_folder(ModelFolder(path), vouched, wanted);
  refuse("{} holds no model: it has no best.ckpt, last.ckpt or config.json", path.string());
}

// The overrides of a command, which may not change the model itself.
void check_overrides(const Settings& settings) {
  for (const Setting& setting : settings) {
    const std::string& key = setting.key;
    if (matches_any({"train.device", "train.threads", "train.precision", "train.ranked_queries",
                     "init_ignore", "data.encoding", "data.format", "data.include", "data.exclude",
                     "data.*_field"},
                    key))
      continue;
    refuse(
        "command line: a trained model takes only train.device, train.threads, train.precision, "
        "train.ranked_queries, init_ignore, data.encoding, data.format, data.include, data.exclude "
        "and the data's fields, not {}",
        key);
  }
}

// What a stored config says of the machine belongs to the one that trained the model.
StoredModel on_this_machine(StoredModel source) {
  const TrainConfig defaults;
  source.config.train.device = current_device();
  source.config.train.threads = defaults.threads;
  source.config.train.precision = defaults.precision;
  source.config.train.ranked_queries = defaults.ranked_queries;
  return source;
}

StoredModel open_with_overrides(const fs::path& path, const std::vector<std::string>& overrides,
                                Wanted wanted) {
  const Settings settings = parse_overrides(overrides);
  Config asked;
  apply_settings(settings, asked);
  check_overrides(settings);
  StoredModel source = on_this_machine(open_path(path, asked.init_ignore, wanted));
  apply_settings(settings, source.config);
  // Columns are read as in training. How the files were found and decoded then says nothing of
  // these.
  source.input = source.config.data;
  source.input.format = asked.data.format;
  source.input.encoding = asked.data.encoding;
  source.input.include = asked.data.include;
  source.input.exclude = asked.data.exclude;
  if (wanted == Wanted::kAnswers) check_has_head(source);
  return source;
}

}  // namespace

StoredModel open_model(const fs::path& path, const std::vector<std::string>& overrides) {
  return open_with_overrides(path, overrides, Wanted::kAnything);
}

StoredModel open_for_answers(const fs::path& path, const std::vector<std::string>& overrides) {
  return open_with_overrides(path, overrides, Wanted::kAnswers);
}

StoredModel open_to_fine_tune(const Config& config) {
  StoredModel source =
      on_this_machine(open_path(config.init_from.at(0), config.init_ignore, Wanted::kAnything));
  drop_missing_head(source);
  return source;
}

StoredModel open_model_of_key(const Config& config, const std::string& key,
                              const fs::path& path) try {
  if (path.empty()) refuse("it is not set. Name a run folder, a checkpoint or hf:ORG/NAME");
  StoredModel source = on_this_machine(open_path(path, config.init_ignore, Wanted::kAnswers));
  source.text_tokenizer();  // which refuses a model without one
  return source;
} catch (const InputError& error) {
  config.refuse_keys({"objective." + key}, fmt::format("objective.{}: {}", key, error.what()));
}

bool is_model(const fs::path& path) {
  if (is_on_hub(path) || fs::is_directory(path)) return true;
  if (looks_like_hub_name(path)) return !fs::exists(find_config(path));
  return CheckpointReader::recognises(path);
}

void save_model(const fs::path& file, const StoredModel& source, const Transformer& model) {
  check_free_for_a_model(file);
  RunState state;
  state.data_fingerprint = source.data_fingerprint;
  save_checkpoint(file, {source.config, source.tokenizer, state, source.metadata},
                  model.parameters());
}

void check_has_head(const StoredModel& source) {
  if (const std::string head = missing_head(source); !head.empty()) {
    refuse(
        "this model's head ({}) is not supported, so its answers cannot be given. It can still be "
        "fine-tuned with init_from, or give its hidden states to embed",
        head);
  }
}

std::shared_ptr<const Task> task_of(const StoredModel& source) {
  return make_task(source.config, source.text_tokenizer());
}

std::unique_ptr<Transformer> load_transformer(const StoredModel& source) {
  Config unfrozen = source.config;
  unfrozen.train.freeze.clear();
  auto model = make_model(unfrozen);
  source.read_weights(*model);
  // Speech has rules of its own, in tasks/transcriber.cpp.
  if (source.config.model.reads_text()) model->decoding_rules = decoding_rules_of(source.metadata);
  return model;
}

}  // namespace tapeformer
