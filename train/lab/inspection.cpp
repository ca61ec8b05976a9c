#include "train/lab/inspection.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "core/check.h"
#include "nn/mup.h"
#include "nn/stack.h"
#include "train/data/batch.h"
#include "train/engine/measures.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

using Vector = std::vector<double>;

constexpr int64_t kLensPlaces = 12;

Vector row_of(const Tensor& x, int64_t row) {
  const std::span<const float> values = x.floats().subspan(row * x.columns(), x.columns());
  return {values.begin(), values.end()};
}

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Vector divided(Vector values, double divisor) {
  for (double& x : values) x /= divisor;
  return values;
}

// What the last stack of a model does in one pass.
struct Trace {
  struct Sublayer {
    std::string name;
    Inspection::Part part;
    Tensor output;  // what it adds to the stream
    Tensor mixed;   // the heads' outputs, side by side; undefined unless it is an Attention
    bool has_output_site = false;
  };

  Trace(const Transformer& model, const ModelInput& sequence) {
    const std::string& stack = model.last_stack().name();
    const auto in_stack = [&](const Hooks::Reader& reader) {
      return [&stack, reader](const Site& site, const Var& x) {
        if (site.stack == stack) reader(site, x);
      };
    };
    std::map<std::string, Tensor> mixed;  // by module
    std::set<std::string> with_outputs;
    Hooks hooks;
    hooks.read(stack + ".input", [&](const Site&, const Var& x) { streams = {x}; });
    read_streams(hooks, model.config(),
                 in_stack([&](const Site&, const Var& x) { streams.push_back(x); }));
    hooks.read(stack + ".output", [&](const Site&, const Var& x) { streams.back() = x; });
    hooks.read(
        Site::kPattern, in_stack([&](const Site& site, const Var& x) {
          // A block's own attention may be over something other than the tokens.
          const bool across = site.part == "cross_attention";
          const int64_t length = sequence.tokens.ids.columns();
          if (x.shape()[2] != length || (!across && x.shape()[3] != length)) return;
          const std::string part(site.part.empty() ? "attention" : site.part);
          attention.push_back({Inspection::Part{part, site.layer}.name(), x.value(), across});
        }));
    hooks.read(Site::kHeads, in_stack([&](const Site& site, const Var& x) {
                 const Heads heads = model.config().head_layout();
                 if (x.shape()[2] != heads.queries || x.shape()[3] != heads.size) return;
                 mixed[std::string(site.module)] =
                     x.value().reshaped({x.value().rows() / heads.queries, heads.query_width()});
               }));
    hooks.read(Site::kOutput,
               in_stack([&](const Site& site, const Var&) { with_outputs.emplace(site.module); }));
    hooks.read(Site::kUpdate, in_stack([&](const Site& site, const Var& x) {
                 const std::string name(site.module);
                 sublayers.push_back({name,
                                      {std::string(site.part), site.layer},
                                      x.value(),
                                      mixed[name],
                                      with_outputs.contains(name)});
               }));
    ModelInput input = sequence;
    input.hooks = &hooks;
    hidden = model.hidden(input);
  }

  std::vector<Var> streams;  // the embedding, and then after each block
  std::vector<Sublayer> sublayers;
  std::vector<Inspection::Attention> attention;
  Var hidden;
};

// Splits a logit. With its scale frozen at what it was in this pass, a norm is linear, so the logit
// is a direction times the stream, plus what the biases give.
class Attribution {
 public:
  Attribution(const Transformer& model, const Inspection& result)
      : model_(model), result_(result) {}

  // In the order of Inspection::parts.
  Vector shares(const Trace& trace) {
    const std::string head = model_.config().tie_embeddings ? "embedding.weight" : "head.weight";
    if (const Tensor bias = value("head.bias")) biases_ += bias.floats()[result_.answer];
    const Vector direction = back_through_norm(
        model_.last_stack().name() + ".final_norm",
        divided(row_of(value(head), result_.answer), width_ratio(model_.config())),
        at_place(trace.streams.back().value()));
    shares_ = {dot(direction, at_place(trace.streams.front().value()))};
    for (const Trace::Sublayer& sublayer : trace.sublayers) {
      if (sublayer.mixed) {
        add_heads(sublayer, divided(direction, depth_ratio(model_.config())));
      } else {
        shares_.push_back(dot(direction, at_place(sublayer.output)));
      }
    }
    shares_.push_back(biases_);
    return shares_;
  }

 private:
  Tensor value(const std::string& name) const {
    return model_.parameters().find(name).var().value();
  }
  Vector at_place(const Tensor& x) const { return row_of(x, result_.place); }

  // The direction that, times a norm's input, gives `direction` times its output less its bias.
  Vector back_through_norm(const std::string& name, Vector direction, Vector input) {
    const Tensor gain = value(name + ".weight");
    if (!gain) return direction;
    if (const Tensor bias = value(name + ".bias")) biases_ += dot(direction, row_of(bias, 0));
    const auto centre = [&](Vector& values) {
      const double mean = model_.config().norm == NormKind::kLayerNorm ? spread_of(values).mean : 0;
      for (double& x : values) x -= mean;
    };
    centre(input);
    const double deviation =
        std::sqrt(dot(input, input) / static_cast<double>(input.size()) + model_.config().norm_eps);
    for (size_t i = 0; i < direction.size(); ++i) direction[i] *= gain.floats()[i] / deviation;
    centre(direction);
    return direction;
  }

  void add_heads(const Trace::Sublayer& sublayer, Vector outer) {
    if (const Tensor scale = value(sublayer.name + ".layer_scale"))
      std::ranges::transform(outer, scale.floats(), outer.begin(), std::multiplies());
    const Tensor weight = value(sublayer.name + ".out.weight");
    const Tensor bias = value(sublayer.name + ".out.bias");
    const Tensor projected = linear(Var(sublayer.mixed), Var(weight), Var(bias)).value();
    const Vector direction =
        back_through_norm(sublayer.name + ".output_norm", outer, at_place(projected));
    if (bias) biases_ += dot(direction, row_of(bias, 0));
    const Vector mixed = at_place(sublayer.mixed);
    const Heads heads = model_.config().head_layout();
    Vector shares(heads.queries);
    for (int64_t row = 0; row < weight.rows(); ++row) {
      const Vector weights = row_of(weight, row);
      for (size_t i = 0; i < mixed.size(); ++i)
        shares[i / heads.size] += direction[row] * weights[i] * mixed[i];
    }
    shares_.insert(shares_.end(), shares.begin(), shares.end());
  }

  const Transformer& model_;
  const Inspection& result_;
  Vector shares_;
  double biases_ = 0;
};

std::string why_no_sum(const ModelConfig& model, const Trace& trace) {
  if (model.normalises_stream()) {
    return "this placement normalises the stream itself, so the stream is not a sum of the "
           "sub-layers' outputs";
  }
  if (model.residual != ResidualKind::kAdd)
    return "without plain residual connections, the stream is not a sum";
  Var rest = trace.streams.back() - trace.streams.front();
  for (const Trace::Sublayer& sublayer : trace.sublayers) {
    if (sublayer.output.shape() == rest.shape()) rest = rest - Var(sublayer.output);
  }
  if (l2_norm(rest.value()) > 1e-4 * l2_norm(trace.streams.back().value()))
    return "the block changes the stream other than through Residual sub-layers";
  if (model.norm == NormKind::kDynamicTanh) return "Dynamic Tanh is not linear at any fixed scale";
  return model.has_head_transform() || model.logit_cap > 0
             ? "the head has a non-linearity of its own"
             : "";
}

std::vector<Inspection::Part> list_parts(const PromptProbe& probe, const Trace& trace,
                                         bool removal) {
  std::vector<Inspection::Part> parts = {{"embedding"}};
  for (const Trace::Sublayer& sublayer : trace.sublayers) {
    if (!sublayer.mixed) {
      parts.push_back(sublayer.part);
      if (removal && sublayer.has_output_site)
        parts.back().removed = without_output(probe, sublayer.name);
      continue;
    }
    const Vector removed = removal ? without_each_head(probe, sublayer.name)
                                   : Vector(probe.model().config().heads, NAN);
    for (int64_t head = 0; head < std::ssize(removed); ++head)
      parts.push_back({sublayer.part.kind, sublayer.part.layer, head, NAN, removed[head]});
  }
  parts.push_back({"biases"});
  return parts;
}

}  // namespace

std::string Inspection::Part::name() const {
  if (layer < 0) return kind;
  std::string text = fmt::format("layer {}", layer);
  if (kind != "attention")
    text += kind == "ffn" ? " FFN" : kind == "cross_attention" ? " cross" : " " + kind;
  return head < 0 ? text : fmt::format("{} head {}", text, head);
}

double Inspection::sum_of_parts() const {
  double total = 0;
  for (const Part& part : parts) total += part.direct;
  return total;
}

bool Inspection::parts_add_up() const {
  return std::abs(sum_of_parts() - logit) <= 1e-3 * std::max(1.0, std::abs(logit));
}

Inspection inspect(const StoredModel& stored, const std::string& prompt,
                   const InspectionOptions& options) {
  const PromptProbe probe(stored, prompt, options.answer);
  const Transformer& model = probe.model();
  const Example& example = probe.example();
  Inspection result{example.tokens, example.source, probe.place(), probe.answer()};
  if (options.against) result.patching = patch(probe, *options.against);
  result.first_place = std::max<int64_t>(0, result.place + 1 - kLensPlaces);
  const Trace trace(model, collate({&example, 1}).input);
  const auto shown = [&](const Var& x) {
    return slice(x, 1, result.first_place, result.place + 1);
  };
  result.logit = row_of(model.head(shown(trace.hidden)).value(),
                        result.place - result.first_place)[result.answer];
  for (const Var& stream : trace.streams) {
    const Tensor lens =
        softmax(model.head(model.last_stack().finish(Stream(shown(stream))))).value();
    std::vector<Inspection::Guess>& guesses = result.guesses.emplace_back();
    for (int64_t row = 0; row < lens.rows(); ++row) {
      const Vector probabilities = row_of(lens, row);
      const auto best = std::ranges::max_element(probabilities);
      guesses.push_back({static_cast<int32_t>(best - probabilities.begin()), *best});
      result.probability = probabilities[result.answer];
    }
    result.answer_by_layer.push_back(result.probability);
  }
  result.attention = trace.attention;
  result.parts = list_parts(probe, trace, options.removal);
  result.why_no_sum = why_no_sum(model.config(), trace);
  if (!result.why_no_sum.empty()) return result;
  const Vector shares = Attribution(model, result).shares(trace);
  for (size_t i = 0; i < shares.size(); ++i) result.parts[i].direct = shares[i];
  if (!result.parts_add_up()) {
    note(fmt::format("warning: the parts add up to {:.4f}, but the logit is {:.4f}",
                     result.sum_of_parts(), result.logit));
  }
  return result;
}

}  // namespace tapeformer
