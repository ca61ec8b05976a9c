// The inputs and outputs of each kind of ONNX file.

#include "train/formats/onnx/onnx.h"

#include "train/formats/hugging_face_files.h"
#include "train/formats/onnx/onnx_cache.h"

namespace tapeformer {
namespace {

// GLM's two tables of positions come as one input.
void declare_span_positions(OnnxGraph& graph, OnnxWriter& writer) {
  const std::string both = graph.input("position_ids", {"batch", int64_t{2}, "length"});
  for (const auto& [name, index] : {std::pair("table_positions", 0), {"span_positions", 1}}) {
    writer.give_input(name, false,
                      graph.node("Gather", {both, graph.integer(index)}, {{"axis", int64_t{1}}}));
  }
}

// The ids of one stack, and the mask of its padding if it has one.
void declare_text(OnnxGraph& graph, OnnxWriter& writer, const std::string& prefix, bool of_source,
                  bool padded) {
  const OnnxGraph::Axes axes = {"batch", prefix + "length"};
  const std::string ids = graph.input(prefix + "input_ids", axes);
  writer.give_input("ids", of_source, ids);
  writer.give_dimension(kBatchSize, ids, 0);
  writer.give_dimension(of_source ? kSourceLength : kLength, ids, 1);
  if (padded) writer.give_input("mask", of_source, graph.input("attention_mask", axes));
}

// What a decoder with a cache and no encoder reads beside its ids. Its rows may be padded.
void declare_padding_and_positions(OnnxGraph& graph, OnnxWriter& writer, OnnxCache& cache,
                                   const ModelConfig& config) {
  Lowering lower(graph);
  writer.give_input("mask", false,
                    cache.close_gaps(graph.input("attention_mask", {"batch", "total_length"})));
  if (config.span_positions) {
    declare_span_positions(graph, writer);
    const std::string places = graph.node(
        "Sub",
        {writer.input("positions", false), lower.reshaped(writer.input("starts", false), {-1, 1})});
    writer.give_input("positions", false, graph.node("Max", {places, graph.integer(0)}));
  } else {
    writer.give_input("positions", false, graph.input("position_ids", {"batch", "length"}));
  }
  if (config.family != Family::kPrefix) return;
  writer.give_input(
      "prefix_lengths", false,
      lower.add(graph.input("prefix_length", {"batch"}), writer.input("starts", false)));
}

void save_with_metadata(OnnxGraph& graph, const std::filesystem::path& path,
                        const ModelConfig& config, const StoredModel& source) {
  if (!config.labels.empty()) graph.add_metadata("labels", Json(config.labels).dump());
  graph.add_metadata("context", std::to_string(config.context));
  if (!source.config.data.roles.empty())
    graph.add_metadata("roles", Json(source.config.data.roles).dump());
  graph.add_metadata("generation_config", generation_settings(source).dump());
  if (const std::string chat = chat_template_of(source); !chat.empty())
    graph.add_metadata("chat_template", chat);
  graph.save(path);
}

// Returns what `work` does. Its refusals get the block's name.
template <typename Work>
auto naming_the_block(const ModelConfig& config, const char* remedy, const Work& work) try {
  return work();
} catch (const InputError& error) {
  refuse("onnx cannot hold the block {}: {}{}", config.block, error.what(), remedy);
}

void check_suits_cache(const Transformer& model) {
  const ModelConfig& config = model.config();
  if (config.family == Family::kEncoder || !config.predicts_tokens())
    refuse("--kv-cache is for a model that writes text, and this one does not. Leave it out");
  if (!model.can_use_cache()) {
    refuse("--kv-cache: the block {} was not registered as one that supports a cache. Leave it out",
           config.block);
  }
  if (config.family != Family::kEncoderDecoder && !model.can_pad_left()) {
    refuse(
        "--kv-cache: padding before a text changes what the block {} computes, so it cannot obey "
        "an attention_mask. Hide the padding with token_mask, or leave out --kv-cache",
        config.block);
  }
}

void write_encoder(const std::filesystem::path& path, const RecordedPass& pass,
                   const ModelConfig& config, NumberFormat format) {
  OnnxGraph graph(format);
  OnnxWriter writer(graph, pass);
  declare_text(graph, writer, "", true, true);
  if (pass.memory != kNoStep)
    graph.output("last_hidden_state", writer.write(pass.memory), {"batch", "length", config.width});
  add_kept_outputs(graph, writer, pass, config.head_layout());
  graph.save(path);
}

}  // namespace

// Its first fields are the IR version and the producer's name.
bool is_our_onnx(const std::filesystem::path& path) {
  return starts_with(path, "\x08\x08\x12\x0atapeformer");
}

std::filesystem::path encoder_beside(const std::filesystem::path& onnx) {
  return std::filesystem::path(onnx).replace_extension(".encoder.onnx");
}

void write_onnx(const std::filesystem::path& path, const Transformer& model,
                const StoredModel& source, NumberFormat format) {
  const ModelConfig& config = model.config();
  const bool two_stacks = config.family == Family::kEncoderDecoder;
  const bool has_types = config.token_types > 1 && config.has_pooler();
  const RecordedPass pass =
      naming_the_block(config, "", [&] { return record_model(model, {.token_types = has_types}); });

  OnnxGraph graph(format);
  OnnxWriter writer(graph, pass);
  if (two_stacks) declare_text(graph, writer, "", true, true);
  declare_text(graph, writer, two_stacks ? "decoder_" : "", false,
               config.family == Family::kEncoder || config.pooling != Pooling::kNone);
  if (config.family == Family::kPrefix)
    writer.give_input("prefix_lengths", false, graph.input("prefix_length", {"batch"}));
  if (has_types)
    writer.give_input("types", false, graph.input("token_type_ids", {"batch", "length"}));
  if (config.span_positions) declare_span_positions(graph, writer);

  OnnxGraph::Axes axes = {"batch", two_stacks ? "decoder_length" : "length",
                          pass.steps.back().shape.back().constant};
  if (config.pooling != Pooling::kNone) axes.erase(axes.begin() + 1);
  graph.output(config.is_embedder() ? "embedding" : "logits",
               naming_the_block(config, "", [&] { return writer.write(pass.result()); }), axes);
  save_with_metadata(graph, path, config, source);
}

int64_t write_cached_onnx(const std::filesystem::path& path, const Transformer& model,
                          const StoredModel& source, NumberFormat format, int64_t spare_tokens) {
  check_suits_cache(model);
  const ModelConfig& config = model.config();
  const bool two_stacks = config.family == Family::kEncoderDecoder;
  const char* remedy = ". It may export without --kv-cache";
  const RecordedPass pass = naming_the_block(config, remedy, [&] {
    return record_model(model, {.cache = true, .padding = !two_stacks, .marks_blocks = true});
  });

  OnnxGraph graph(format);
  OnnxWriter writer(graph, pass);
  declare_text(graph, writer, "", false, false);
  if (spare_tokens > 0) {  // they may be given as padding, and have no embedding
    const std::string last = graph.integer(*config.vocab_size - 1);
    writer.give_input("ids", false, graph.node("Min", {writer.input("ids", false), last}));
  }
  if (two_stacks) {
    const std::string mask = graph.input("encoder_attention_mask", {"batch", "encoder_length"});
    writer.give_input("mask", true, mask);
    writer.give_dimension(kSourceLength, mask, 1);
  }
  OnnxCache cache =
      naming_the_block(config, remedy, [&] { return OnnxCache(graph, writer, pass, config); });
  if (!two_stacks) declare_padding_and_positions(graph, writer, cache, config);
  add_kept_inputs(graph, writer, pass, config.head_layout());
  std::string logits = naming_the_block(config, remedy, [&] {
    return writer.write(pass.result(), std::bind_front(&OnnxCache::extend, &cache));
  });
  if (spare_tokens > 0) {
    logits = graph.node(
        "Pad", {logits, graph.integers({0, 0, 0, 0, 0, spare_tokens}), graph.number(-1e30F)});
  }
  graph.output("logits", logits, {"batch", "length", *config.vocab_size + spare_tokens});
  cache.add_outputs();
  save_with_metadata(graph, path, config, source);
  if (two_stacks) write_encoder(encoder_beside(path), pass, config, format);
  return cache.heads();
}

}  // namespace tapeformer
