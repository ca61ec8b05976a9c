#include "train/formats/onnx.h"

#include <algorithm>

#include "autograd/tape.h"
#include "core/random.h"
#include "nn/positions.h"
#include "train/formats/hugging_face_files.h"
#include "train/formats/onnx_tracer.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

// The model is traced on a batch of short sequences, and on one long sequence. Only what happens at
// those lengths is seen, so the long one fills the context if that takes little time and memory.
// One length is odd and the other even.
int64_t traced_length(const Transformer& model, int64_t context, bool is_long, int64_t shortening) {
  constexpr int64_t kMostMultiplications = 4'000'000'000, kShort = 5;
  const int64_t affordable = std::clamp<int64_t>(kMostMultiplications / model.parameters().count(),
                                                 kFarthestBucketDistance + 4, 1024);
  const int64_t longest = std::min(context, affordable / 2 * 2);
  return is_long ? longest
                 : std::max<int64_t>(1, std::min(kShort + longest % 2, longest - 1) - shortening);
}

// Stand-ins for one stack's inputs, each bound to what it is in the graph. Their values are random,
// so that what a block reads from them outside any op differs between the traces.
Sequences declare_inputs(OnnxGraph& graph, OnnxTracer& tracer, const ModelConfig& config,
                         const Shape& shape, const std::string& prefix, bool padded) {
  using Value = OnnxGraph::Value;
  Random random = Random(shape[0]).fork(prefix);
  const auto drawn = [&](const Shape& sizes, int64_t first, int64_t end) {
    std::vector<int32_t> values(sizes.elements());
    for (int32_t& value : values) value = static_cast<int32_t>(first + random.below(end - first));
    return Tensor::from_ints(sizes, values);
  };
  const auto stand_in = [&](int64_t end, const Value& value) {
    return tracer.bind(drawn(shape, 0, end), value);
  };
  const int64_t length = shape[1];
  // These leave some padding, and are 2 or more where they can be, so that a mask shows its shape.
  const auto shorter_lengths = [&] {
    const int64_t end = std::max<int64_t>(2, length);
    return drawn({shape[0]}, std::min<int64_t>(2, end - 1), end);
  };
  const OnnxGraph::Axes axes = {"batch", prefix + "length"};
  const Value ids = graph.input(prefix + "input_ids", axes);
  Sequences sequences{.ids = stand_in(*config.vocab_size, ids)};
  tracer.add_dynamic_axes(sequences.ids);
  if (padded)
    sequences.lengths = tracer.bind_padding(shorter_lengths(), graph.input("attention_mask", axes));
  if (config.family == Family::kPrefix)
    sequences.prefix_lengths =
        tracer.bind(shorter_lengths(), graph.input("prefix_length", {"batch"}));
  if (config.token_types > 1 && config.has_pooler())
    sequences.types = stand_in(2, graph.input("token_type_ids", axes));
  if (config.span_positions) {
    const Value both = graph.input("position_ids", {"batch", int64_t{2}, "length"});
    const auto table = [&](int64_t index) {
      return graph.node("Gather", {both, graph.integer(index)}, {{"axis", int64_t{1}}});
    };
    sequences.positions = stand_in(length, table(0));
    sequences.span_positions = stand_in(length, table(1));
  }
  return sequences;
}

struct TracedPass {
  OnnxTracer::Trace trace;
  int64_t columns;  // of the result
};

// Runs the model, and adds its ops to the graph. `other` is the trace at the other size, if any.
TracedPass trace_pass(OnnxGraph& graph, const Transformer& model, bool is_long,
                      const OnnxTracer::Trace* other) {
  check_for_stop();
  const ModelConfig& config = model.config();
  const bool two_stacks = config.family == Family::kEncoderDecoder;
  const int64_t batch = is_long ? 1 : 3;
  OnnxTracer tracer(graph, model.parameters(), is_long, other);
  ModelInput input;
  if (two_stacks) {
    const Shape shape = {batch, traced_length(model, config.source_context(), is_long, 2)};
    input.source = declare_inputs(graph, tracer, config, shape, "", true);
  }
  input.tokens = declare_inputs(
      graph, tracer, config, {batch, traced_length(model, config.context, is_long, 0)},
      two_stacks ? "decoder_" : "",
      config.family == Family::kEncoder || config.pooling != Pooling::kNone);
  const NoTape no_tape;
  const Var result = model(input);
  return {tracer.finish(result), result.value().columns()};
}

// The first pass only learns the short input's sizes. The second writes the graph, and the third
// checks that the short input leads to the very same one.
TracedPass trace_model(OnnxGraph& graph, const Transformer& model) try {
  OnnxGraph draft(NumberFormat::kF32);
  const TracedPass first = trace_pass(draft, model, false, nullptr);
  TracedPass second = trace_pass(graph, model, true, &first.trace);
  const TracedPass third = trace_pass(graph, model, false, &second.trace);
  OnnxTracer::check_same(second.trace, third.trace);
  return second;
} catch (const InputError& error) {
  refuse("onnx cannot hold the block {}: {}", model.config().block, error.what());
}

}  // namespace

// Its first fields are the IR version and the producer's name.
bool is_our_onnx(const std::filesystem::path& path) {
  return starts_with(path, "\x08\x08\x12\x0atapeformer");
}

void write_onnx(const std::filesystem::path& path, const Transformer& model,
                const StoredModel& source, NumberFormat format) {
  const ModelConfig& config = model.config();
  OnnxGraph graph(format);
  const TracedPass pass = trace_model(graph, model);
  OnnxGraph::Axes axes = {"batch",
                          config.family == Family::kEncoderDecoder ? "decoder_length" : "length",
                          pass.columns};
  if (config.pooling != Pooling::kNone) axes.erase(axes.begin() + 1);
  graph.output(config.is_embedder() ? "embedding" : "logits", pass.trace.steps.back().results[0],
               axes);
  if (!config.labels.empty()) graph.add_metadata("labels", Json(config.labels).dump());
  graph.add_metadata("context", std::to_string(config.context));
  if (!source.config.data.roles.empty())
    graph.add_metadata("roles", Json(source.config.data.roles).dump());
  graph.add_metadata("generation_config", generation_settings(source).dump());
  if (const std::string chat = chat_template_of(source); !chat.empty())
    graph.add_metadata("chat_template", chat);
  graph.save(path);
}

}  // namespace tapeformer
