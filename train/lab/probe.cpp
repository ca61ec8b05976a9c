#include "train/lab/probe.h"

#include <algorithm>
#include <numeric>

#include "autograd/tape.h"
#include "core/check.h"
#include "core/random.h"
#include "nn/stack.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/engine/cost.h"
#include "train/engine/ignored_keys.h"
#include "train/io/json.h"
#include "train/io/progress.h"
#include "train/lab/plot/figures.h"
#include "train/models/compute.h"
#include "train/models/factory.h"

namespace tapeformer {
namespace {

struct Measure {
  Spread ProbeResult::*field;
  const char* key;
  const char* title;
};
constexpr std::array<Measure, 4> kMeasures = {{
    {&ProbeResult::cosine, "cosine", "Cosine between input and output"},
    {&ProbeResult::norm_growth, "norm_growth", "Output length over input length"},
    {&ProbeResult::token_similarity, "token_similarity", "Cosine between tokens"},
    {&ProbeResult::last_ffn_gradient, "last_ffn_gradient",
     "Gradient norm of the last FFN's output matrix"},
}};

double scalar(const Var& x) { return x.value().item(); }

// Of each token: [batch, length, 1].
Var lengths_of(const Var& x) {
  return reshape(exp(0.5F * log(sum(x * x, -1))), x.shape().with(-1, 1));
}

// One seed: the four measures, and then the gradient norm of each layer.
std::vector<double> probe_once(const Config& config, uint64_t seed) {
  const std::unique_ptr<Transformer> made = make_model({.model = config.model});  // none frozen
  Transformer& model = *made;
  check_memory(config, model, DType::kF32);
  model.parameters().initialize(seed);
  Random random = Random(seed).fork("probe");
  const Shape shape = {config.train.micro_batch(), config.model.context, config.model.width};
  const Var x(random.normal(shape));
  std::vector<int32_t> targets(shape[0] * shape[1]);
  for (int32_t& target : targets)
    target = static_cast<int32_t>(random.below(*config.model.vocab_size));

  const Stack& stack = model.last_stack();
  Var y;
  {
    Tape tape;
    y = stack.run_blocks(x, {}, {.memory = Var(random.normal(shape))}).value();
    const Var logits = model.head(stack.finish(Stream(y)));
    tape.backward(mean(cross_entropy(logits, Tensor::from_ints({std::ssize(targets)}, targets))));
  }
  // The square of the sum of unit vectors holds each one's own 1, and every pair's cosine.
  const Var directions = y / lengths_of(y);
  const Var total = sum(directions, 1);
  const auto tokens = static_cast<double>(shape[1]);
  const auto gradient_norm = [&](const Parameter& parameter) {
    const Tensor gradient = parameter.var().gradient();
    return gradient ? l2_norm(gradient) : 0;
  };
  double last_ffn = 0;  // with experts, of all their output matrices together
  for (const Parameter& parameter : stack.layers().back().parameters) {
    if (parameter.spec().name.ends_with(".down.weight"))
      last_ffn = std::hypot(last_ffn, gradient_norm(parameter));
  }
  std::vector<double> values = {
      scalar(mean(sum(directions * x / lengths_of(x), -1))),
      scalar(mean(lengths_of(y) / lengths_of(x))),
      (scalar(mean(sum(total * total, -1))) - tokens) / (tokens * (tokens - 1)), last_ffn};
  for (const Stack::Layer& layer : stack.layers()) {
    double& norm = values.emplace_back();
    for (const Parameter& parameter : layer.parameters)
      norm = std::hypot(norm, gradient_norm(parameter));
  }
  return values;
}

std::string placement_of(const ProbeResult& result) {
  return value_of(result.config, "model.norm_placement");
}

LineChart::Point point_at(int64_t x, const Spread& spread) {
  return {static_cast<double>(x), spread.mean, spread.mean - spread.deviation,
          spread.mean + spread.deviation};
}

LineChart::Series& series_named(LineChart& chart, const std::string& name) {
  const auto found = std::ranges::find(chart.series, name, &LineChart::Series::name);
  return found != chart.series.end() ? *found : chart.series.emplace_back(LineChart::Series{name});
}

OrderedJson to_json(const ProbeResult& result) {
  OrderedJson object = {{"layers", result.config.model.layers},
                        {"norm_placement", value_of(result.config, "model.norm_placement")},
                        {"init", value_of(result.config, "model.init")},
                        {"seeds", result.seeds}};
  for (const auto& [key, spread] : {std::pair<std::string, Spread>("cosine", result.cosine),
                                    {"norm_growth", result.norm_growth},
                                    {"token_similarity", result.token_similarity},
                                    {"last_ffn_gradient", result.last_ffn_gradient}}) {
    object[key] = spread.mean;
    object[key + "_deviation"] = spread.deviation;
  }
  for (const Spread& norm : result.gradient_by_layer) {
    object["gradient_by_layer"].push_back(norm.mean);
    object["gradient_by_layer_deviation"].push_back(norm.deviation);
  }
  return object;
}

}  // namespace

ProbeResult probe(const Config& config, int64_t seeds) {
  check_no_block_key_is_ignored(config);
  std::vector<std::vector<double>> by_measure(kMeasures.size() + config.model.layers);
  for (int64_t i = 0; i < seeds; ++i) {
    const std::vector<double> values = probe_once(config, static_cast<uint64_t>(config.seed) + i);
    for (size_t j = 0; j < values.size(); ++j) by_measure[j].push_back(values[j]);
  }
  ProbeResult result{config, seeds};
  for (size_t j = 0; j < by_measure.size(); ++j) {
    (j < kMeasures.size() ? result.*kMeasures[j].field : result.gradient_by_layer.emplace_back()) =
        spread_of(by_measure[j]);
  }
  return result;
}

std::vector<ProbeResult> probe_each(const Config& base, const std::vector<std::string>& depths,
                                    const std::vector<std::string>& placements, int64_t seeds) {
  const UseCompute in_use(choose_compute(base).in_f32());
  std::vector<Config> configs;
  for (const std::string& depth : depths) {
    for (const std::string& placement : placements) {
      apply_settings({{"model.layers", {{depth}}, "--depths"},
                      {"model.norm_placement", {{placement}}, "--placements"}},
                     configs.emplace_back(base));
      configs.back().validate();
    }
  }
  if (configs.empty()) refuse("--depths and --placements each need at least one value");
  if (seeds < 1) refuse("a probe needs at least one seed");
  std::vector<ProbeResult> results;
  for (const Config& config : configs) {
    check_for_stop();
    show_status(fmt::format("probing stack {}/{}", results.size() + 1, configs.size()));
    results.push_back(probe(config, seeds));
  }
  note(fmt::format("init {}; mean ± standard deviation over {} seed(s)",
                   value_of(base, "model.init"), seeds));
  return results;
}

std::string probe_json(const std::vector<ProbeResult>& results) {
  OrderedJson all = OrderedJson::array();
  for (const ProbeResult& result : results) all.push_back(to_json(result));
  return all.dump();
}

Table probe_table(const std::vector<ProbeResult>& results) {
  Table table = {{"layers", "norm_placement"}};
  for (const Measure& measure : kMeasures) table[0].emplace_back(measure.key);
  table[0].emplace_back("first/last gradient");
  for (const ProbeResult& result : results) {
    auto& row = table.emplace_back(
        std::vector{std::to_string(result.config.model.layers), placement_of(result)});
    for (const Measure& measure : kMeasures) {
      row.push_back(fmt::format("{:.3f} ± {:.3f}", (result.*measure.field).mean,
                                (result.*measure.field).deviation));
    }
    row.push_back(
        short_number(result.gradient_by_layer.front().mean / result.gradient_by_layer.back().mean));
  }
  return table;
}

Page probe_page(const std::vector<ProbeResult>& results) {
  std::vector<ProbeResult> by_depth = results;
  std::ranges::stable_sort(by_depth, {},
                           [](const ProbeResult& result) { return result.config.model.layers; });
  const Config& deepest = by_depth.back().config;
  Page page("Signal through untrained stacks");
  LineChart by_layer{fmt::format("Gradient norm by layer, at {} layers", deepest.model.layers),
                     "layer", "gradient norm"};
  by_layer.logarithmic_y = true;
  std::vector<std::string> findings;
  for (const ProbeResult& result : by_depth) {
    if (result.config.model.layers != deepest.model.layers) continue;
    LineChart::Series& series = series_named(by_layer, placement_of(result));
    for (const Spread& norm : result.gradient_by_layer)
      series.points.push_back(point_at(std::ssize(series.points), norm));
    findings.push_back(fmt::format(
        "At {} layers, {} keeps a cosine of {:.2f} with its input and multiplies its length by "
        "{:.2f}. Its first "
        "layer's gradient is {} times its last's.",
        deepest.model.layers, placement_of(result), result.cosine.mean, result.norm_growth.mean,
        short_number(result.gradient_by_layer.front().mean /
                     result.gradient_by_layer.back().mean)));
  }
  findings.push_back(
      fmt::format("The init is {} and the width {}. Each value is a mean over {} seed(s), and each "
                  "band, and each figure after ±, one standard deviation over them.",
                  value_of(deepest, "model.init"), deepest.model.width, by_depth.back().seeds));
  page.heading("Findings");
  page.list(findings);
  page.heading("Figures");
  for (const Measure& measure : kMeasures) {
    LineChart chart{measure.title, "layers", measure.key, {}, true};
    for (const ProbeResult& result : by_depth) {
      series_named(chart, placement_of(result))
          .points.push_back(point_at(result.config.model.layers, result.*measure.field));
    }
    page.figure(measure.key, draw(chart));
  }
  page.figure("gradient_by_layer", draw(by_layer));
  page.heading("Values");
  page.table(probe_table(results));
  return page;
}

}  // namespace tapeformer
