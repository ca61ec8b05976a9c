#include "train/formats/gguf.h"

#include <algorithm>
#include <map>

#include "train/config/config_keys.h"
#include "train/formats/gguf_vocabulary.h"
#include "train/formats/hugging_face_files.h"

namespace tapeformer {
namespace {

constexpr int64_t kAlignment = 32;
constexpr int64_t kMostLayers = 512, kMostExperts = 512;

// ---- Where the file's model is larger than ours, though it computes the same

// How the file lays out local and global layers.
struct LayerPlan {
  int64_t window;  // of the local ones, or 0
  int64_t period;  // every so many layers, one is global
  // The index of each of our layers. Any others have weights of zero, and add nothing to the
  // stream.
  std::vector<int64_t> places;
  int64_t layers = 0;
};

LayerPlan plan_layers(const GgufForm& form, const ModelConfig& model, GgufReader reader) {
  constexpr int64_t kGemmaPeriod = 6;
  LayerPlan plan{std::ranges::max(model.window), window_period(model)};
  if (plan.period == 0) plan.period = kGemmaPeriod;
  // Ollama has that period whatever the file says, and sees one token more than its window.
  if (reader == GgufReader::kOllama && plan.window > 0) plan = {plan.window - 1, kGemmaPeriod};
  for (; std::ssize(plan.places) < model.layers; ++plan.layers) {
    const bool is_global = plan.layers % plan.period == plan.period - 1;
    if (is_global == (model.window[plan.places.size()] == 0)) plan.places.push_back(plan.layers);
  }
  // At these depths the readers take it for a published Gemma, and scale RoPE or attention as that.
  if (form.has_windows && (plan.layers == 34 || plan.layers == 48 || plan.layers == 62))
    ++plan.layers;
  return plan;
}

// llama.cpp aborts if it runs out of learned positions. It rounds a context up to a multiple of
// 256, and gives an embedder any text that fits in one batch.
int64_t stored_context(const ModelConfig& model) {
  constexpr int64_t kStep = 256, kBatch = 2048;
  if (model.positions != Positions::kLearned) return model.context;
  return std::max((model.context + kStep - 1) / kStep * kStep, model.is_embedder() ? kBatch : 0);
}

// ---- Keys

void describe_sizes(GgufKeys& keys, const GgufForm& form, const ModelConfig& model,
                    int64_t vocabulary, int64_t layers) {
  const Heads heads = model.head_layout();
  const std::string prefix = form.name + std::string(".");
  keys.text("general.architecture", form.name);
  for (const auto& [key, value] : {std::pair("vocab_size", vocabulary),
                                   {"context_length", stored_context(model)},
                                   {"embedding_length", model.width},
                                   {"feed_forward_length", model.inner_width()},
                                   {"block_count", layers},
                                   {"attention.head_count", heads.queries},
                                   {"attention.head_count_kv", heads.keys},
                                   {"attention.key_length", heads.size},
                                   {"attention.value_length", heads.size}}) {
    keys.count(prefix + key, value);
  }
  keys.real(prefix + (model.norm == NormKind::kRmsNorm ? "attention.layer_norm_rms_epsilon"
                                                       : "attention.layer_norm_epsilon"),
            model.norm_eps);
  if (model.experts == 1) return;
  keys.count(prefix + "expert_count", model.experts);
  keys.count(prefix + "expert_used_count", model.experts_per_token());
  keys.count(prefix + "expert_feed_forward_length", model.inner_width());
}

void describe_rope_and_windows(GgufKeys& keys, const GgufForm& form, const ModelConfig& model,
                               const LayerPlan& plan) {
  const std::string prefix = form.name + std::string(".");
  // If there are layers of only one kind, these are of that kind.
  const auto global = std::ranges::min_element(model.window) - model.window.begin();
  const auto local = std::ranges::max_element(model.window) - model.window.begin();
  keys.real(prefix + "rope.freq_base", model.rope_base[global]);
  if (!form.has_windows) return;
  keys.real(prefix + "rope.local.freq_base", model.rope_base[local]);  // Ollama's name for it
  if (plan.window == 0) return;
  keys.real(prefix + "rope.freq_base_swa", model.rope_base[local]);
  keys.count(prefix + "attention.sliding_window", plan.window);
  keys.count(prefix + "attention.sliding_window_pattern", plan.period);
}

void describe_pooling(GgufKeys& keys, const GgufForm& form, const ModelConfig& model) {
  const std::string prefix = form.name + std::string(".");
  const std::map<Pooling, int64_t> numbers = {
      {Pooling::kMean, 1}, {Pooling::kFirst, 2}, {Pooling::kLast, 3}};
  keys.count(prefix + "pooling_type", numbers.at(model.pooling));
  keys.flag(prefix + "attention.causal", false);
  keys.flag(prefix + "normalize_embeddings", model.normalize);
  keys.count("tokenizer.ggml.token_type_count", model.token_types);
}

void describe_generation(GgufKeys& keys, const StoredModel& source) {
  if (const std::string chat = chat_template_of(source); !chat.empty())
    keys.text("tokenizer.chat_template", chat);
  const Json settings = generation_settings(source);
  for (const auto& [theirs, key] : {std::pair("temperature", "temp"),
                                    {"top_p", "top_p"},
                                    {"min_p", "min_p"},
                                    {"repetition_penalty", "penalty_repeat"}}) {
    if (member(settings, theirs).is_number())
      keys.real(std::string("general.sampling.") + key, settings[theirs]);
  }
  if (member(settings, "top_k").is_number_integer())
    keys.integer("general.sampling.top_k", settings["top_k"]);
}

// ---- Tensors

// Moves the rows (i, i + size / 2) of each head to (2i, 2i + 1).
Tensor interleaved(const Tensor& rows, int64_t head_size) {
  const Shape& shape = rows.shape();
  const Var halves(
      rows.reshaped({shape[0] / head_size, 2, head_size / 2, shape.with(0, 1).elements()}));
  return transpose(halves, 1, 2).value().reshaped(shape);
}

// `table`, and then copies of one row until it has `rows`.
LazyTensor lengthened(const LazyTensor& table, int64_t rows, Var (*row_from)(const Var& table)) {
  if (rows == table.shape[0]) return table;
  return {table.name, table.shape.with(0, rows), [=] {
            const Var own(table.values());
            std::vector<Var> parts(1 + rows - table.shape[0], row_from(own));
            parts.front() = own;
            return concat(parts, 0).value();
          }};
}

// A token with this row has the mean of the others' logits, so it is never the likeliest.
Var mean_row(const Var& table) {
  const auto rows = static_cast<float>(table.shape()[0]);
  return reshape(sum(table, 0), table.shape().with(0, 1)) * (1 / rows);
}

Var last_row(const Var& table) { return slice(table, 0, table.shape()[0] - 1, table.shape()[0]); }

// `links` share a name: they are one tensor, or the same matrix of each expert.
LazyTensor gguf_tensor(const std::vector<TensorLink>& links, const GgufForm& form,
                       const ModelConfig& model, int64_t vocabulary) {
  const TensorLink& link = links.front();
  LazyTensor tensor{link.gguf, link.shape, [link] { return link.values(); }};
  const auto is = [&](const NamePatterns& names) { return matches_any(names, tensor.name); };
  if (is({"token_embd.weight", "output.weight"})) return lengthened(tensor, vocabulary, mean_row);
  if (is({"position_embd.weight"})) return lengthened(tensor, stored_context(model), last_row);
  if (form.rotates_neighbours && is({"*.attn_q.*", "*.attn_k.*"}))
    tensor.values = [link, size = *model.head_size] { return interleaved(link.values(), size); };
  if (links.size() == 1) return tensor;
  tensor.shape = {std::ssize(links), link.shape[0], link.shape[1]};
  tensor.values = [links] {
    std::vector<Var> matrices;
    matrices.reserve(links.size());
    for (const TensorLink& each : links) matrices.emplace_back(each.values());
    return concat(matrices, 0).value();
  };
  return tensor;
}

// llama.cpp divides each of RoPE's frequencies by one of these.
LazyTensor rope_divisors(const ModelConfig& model) {
  RopeOptions scaled = model.rope_options(0), plain = scaled;
  plain.scaling = {};
  std::vector<float> divisors(scaled.heads.size / 2);
  for (int64_t i = 0; i < std::ssize(divisors); ++i)
    divisors[i] = static_cast<float>(plain.frequency(i) / scaled.frequency(i));
  const Shape shape = {std::ssize(divisors)};
  return {"rope_freqs.weight", shape, [=] { return Tensor::from_floats(shape, divisors); }};
}

// Renumbers the tensors of blocks by their places, and adds the layers of zeros.
void space_layers(std::vector<LazyTensor>& tensors, const LayerPlan& plan) {
  constexpr std::string_view kBlock = "blk.";
  std::vector<LazyTensor> zeros;
  for (LazyTensor& tensor : tensors) {
    if (!tensor.name.starts_with(kBlock)) continue;
    const int64_t layer = std::stoll(tensor.name.substr(kBlock.size()));
    const std::string rest = tensor.name.substr(tensor.name.find('.', kBlock.size()));
    tensor.name = fmt::format("{}{}{}", kBlock, plan.places[layer], rest);
    for (int64_t place = 0; layer == 0 && place < plan.layers; ++place) {
      if (std::ranges::binary_search(plan.places, place)) continue;
      zeros.push_back({fmt::format("{}{}{}", kBlock, place, rest), tensor.shape,
                       [shape = tensor.shape] { return Tensor::zeros(shape); }});
    }
  }
  tensors.insert(tensors.end(), zeros.begin(), zeros.end());
}

std::vector<LazyTensor> gguf_tensors(const ArchitectureMatch& match, const Transformer& model,
                                     int64_t vocabulary) {
  const GgufForm& form = *match.architecture->gguf;
  const ModelConfig& config = model.config();
  std::map<std::string, std::vector<TensorLink>> by_name;
  for (const TensorLink& link : link_tensors(*match.architecture, model, match.json))
    by_name[link.gguf].push_back(link);
  if (form.needs_own_head && config.tie_embeddings) {
    std::vector<TensorLink>& head = by_name["output.weight"] = by_name.at("token_embd.weight");
    head.front().gguf = "output.weight";
  }
  std::vector<LazyTensor> tensors;
  tensors.reserve(by_name.size());
  for (const auto& [name, links] : by_name)
    tensors.push_back(gguf_tensor(links, form, config, vocabulary));
  if (!config.rope_scaling.empty()) tensors.push_back(rope_divisors(config));
  return tensors;
}

// llama.cpp adds vectors, positions and types in f32, and a rounded router would choose other
// experts. Q8_0 needs whole blocks in each row.
NumberFormat format_of(const LazyTensor& tensor, NumberFormat asked) {
  if (tensor.shape.rank() == 1 ||
      matches_any({"position_embd.*", "token_types.*", "*.ffn_gate_inp.*"}, tensor.name))
    return NumberFormat::kF32;
  const int64_t columns = tensor.shape[tensor.shape.rank() - 1];
  return asked == NumberFormat::kQ8 && columns % kQ8Block != 0 ? NumberFormat::kF16 : asked;
}

std::string padding(int64_t size) {
  return std::string(kAlignment - 1 - (size + kAlignment - 1) % kAlignment, '\0');
}

}  // namespace

void add_gguf_obstacles(ArchitectureMatch& match, const Tokenizer* tokenizer) {
  const ModelConfig& model = match.native;
  const GgufForm& form = *match.architecture->gguf;
  const auto need = [&](bool holds, const std::string& key, const std::string& needed) {
    if (!holds)
      match.obstacles.push_back(
          fmt::format("{} is {}, where it needs {}", key, value_of({.model = model}, key), needed));
  };
  need(model.activation == form.activation, "model.activation",
       value_of({.model = {.activation = form.activation}}, "model.activation"));
  need(!form.derives_head_size || model.head_layout().query_width() == model.width,
       "model.head_size", "width / heads");
  if (model.family == Family::kEncoder && !model.is_embedder())
    match.obstacles.emplace_back("its head gives tokens or labels, where it needs one vector");
  if (model.family != Family::kEncoder && !model.predicts_tokens())
    match.obstacles.emplace_back("its head gives labels or vectors, where it needs tokens");
  need(model.layers <= kMostLayers, "model.layers", fmt::format("{} or fewer", kMostLayers));
  need(*model.head_size > 1, "model.head_size", "2 or more");
  need(model.experts <= kMostExperts, "model.experts", fmt::format("{} or fewer", kMostExperts));
  // llama.cpp would make a lone expert's gate 1.
  need(model.experts == 1 || model.experts_per_token() > 1, "model.active_experts", "2 or more");
  need(form.has_windows || std::ranges::max(model.window) == 0, "model.window", "0");
  if (form.has_windows && model.layers <= kMostLayers &&
      plan_layers(form, model, GgufReader::kLlamaCpp).layers > kMostLayers)
    match.obstacles.emplace_back(
        "model.window needs local layers and then a global one, repeating");
  if (tokenizer == nullptr) return;
  for (std::string& obstacle : gguf_vocabulary_obstacles(*tokenizer, model))
    match.obstacles.push_back(std::move(obstacle));
}

// Ours all start with the architecture and then the size of the vocabulary. Other writers go on to
// general.type or general.name.
bool is_our_gguf(const std::filesystem::path& path) {
  constexpr size_t kCounts = 24;  // the magic, the version, and the numbers of tensors and keys
  const std::string start = start_of_file(path, 256);
  return std::ranges::any_of(architectures(), [&](const Architecture& architecture) {
    if (!architecture.gguf || !start.starts_with("GGUF") || start.size() < kCounts) return false;
    GgufKeys first;
    first.text("general.architecture", architecture.gguf->name);
    return start.substr(kCounts).starts_with(
        first.bytes() + gguf_string(architecture.gguf->name + std::string(".vocab_size")));
  });
}

void write_gguf(const std::filesystem::path& path, const ArchitectureMatch& match,
                const Transformer& model, const StoredModel& source, NumberFormat format,
                GgufReader reader) {
  constexpr std::array<uint32_t, 4> kTensorTypes = {0, 1, 30, 8};  // as NumberFormat
  constexpr std::array<uint32_t, 4> kFileTypes = {0, 1, 32, 7};
  const GgufForm& form = *match.architecture->gguf;
  const ModelConfig& config = model.config();
  GgufKeys keys, tokenizer_keys;
  const int64_t vocabulary = describe_gguf_vocabulary(tokenizer_keys, source);
  const LayerPlan plan = plan_layers(form, config, reader);
  describe_sizes(keys, form, config, vocabulary, plan.layers);
  if (config.positions == Positions::kRope) describe_rope_and_windows(keys, form, config, plan);
  if (config.is_embedder()) describe_pooling(keys, form, config);
  if (config.predicts_tokens()) describe_generation(keys, source);
  keys.count("general.file_type", kFileTypes.at(static_cast<size_t>(format)));
  if (format == NumberFormat::kQ8) keys.count("general.quantization_version", 2);

  std::vector<LazyTensor> tensors = gguf_tensors(match, model, vocabulary);
  space_layers(tensors, plan);
  std::string header =
      "GGUF" + bytes_of_number(uint32_t{3}) + bytes_of_number(uint64_t{tensors.size()}) +
      bytes_of_number(keys.size() + tokenizer_keys.size()) + keys.bytes() + tokenizer_keys.bytes();
  int64_t offset = 0;
  for (const LazyTensor& tensor : tensors) {
    header += gguf_string(tensor.name) + bytes_of_number(tensor.shape.rank());
    for (int axis = tensor.shape.rank() - 1; axis >= 0; --axis)
      header += bytes_of_number(tensor.shape[axis]);
    header += bytes_of_number(kTensorTypes.at(static_cast<size_t>(format_of(tensor, format)))) +
              bytes_of_number(offset);
    offset += encoded_size(tensor.shape.elements(), format_of(tensor, format));
    offset += std::ssize(padding(offset));
  }
  AtomicFile file(path);
  file.write(header + padding(std::ssize(header)));
  for (const LazyTensor& tensor : tensors) {
    const std::string bytes =
        encode_numbers(tensor.values(), format_of(tensor, format), tensor.name);
    file.write(bytes);
    file.write(padding(std::ssize(bytes)));
  }
  file.commit();
}

}  // namespace tapeformer
