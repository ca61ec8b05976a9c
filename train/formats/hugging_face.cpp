#include "train/formats/hugging_face.h"

#include <algorithm>
#include <cmath>

#include "core/backend.h"
#include "train/formats/conversion.h"
#include "train/formats/generation_config.h"
#include "train/formats/hugging_face_files.h"
#include "train/formats/hugging_face_settings.h"
#include "train/formats/modeling/own_type.h"
#include "train/formats/peft.h"
#include "train/formats/safetensors.h"
#include "train/formats/sentence_transformers.h"
#include "train/formats/tokenizer_config.h"
#include "train/formats/unused_tensors.h"
#include "train/io/files.h"
#include "train/io/progress.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;
using StoredTensors = std::map<std::string, StoredTensor>;

Shape stored_shape(const TensorLink& link) { return link.form.shape(link.shape); }

// A bare base model leaves out the first part of each name, and old files say gamma and beta.
const StoredTensor* find_tensor(const StoredTensors& tensors, const std::string& name) {
  const std::string layer = name.substr(0, name.rfind('.') + 1);
  for (const std::string& spelling : {name, layer + (name.ends_with(".bias") ? "beta" : "gamma")}) {
    for (const std::string& candidate : {spelling, spelling.substr(spelling.find('.') + 1)}) {
      if (const auto found = tensors.find(candidate); found != tensors.end()) return &found->second;
    }
  }
  // Of the three names of an encoder-decoder's one table, a file may have kept any.
  if (name != "model.shared.weight") return nullptr;
  const StoredTensor* table = find_tensor(tensors, "model.decoder.embed_tokens.weight");
  return table != nullptr ? table : find_tensor(tensors, "model.encoder.embed_tokens.weight");
}

const StoredTensor& tensor_for(const TensorLink& link, const StoredTensors& tensors,
                               const fs::path& folder) {
  const StoredTensor* tensor = find_tensor(tensors, link.hugging_face);
  if (tensor == nullptr) refuse("{} lacks the tensor {}", folder.string(), link.hugging_face);
  if (tensor->shape != stored_shape(link) || tensor->bytes < 2 * tensor->shape.elements()) {
    refuse("{}: the tensor {} is {} in {} bytes, but config.json makes it {}",
           tensor->file.string(), tensor->name, tensor->shape, tensor->bytes, stored_shape(link));
  }
  return *tensor;
}

// transformers keeps a stored head that differs from the embedding, whatever the config says. So do
// we, if the architecture has such a form.
bool has_own_head(const Architecture& architecture, const Transformer& model, const Json& json,
                  const StoredTensors& tensors, const fs::path& folder) {
  const auto head = tensors.find("lm_head.weight");
  ModelConfig untied = model.config();
  untied.tie_embeddings = false;
  if (head == tensors.end() || !match(architecture, untied).obstacles.empty()) return false;
  const std::vector<TensorLink> links = link_tensors(architecture, model, json);
  const auto table = std::ranges::find_if(links, [](const TensorLink& link) {
    return link.parameter.spec().name == "embedding.weight";
  });
  return !same_values(head->second, tensor_for(*table, tensors, folder));
}

void read_tokenizer(const fs::path& folder, StoredModel& source) {
  Config& config = source.config;
  try {
    const int64_t rows = *config.model.vocab_size;
    const Tokenizer tokenizer = without_special_tokens_past(
        configured(Tokenizer::from_file(folder), source.metadata, rows), rows);
    if (tokenizer.size() > rows)
      refuse("its tokenizer has {} tokens, for {} rows", tokenizer.size(), rows);
    source.tokenizer = with_declared_roles(tokenizer, source.metadata);
    source.metadata.files.erase("tokenizer.json");
    config.data.tokenizer = fs::absolute(tokenizer_file_in(folder));
    // The published T5s keep their sentinels, but went on to learn to answer prompts.
    const bool translates = config.model.family == Family::kEncoderDecoder &&
                            config.model.reads_text() &&
                            (tokenizer.is_foreign() || SpecialTokens(tokenizer).sentinels.empty());
    if (translates && !config.objective.kind) config.objective.kind = "pairs";
  } catch (const InputError& error) {
    source.why_no_tokenizer = error.what();
  }
}

// Our tasks start a decoder with a special token, so no other can stand in that role.
void check_decoder_start(const fs::path& folder, const StoredModel& source) {
  constexpr const char* kKey = "decoder_start_token_id";
  if (!source.tokenizer || source.config.model.family != Family::kEncoderDecoder) return;
  KnownKeys keys(source.metadata.generation_config(), folder, source.config.init_ignore);
  if (!keys.use(kKey).is_null() && keys.use(kKey) != SpecialTokens(*source.tokenizer).start)
    keys.unsupported(kKey, "It must be a special token");
}

bool is_pooler(const RawTensor& tensor) { return tensor.name.find("pooler.") != std::string::npos; }

bool lacks_its_head(const Architecture& architecture, const ModelConfig& config, const Json& json,
                    const StoredTensors& tensors) {
  const Transformer model(config);
  return std::ranges::none_of(link_tensors(architecture, model, json), [&](const TensorLink& link) {
    return link.parameter.spec().name.starts_with("head.") && tensors.contains(link.hugging_face);
  });
}

// By the head, unless the file names one. An encoder with no head that we know gives its mean
// state.
void choose_objective(const Architecture& architecture, const Json& json,
                      const StoredTensors& tensors, const fs::path& file, Config& config) try {
  ModelConfig& model = config.model;
  if (model.predicts_tokens() && model.family == Family::kEncoder &&
      &architecture != &own_architecture() && lacks_its_head(architecture, model, json, tensors))
    model.pooling = Pooling::kMean;
  if (!model.predicts_tokens())
    config.objective.kind = model.is_embedder()               ? "contrastive"
                            : model.pooling == Pooling::kNone ? "tag"
                                                              : "classify";
  // transformers keeps our key when it gives one of our exports another head.
  if (model.predicts_tokens() && task_kind(config).choose_head != use_vocabulary_head)
    config.objective.kind.reset();
  task_kind(config);
} catch (const InputError& error) {
  refuse("{}: {}", file.string(), error.what());
}

// Null if config.json names none.
const Architecture* stock_architecture(const Json& json) {
  const auto found = std::ranges::find_if(architectures(), [&](const Architecture& each) {
    return member(json, "model_type") == each.model_type;
  });
  return found != architectures().end() ? &*found : nullptr;
}

// All that a folder says without its weights or its tokenizer.json.
struct FolderSettings {
  StoredModel source;
  Json json;  // config.json
  std::shared_ptr<const PeftAdapter> adapter;
};

FolderSettings read_all_but_weights(const fs::path& folder, const NamePatterns& vouched,
                                    const fs::path& adapter_folder) {
  ModelMetadata metadata = read_metadata(folder, model_files());
  Json json = metadata.json("config.json");
  std::shared_ptr<const PeftAdapter> adapter;
  if (!adapter_folder.empty()) {
    adapter = std::make_shared<PeftAdapter>(adapter_folder, vouched);
    adapter->adapt_config(json);
    for (auto& [name, contents] : read_metadata(adapter_folder, model_files()).files) {
      if (name != "config.json") metadata.files[name] = contents;
    }
    if (fs::exists(adapter_folder / "tokenizer_config.json") &&
        !fs::exists(adapter_folder / "chat_template.jinja"))
      metadata.files.erase("chat_template.jinja");
  }
  StoredModel source{read_folder_settings(folder, json, metadata, vouched)};
  source.metadata = std::move(metadata);
  source.stored_vocabulary = source.config.model.vocab_size;
  source.read_from = {fs::absolute(folder)};
  if (adapter) source.read_from.push_back(fs::absolute(adapter_folder));
  read_embedder(adapter && fs::exists(adapter_folder / "modules.json") ? adapter_folder : folder,
                source);
  return {std::move(source), std::move(json), adapter};
}

}  // namespace

StoredModel preview_hugging_face(const fs::path& folder, const NamePatterns& vouched,
                                 const fs::path& adapter_folder) {
  return read_all_but_weights(folder, vouched, adapter_folder).source;
}

StoredModel open_hugging_face(const fs::path& folder, const NamePatterns& vouched,
                              const fs::path& adapter_folder) {
  FolderSettings settings = read_all_but_weights(folder, vouched, adapter_folder);
  StoredModel& source = settings.source;
  const Json& json = settings.json;
  const std::shared_ptr<const PeftAdapter>& adapter = settings.adapter;
  const fs::path file = folder / "config.json";
  ModelConfig& config = source.config.model;
  const Architecture& architecture = architecture_of(json, file);
  StoredTensors tensors = list_safetensors(folder);
  const bool is_own_type = &architecture == &own_architecture();
  if (is_own_type) {
    check_modeling_file(folder, json, vouched);
    std::erase_if(tensors, [](const auto& entry) { return is_modeling_constant(entry.first); });
  }
  if (adapter) adapter->adapt_tensors(tensors);
  // A model with a head that we lack has no matrix for a head of tokens.
  const bool lacks_head = has_foreign_head(architecture, model_class_in(json));
  config.tie_embeddings |= lacks_head && !tensors.contains("lm_head.weight");
  choose_objective(architecture, json, tensors, file, source.config);
  // A bare encoder-decoder has no bias on its logits, which transformers then takes to be zero.
  if (!is_own_type && config.family == Family::kEncoderDecoder &&
      !tensors.contains("final_logits_bias"))
    config.head_bias = false;
  if (!config.predicts_tokens() && !source.config.trained_context)
    source.config.trained_context = declared_max_length(source.metadata, config.context);
  if (config.tie_embeddings && config.predicts_tokens())
    config.tie_embeddings = !has_own_head(architecture, Transformer(config), json, tensors, folder);

  const Transformer stored(config);
  const std::vector<TensorLink> links = link_tensors(architecture, stored, json);
  std::vector<StoredTensor> in_order;
  in_order.reserve(links.size());
  for (const TensorLink& link : links) in_order.push_back(tensor_for(link, tensors, folder));
  if (adapter) adapter->check_targets(config, in_order);
  source.metadata.unused_tensors =
      unused_tensors(architecture, config, links, in_order, tensors, lacks_head, vouched);
  read_tokenizer(adapter && fs::exists(adapter_folder / "tokenizer.json") ? adapter_folder : folder,
                 source);
  check_decoder_start(folder, source);
  if (source.tokenizer && config.input() == InputKind::kAudio) {
    std::string& language = source.config.objective.language;
    language = declared_language(source.metadata, *source.tokenizer).value_or(language);
  }
  if (adapter)
    source.stored_vocabulary.reset();  // it is no longer the folder that it was read from
  // A block of our own type may compute with the size of the vocabulary.
  if (source.tokenizer && !is_own_type) config.vocab_size = source.tokenizer->size();

  source.read_weights = [&architecture, json, in_order, adapter](Transformer& model) {
    model.parameters().allocate();
    auto tensor = in_order.begin();
    for (const TensorLink& link : link_tensors(architecture, model, json)) {
      const auto adapted = [&](const Var& x) {
        return adapter ? adapter->adapted(link.hugging_face, x) : x;
      };
      const Var given(tensor++->read());
      const Var values = link.form.reorders_outputs ? link.form.read(adapted(given))
                                                    : adapted(link.form.read(given));
      std::copy_n(values.value().floats().begin(), link.shape.elements(),
                  link.values().mutable_floats().begin());
    }
    backend().pool.release_free_blocks();
  };
  return std::move(source);
}

std::string missing_head(const StoredModel& source) {
  const Config& config = source.config;
  const ModelMetadata& metadata = source.metadata;
  if (!config.init_from.empty() || !config.model.labels.empty() ||
      !metadata.files.contains("config.json") || metadata.files.contains("modules.json") ||
      matches_any(config.init_ignore, "architectures"))
    return "";
  const Json json = metadata.json("config.json");
  if (std::string name = model_class_in(json); !name.empty())
    return has_foreign_head(architecture_of(json, "config.json"), name) ? name : "";
  // Where no class is named, only the tensors tell of a head.
  const auto head = std::ranges::find_if_not(metadata.unused_tensors, is_pooler);
  return config.model.is_embedder() && head != metadata.unused_tensors.end() ? head->name : "";
}

void drop_missing_head(StoredModel& source) {
  const std::string head = missing_head(source);
  if (head.empty()) return;
  note(fmt::format("the head of init_from ({}) is not supported, so it is dropped", head));
  std::erase_if(source.metadata.unused_tensors, std::not_fn(is_pooler));
}

std::optional<Pooling> declared_pooling(const ModelMetadata& metadata) {
  Json json = metadata.json("config.json");
  const Architecture* architecture = stock_architecture(json);
  if (architecture == nullptr) return std::nullopt;
  json["architectures"] = {"ForSequenceClassification"};
  json["num_labels"] = 2;
  const ModelConfig classifier = read_model_config(*architecture, json);
  return classifier.has_pooler() ? std::optional(classifier.pooling) : std::nullopt;
}

void write_hugging_face(const fs::path& folder, const ArchitectureMatch& match,
                        const Transformer& model, const StoredModel& source,
                        std::optional<NumberFormat> format) {
  const std::map<std::string, std::string> files = files_beside_weights(match, source, format);
  std::vector<RawTensor> unused;
  if (came_as(*match.architecture, source)) unused = source.metadata.unused_tensors;
  const bool is_bare = match.architecture->is_stored_bare && model.config().predicts_tokens() &&
                       model.config().tie_embeddings && unused.empty();
  std::vector<LazyTensor> tensors;
  for (const TensorLink& link :
       link_tensors(*match.architecture, model, Json::parse(files.at("config.json")))) {
    const std::string& name = link.hugging_face;
    tensors.push_back({name.substr(is_bare ? name.find('.') + 1 : 0), stored_shape(link),
                       [link] { return link.form.write(Var(link.values())).value(); }});
  }
  if (const auto fixed = match.architecture->fixed_tensors)
    std::ranges::move(fixed(model.config()), std::back_inserter(tensors));
  write_safetensors(folder / "model.safetensors", tensors, format.value_or(NumberFormat::kF32),
                    unused);
  write_files(folder, files);
}

std::vector<std::string> take_unused_tensors(ModelMetadata& metadata, const Transformer& model) {
  const Json json = metadata.json("config.json");
  const Architecture* architecture = stock_architecture(json);
  if (architecture == nullptr) return {};
  std::vector<std::string> filled;
  std::vector<RawTensor> kept;
  const TensorNames names = architecture->tensors(model.config(), json);
  for (RawTensor& tensor : metadata.unused_tensors) {
    const auto name = std::ranges::find_if(names, [&](const TensorName& each) {
      return ("." + each.hugging_face).ends_with("." + tensor.name);
    });
    const Parameter place = name != names.end() ? model.parameters().find(name->ours) : Parameter();
    if (place && place.spec().shape == tensor.shape && !name->ours.starts_with("head.output")) {
      std::ranges::copy(values_of(tensor).floats(), place.var().value().mutable_floats().begin());
      filled.push_back(name->ours);
    } else if (const size_t at = tensor.name.find("pooler.");
               at != std::string::npos && model.config().is_embedder()) {
      kept.push_back(tensor);
      kept.back().name.erase(0, at);  // a bare model has one, under this name
    }
  }
  metadata.unused_tensors = kept;
  return filled;
}

}  // namespace tapeformer
