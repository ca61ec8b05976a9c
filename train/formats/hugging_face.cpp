#include "train/formats/hugging_face.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/backend.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/formats/conversion.h"
#include "train/formats/safetensors.h"
#include "train/io/files.h"
#include "train/tasks/task.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;
using StoredTensors = std::map<std::string, StoredTensor>;

constexpr int64_t kLargestConfig = 1 << 20;

Shape stored_shape(const TensorLink& link) { return link.form.shape(link.shape); }

// A bare base model leaves out the first part of each name, and old files say gamma and beta.
const StoredTensor* find_tensor(const StoredTensors& tensors, const std::string& name) {
  const std::string layer = name.substr(0, name.rfind('.') + 1);
  for (const std::string& spelling : {name, layer + (name.ends_with(".bias") ? "beta" : "gamma")}) {
    for (const std::string& candidate : {spelling, spelling.substr(spelling.find('.') + 1)}) {
      if (const auto found = tensors.find(candidate); found != tensors.end()) return &found->second;
    }
  }
  return nullptr;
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

const Architecture& architecture_of(const Json& json) {
  std::vector<std::string> known;
  for (const Architecture& architecture : architectures()) {
    if (member(json, "model_type") == architecture.model_type) return architecture;
    known.emplace_back(architecture.model_type);
  }
  refuse("model_type: {} is not supported. These are: {}", member(json, "model_type").dump(),
         fmt::join(known, ", "));
}

// Passing it through YAML holds each value to its key's range.
Config config_of(const Json& json, const fs::path& file) {
  Config config;
  try {
    Settings settings = parse_settings(
        to_yaml({.model = read_model_config(architecture_of(json), json)}), "its settings", {});
    for (const auto& entry : member(json, kObjectiveKey).items()) {
      settings.push_back({"objective." + entry.key(), {{entry.value().get<std::string>()}}});
    }
    for (Setting& setting : settings) setting.origin = "as a config here";
    apply_settings(settings, config);
    config.origins.clear();
    task_kind(config);
  } catch (const std::exception& error) {
    refuse("{}: {}", file.string(), error.what());
  }
  return config;
}

// transformers keeps a stored head that differs from the embedding, whatever the config says.
bool has_own_head(const Architecture& architecture, const Transformer& model, const Json& json,
                  const StoredTensors& tensors, const fs::path& folder) {
  const auto head = tensors.find("lm_head.weight");
  if (head == tensors.end()) return false;
  const std::vector<TensorLink> links = link_tensors(architecture, model, json);
  const auto table = std::ranges::find_if(links, [](const TensorLink& link) {
    return link.parameter.spec().name == "embedding.weight";
  });
  return !std::ranges::equal(head->second.read().floats(),
                             tensor_for(*table, tensors, folder).read().floats());
}

void read_tokenizer(const fs::path& folder, ModelSource& source) {
  Config& config = source.config;
  try {
    const Tokenizer tokenizer = Tokenizer::from_file(folder / "tokenizer.json");
    if (tokenizer.size() > *config.model.vocab_size) {
      refuse("its tokenizer has {} tokens, for {} rows", tokenizer.size(),
             *config.model.vocab_size);
    }
    source.tokenizer = tokenizer;
    config.data.tokenizer = fs::absolute(folder / "tokenizer.json");
    const bool translates = config.model.family == Family::kEncoderDecoder &&
                            SpecialTokens(tokenizer).sentinels.empty();
    if (translates && !config.objective.kind) config.objective.kind = "pairs";
  } catch (const InputError& error) {
    source.why_no_tokenizer = error.what();
  }
}

void write_tokenizer(const fs::path& folder, const Tokenizer& tokenizer, int64_t context) {
  // Any other class would rebuild the pipeline from the vocabulary, and lose characters.
  Json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                   {"model_max_length", context},
                   {"clean_up_tokenization_spaces", false}};
  const SpecialTokens special(tokenizer);
  for (const auto& [key, id] : {std::pair("eos_token", special.end),
                                {"pad_token", special.start},
                                {"mask_token", special.mask}}) {
    if (id != SpecialTokens::kAbsent) settings[key] = tokenizer.bytes_of(id);
  }
  write_file(folder / "tokenizer.json", tokenizer.json());
  write_file(folder / "tokenizer_config.json", settings.dump(2) + "\n");
}

}  // namespace

ModelSource open_hugging_face(const fs::path& folder) {
  const fs::path file = folder / "config.json";
  const Json json = parse_json(read_file(file, kLargestConfig), file.string());
  ModelSource source{config_of(json, file)};
  ModelConfig& config = source.config.model;
  const Architecture& architecture = architecture_of(json);
  const StoredTensors tensors = list_safetensors(folder);
  if (config.tie_embeddings)
    config.tie_embeddings = !has_own_head(architecture, Transformer(config), json, tensors, folder);

  const Transformer stored(config);
  std::vector<StoredTensor> in_order;
  for (const TensorLink& link : link_tensors(architecture, stored, json))
    in_order.push_back(tensor_for(link, tensors, folder));
  read_tokenizer(folder, source);
  if (source.tokenizer) config.vocab_size = source.tokenizer->size();

  source.read_weights = [&architecture, json, in_order](Transformer& model) {
    model.parameters().allocate();
    auto tensor = in_order.begin();
    for (const TensorLink& link : link_tensors(architecture, model, json)) {
      const Var values = link.form.read(Var(tensor++->read()));
      std::copy_n(values.value().floats().begin(), link.shape.elements(),
                  link.values().mutable_floats().begin());
    }
    backend().pool.release_free_blocks();
  };
  return source;
}

void write_hugging_face(const fs::path& folder, const Match& match, const Transformer& model,
                        const ModelSource& source, NumberFormat format) {
  const ModelConfig& config = model.config();
  std::vector<LazyTensor> tensors;
  for (const TensorLink& link : link_tensors(*match.architecture, model, match.json)) {
    tensors.push_back({link.hugging_face, stored_shape(link),
                       [link] { return link.form.write(Var(link.values())).value(); }});
  }
  if (const auto fixed = match.architecture->fixed_tensors)
    std::ranges::move(fixed(config), std::back_inserter(tensors));
  write_safetensors(folder / "model.safetensors", tensors, format);

  // Left out, the token ids would default to those of the type's published model.
  Json json = match.json;
  json.update(
      {{"bos_token_id", nullptr},
       {"eos_token_id", nullptr},
       {"pad_token_id", nullptr},
       {"dtype", std::array{"float32", "float16", "bfloat16"}.at(static_cast<size_t>(format))},
       {kObjectiveKey,
        {{"kind", task_kind(source.config).name},
         {"mask_rate", value_of(source.config, "objective.mask_rate")},
         {"mean_span", value_of(source.config, "objective.mean_span")}}}});
  if (config.family == Family::kEncoderDecoder)
    json["decoder_start_token_id"] = json["pad_token_id"] = 0;
  if (source.tokenizer) {
    const SpecialTokens special(*source.tokenizer);
    if (special.end != SpecialTokens::kAbsent) json["eos_token_id"] = special.end;
    if (special.start != SpecialTokens::kAbsent) json["pad_token_id"] = special.start;
    if (config.family == Family::kEncoderDecoder)
      json["decoder_start_token_id"] = json["pad_token_id"];
    write_tokenizer(folder, *source.tokenizer, config.context);
  }
  write_file(folder / "config.json", json.dump(2) + "\n");
}

}  // namespace tapeformer
