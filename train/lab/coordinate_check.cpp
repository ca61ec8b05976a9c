#include "train/lab/coordinate_check.h"

#include <algorithm>
#include <cmath>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "core/random.h"
#include "train/config/config_file.h"
#include "train/engine/cost.h"
#include "train/engine/measures.h"
#include "train/engine/trainer.h"
#include "train/io/json.h"
#include "train/io/progress.h"
#include "train/lab/plot/figures.h"
#include "train/models/compute.h"
#include "train/models/factory.h"

namespace tapeformer {
namespace {

constexpr int kCheckSteps = 4;

Config at_width(Config config, const std::string& width) {
  const ModelConfig base = config.model;
  apply_settings({{"model.width", {{width}}, "--widths"}}, config);
  const auto scaled = [&](int64_t count) {
    if (count * config.model.width % base.width != 0) {
      refuse("--widths: {} does not give a whole number of heads of size {}", width,
             base.head_layout().size);
    }
    return count * config.model.width / base.width;
  };
  config.model.heads = scaled(base.heads);
  if (base.kv_heads) config.model.kv_heads = scaled(*base.kv_heads);
  if (base.ffn_width) config.model.ffn_width = *base.ffn_width * config.model.width / base.width;
  return config;
}

std::vector<double> movement_once(const Config& config, uint64_t seed) {
  const std::unique_ptr<Transformer> model = make_model({.model = config.model});
  check_memory(config, *model, DType::kF32);
  model->parameters().initialize(seed);
  Random random = Random(seed).fork("coordinates");
  const auto tokens = [&] {
    std::vector<int32_t> ids(config.train.micro_batch() * config.model.context);
    for (int32_t& id : ids) id = static_cast<int32_t>(random.below(*config.model.vocab_size));
    return Tensor::from_ints({config.train.micro_batch(), config.model.context}, ids);
  };
  const ModelInput input{.tokens = {tokens()}, .source = {tokens()}};
  const Tensor targets = tokens();
  const auto activations = [&] {
    std::vector<Var> all;
    Hooks hooks;
    read_streams(hooks, config.model, [&](const Site&, const Var& x) { all.push_back(x); });
    ModelInput hooked = input;
    hooked.hooks = &hooks;
    all.push_back((*model)(hooked));
    return all;
  };

  const std::vector<Var> before = activations();
  Optimizer optimizer(model->parameters(), optimizer_settings(config));
  for (int step = 0; step < kCheckSteps; ++step) {
    Tape tape;
    tape.backward(mean(cross_entropy((*model)(input), targets)));
    optimizer.step(1);
  }
  std::vector<double> moved;
  for (const Var& after : activations()) {
    const Tensor change = (after - before[moved.size()]).value();
    moved.push_back(l2_norm(change) / std::sqrt(static_cast<double>(change.elements())));
  }
  return moved;
}

const char* parametrisation(bool mup) { return mup ? "muP" : "plain"; }

std::string place_name(const Movement& result, size_t place) {
  return place + 1 == result.by_layer.size() ? "logits" : fmt::format("layer {}", place);
}

}  // namespace

std::vector<Movement> check_coordinates(const Config& base, const std::vector<std::string>& widths,
                                        int64_t seeds) {
  const UseCompute in_use(choose_compute(base).in_f32());
  if (widths.size() < 2) refuse("--widths needs at least two values to compare");
  if (seeds < 1) refuse("a probe needs at least one seed");
  std::vector<Config> configs;
  for (const bool mup : {false, true}) {
    for (const std::string& width : widths) {
      Config& config = configs.emplace_back(at_width(base, width));
      config.model.base_width.reset();
      if (mup) config.model.base_width = base.model.base_width.value_or(configs[0].model.width);
      config.validate();
    }
  }
  std::vector<Movement> results;
  for (const Config& config : configs) {
    show_status(fmt::format("training model {}/{}", results.size() + 1, configs.size()));
    Movement result{config.model.width, config.model.base_width.has_value()};
    for (int64_t i = 0; i < seeds; ++i) {
      check_for_stop();
      const std::vector<double> moved =
          movement_once(config, static_cast<uint64_t>(config.seed) + i);
      result.by_layer.resize(moved.size());
      for (size_t j = 0; j < moved.size(); ++j)
        result.by_layer[j] += moved[j] / static_cast<double>(seeds);
    }
    results.push_back(result);
  }
  std::ranges::stable_sort(results, {},
                           [](const Movement& m) { return std::pair(m.mup, m.width); });
  note(fmt::format("RMS change after {} steps; the mean over {} seed(s)", kCheckSteps, seeds));
  return results;
}

std::string movement_json(const std::vector<Movement>& results) {
  OrderedJson all = OrderedJson::array();
  for (const Movement& result : results) {
    all.push_back(
        {{"width", result.width},
         {"mup", result.mup},
         {"change_by_layer", std::vector(result.by_layer.begin(), result.by_layer.end() - 1)},
         {"logit_change", result.by_layer.back()}});
  }
  return all.dump();
}

Table movement_table(const std::vector<Movement>& results) {
  Table table = {{"model", "width"}};
  for (size_t place = 0; place < results[0].by_layer.size(); ++place)
    table[0].push_back(place_name(results[0], place));
  for (const Movement& result : results) {
    table.push_back({parametrisation(result.mup), std::to_string(result.width)});
    for (const double change : result.by_layer) table.back().push_back(short_number(change));
  }
  return table;
}

Page movement_page(const std::vector<Movement>& results) {
  std::vector<double> all;
  for (const Movement& result : results)
    all.insert(all.end(), result.by_layer.begin(), result.by_layer.end());
  std::vector<std::string> findings;
  std::vector<LineChart> charts;
  const size_t widths = results.size() / 2, places = results[0].by_layer.size();
  for (const size_t first : {size_t{0}, widths}) {
    const Movement &narrow = results[first], &wide = results[first + widths - 1];
    LineChart chart{fmt::format("Change in {} steps, {}", kCheckSteps, parametrisation(narrow.mup)),
                    "width",
                    "RMS change",
                    {},
                    true};
    chart.y_scale = Scale::fitting(all, true);
    // At most five layers, evenly spaced, and the logits.
    const size_t stride = (places + 3) / 5;
    for (size_t place = (places - 2) % stride; place < places;
         place += place + 2 < places ? stride : 1) {
      chart.series.push_back({place_name(narrow, place)});
      for (size_t i = first; i < first + widths; ++i) {
        chart.series.back().points.push_back(
            {static_cast<double>(results[i].width), results[i].by_layer[place]});
      }
    }
    charts.push_back(chart);
    findings.push_back(
        fmt::format("At width {}, the {} model's last layer moves {} times as far as at width {}, "
                    "and its logits {} times.",
                    wide.width, parametrisation(wide.mup),
                    short_number(wide.by_layer[places - 2] / narrow.by_layer[places - 2]),
                    narrow.width, short_number(wide.by_layer.back() / narrow.by_layer.back())));
  }
  findings.emplace_back("Where the lines are level, one learning rate suits every width.");
  Page page("Coordinate check");
  page.heading("Findings");
  page.list(findings);
  page.heading("Figures");
  page.figure("coordinates_plain", draw(charts[0]));
  page.figure("coordinates_mup", draw(charts[1]));
  page.heading("Values");
  page.table(movement_table(results));
  return page;
}

}  // namespace tapeformer
