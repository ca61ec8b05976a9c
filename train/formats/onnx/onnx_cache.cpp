#include "train/formats/onnx/onnx_cache.h"

#include <algorithm>
#include <set>

namespace tapeformer {
namespace {

// What a `cache` step stores for each token.
int64_t cached_width(const RecordedStep& step) {
  int64_t width = 1;
  for (int axis = 2; axis < step.rank(); ++axis) width *= step.shape[axis].constant;
  if (step.shape[0] != SymbolicSize{.factors = {1}} ||
      step.shape[1] != SymbolicSize{.factors = {0, 1, 1}} ||
      !std::all_of(step.shape.begin() + 2, step.shape.end(), std::mem_fn(&SymbolicSize::is_fixed)))
    refuse("its cache {} must hold [batch, length, ...], with fixed sizes after those", step.name);
  return width;
}

// Whether the cached tokens meet the new ones only in attention that is blind to their places.
bool ignores_gaps(const RecordedPass& pass) {
  return std::ranges::all_of(pass.steps, [&](const RecordedStep& step) {
    if (step.op == "attention") return step.whole("window") == 0 && step.inputs[2] == kNoStep;
    if (step.op == "input") return step.name != "starts" && !step.name.ends_with("lengths");
    return std::ranges::none_of(step.inputs,
                                [&](StepId id) { return id != kNoStep && pass[id].op == "cache"; });
  });
}

// A value that the decoder keeps. It is `name`.key and .value if it is the first of its layer with
// the shape of those, and otherwise is just `name`.
struct KeptValue {
  StepId id;
  std::string name;
  OnnxGraph::Axes axes;
  bool is_split;
};

std::vector<KeptValue> kept_values(const RecordedPass& pass, const Heads& heads) {
  const std::vector<SymbolicSize> usual = {
      {.factors = {1}}, {.factors = {0, 0, 0, 1}}, {2 * heads.key_width()}};
  std::vector<KeptValue> all;
  std::set<int64_t> layers_with_keys;
  for (StepId id = 0; id <= pass.result(); ++id) {
    const RecordedStep& step = pass[id];
    if (step.op != "keep") continue;
    const std::string name = fmt::format("{}.encoder", step.layer);
    if (step.shape == usual && layers_with_keys.insert(step.layer).second) {
      all.push_back({id, name, {"batch", heads.keys, "encoder_length", heads.size}, true});
      continue;
    }
    KeptValue& other =
        all.emplace_back(KeptValue{id, fmt::format("{}.state_{}", name, all.size())});
    for (const SymbolicSize& size : step.shape) {
      other.axes.emplace_back(fmt::format("state_{}_{}", all.size() - 1, other.axes.size()));
      if (size.is_fixed()) other.axes.back() = size.constant;
    }
  }
  return all;
}

}  // namespace

OnnxCache::OnnxCache(OnnxGraph& graph, OnnxWriter& writer, const RecordedPass& pass,
                     const ModelConfig& config)
    : graph_(graph),
      writer_(writer),
      lower_(graph),
      pass_(pass),
      has_encoder_(config.family == Family::kEncoderDecoder),
      head_size_(config.head_layout().size),
      layers_(config.layers) {
  std::vector<int64_t> needed(config.layers);
  for (const RecordedStep& step : pass.steps) {
    if (step.op == "cache") heads_ = std::max(heads_, needed.at(step.layer) += heads_for(step));
  }
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    for (const char* part : {"key", "value"}) {
      graph.input(name_of("past_key_values", layer, part),
                  {"batch", heads_, "past_length", head_size_}, OnnxGraph::kFloat);
    }
  }
  writer.give_dimension(kPastLength, name_of("past_key_values", 0, "key"), 2);
}

int64_t OnnxCache::heads_for(const RecordedStep& step) const {
  return (cached_width(step) + 2 * head_size_ - 1) / (2 * head_size_);
}

std::string OnnxCache::name_of(const char* when, int64_t layer, const char* part) const {
  return fmt::format("{}.{}.{}{}", when, layer, has_encoder_ ? "decoder." : "", part);
}

// With `count` more places at the end of an axis.
OnnxCache::Value OnnxCache::with_zeros(const Value& x, int rank, int axis, int64_t count) {
  OnnxGraph::Integers pads(2 * static_cast<size_t>(rank));
  pads[rank + axis] = count;
  return count == 0 ? x : graph_.node("Pad", {x, graph_.integers(pads)});
}

OnnxCache::Value OnnxCache::close_gaps(const Value& mask) {
  if (ignores_gaps(pass_)) return mask;
  const Value total = lower_.size(mask, 1), places = lower_.places(mask);
  const Value is_new =
      graph_.node("GreaterOrEqual", {places, writer_.size({.factors = {0, 0, 1}})});
  const Value stays = graph_.node("Or", {is_new, lower_.as(OnnxGraph::kBool, mask)});
  const Value ranks = lower_.add(lower_.times(lower_.as(OnnxGraph::kInt64, stays), total), places);
  order_ = graph_.node_outputs("TopK", {ranks, lower_.vector_of({total})},
                               {{"largest", int64_t{0}}}, 2)[1];
  return graph_.node("GatherElements", {mask, order_}, {{"axis", int64_t{1}}});
}

void OnnxCache::extend(StepId id, const Value& x) {
  const RecordedStep& step = pass_[id];
  const Heads own{.keys = heads_for(step), .size = head_size_};
  const int64_t width = cached_width(step), room = 2 * own.key_width();
  const Value flat = step.rank() == 3 ? x : lower_.reshaped(x, {0, 0, width});
  const auto [keys, values] = lower_.by_head(with_zeros(flat, 3, 2, room - width), room, own);

  Layer& layer = layers_.at(step.layer);
  const auto after_past = [&](const char* part, const Value& added) {
    Value past = name_of("past_key_values", step.layer, part);
    if (own.keys < heads_)
      past = lower_.sliced(past, 1, layer.used_heads, layer.used_heads + own.keys);
    return graph_.node("Concat", {past, added}, {{"axis", int64_t{2}}});
  };
  Lowering::KeysAndValues all{after_past("key", keys), after_past("value", values)};
  layer.keys.push_back(all.keys);
  layer.values.push_back(all.values);
  layer.used_heads += own.keys;
  if (!order_.empty()) {
    const Value rows = graph_.node(
        "Expand", {lower_.reshaped(order_, {0, 1, -1, 1}), graph_.integers({1, own.keys, 1, 1})});
    for (Value* part : {&all.keys, &all.values})
      *part = graph_.node("GatherND", {*part, rows}, {{"batch_dims", int64_t{2}}});
  }

  if (step.rank() == 3 && width == room) return writer_.give_step(id, all, own);
  OnnxGraph::Integers shape = {0, 0};
  for (int axis = 2; axis < step.rank(); ++axis) shape.push_back(step.shape[axis].constant);
  writer_.give_step(id, lower_.reshaped(lower_.columns(lower_.packed(all), 0, width), shape));
}

void OnnxCache::add_outputs() {
  for (int64_t index = 0; index < std::ssize(layers_); ++index) {
    const Layer& layer = layers_[index];
    for (auto [part, pieces] : {std::pair("key", layer.keys), {"value", layer.values}}) {
      if (layer.used_heads < heads_) {
        const Value shape = lower_.vector_of(
            {writer_.size({.factors = {1}}), graph_.integer(heads_ - layer.used_heads),
             writer_.size({.factors = {0, 1, 1}}), graph_.integer(head_size_)});
        pieces.push_back(graph_.node("ConstantOfShape", {shape}));
      }
      graph_.output(
          name_of("present", index, part),
          pieces.size() == 1 ? pieces[0] : graph_.node("Concat", pieces, {{"axis", int64_t{1}}}),
          {"batch", heads_, "total_length", head_size_});
    }
  }
}

void add_kept_outputs(OnnxGraph& graph, OnnxWriter& writer, const RecordedPass& pass,
                      const Heads& heads) {
  Lowering lower(graph);
  for (const KeptValue& kept : kept_values(pass, heads)) {
    const std::string name = "present." + kept.name, value = writer.write(kept.id);
    if (!kept.is_split) {
      graph.output(name, lower.as(OnnxGraph::kFloat, value), kept.axes);
      continue;
    }
    const auto [keys, values] = lower.by_head(value, 2 * heads.key_width(), heads);
    graph.output(name + ".key", keys, kept.axes);
    graph.output(name + ".value", values, kept.axes);
  }
}

void add_kept_inputs(OnnxGraph& graph, OnnxWriter& writer, const RecordedPass& pass,
                     const Heads& heads) {
  for (const KeptValue& kept : kept_values(pass, heads)) {
    const auto input = [&](const char* ending) {
      return graph.input("past_key_values." + kept.name + ending, kept.axes, OnnxGraph::kFloat);
    };
    if (kept.is_split) {
      writer.give_step(kept.id, {input(".key"), input(".value")}, heads);
    } else {
      const int64_t type = pass[kept.id].is_integral ? OnnxGraph::kInt64 : OnnxGraph::kFloat;
      writer.give_step(kept.id, Lowering(graph).as(type, input("")));
    }
  }
}

}  // namespace tapeformer
