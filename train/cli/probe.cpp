#include "train/lab/probe.h"
#include "train/cli/command.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/io/json.h"
#include "train/io/progress.h"

namespace tapeformer::cli {
namespace {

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

struct Probe {
  Positionals given;
  std::string depths = "2,8,32";
  std::string placements = "pre,post";
  int64_t seeds = 8;
  std::string out;
  bool json = false;

  Command describe() {
    return {
        "probe", "Measure signal and gradient in untrained stacks",
        "configs/experiments/signal.yaml --depths 2,8,32,64 --placements pre,post --out probe.html",
        given.as_config({{"--depths", &depths, "Numbers of layers; by default 2,8,32"},
                         {"--placements", &placements, "Norm placements; by default pre,post"},
                         {"--seeds", &seeds, "How many to average over", false, 1, 10'000},
                         {"--out", &out, "Also write the plots to this HTML file"},
                         {"--json", &json, "Print JSON"}})};
  }

  int run() const {
    const Config base = load_sized_config(given);
    prepare_device(base);
    std::vector<Config> configs;
    for (const std::string& depth : split_list(depths)) {
      for (const std::string& placement : split_list(placements)) {
        apply_settings({{"model.layers", {{depth}}, "--depths"},
                        {"model.norm_placement", {{placement}}, "--placements"}},
                       configs.emplace_back(base));
        configs.back().validate();
      }
    }
    if (configs.empty()) refuse("--depths and --placements each need at least one value");
    std::vector<ProbeResult> results;
    OrderedJson all = OrderedJson::array();
    for (const Config& config : configs) {
      show_status(fmt::format("probing stack {} of {}", results.size() + 1, configs.size()));
      all.push_back(to_json(results.emplace_back(probe(config, seeds))));
    }
    note(fmt::format("init {}; mean ± deviation over {} seed(s)", value_of(base, "model.init"),
                     seeds));
    print(json ? all.dump() + "\n" : format_text_table(probe_table(results)));
    if (!out.empty()) probe_page(results).save(out);
    return 0;
  }
};

}  // namespace

Command probe_command() { return make_command<Probe>(); }

}  // namespace tapeformer::cli
