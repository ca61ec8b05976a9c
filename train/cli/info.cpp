#include "nn/stack.h"
#include "train/cli/command.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/engine/cost.h"
#include "train/io/json.h"
#include "train/io/progress.h"
#include "train/models/compute.h"
#include "train/models/export.h"
#include "train/models/factory.h"
#include "train/models/loading.h"

namespace tapeformer::cli {
namespace {

// The first block of the stack that feeds the head.
OrderedJson block_parameters(const Transformer& model) {
  const Stack::Layer& block = model.last_stack().layers().front();
  const std::string prefix = block.module.name() + ".";
  int64_t attention = 0;
  int64_t ffn = 0;
  int64_t norms = 0;
  for (const Parameter& parameter : block.parameters) {
    const std::string& name = parameter.spec().name;
    int64_t& sublayer = name.starts_with(prefix + "ffn.") ? ffn : attention;
    (name.find("norm.") != std::string::npos ? norms : sublayer) +=
        parameter.spec().shape.elements();
  }
  return {
      {"attention", attention}, {"ffn", ffn}, {"norms", norms}, {"total", attention + ffn + norms}};
}

OrderedJson parameters_json(const Transformer& model) {
  OrderedJson all;
  for (const Parameter& parameter : model.parameters().all()) {
    all[parameter.spec().name] =
        parameter.spec().shape.str() + (parameter.frozen() ? " frozen" : "");
  }
  return all;
}

struct Info {
  Positionals given;
  bool json = false, parameters = false;

  Command describe() {
    std::vector<Option> options = given.as_config(
        {{"--parameters", &parameters, "List each parameter's name and shape instead"},
         {"--json", &json, "Print JSON"}});
    options.front().help = "A YAML file, or a MODEL";
    return {"info", "Count a model's parameters, work and memory, without building it",
            "configs/models/gpt2-small.yaml train.micro_batch_size=1", options};
  }

  int run() const {
    std::optional<StoredModel> stored;
    if (is_model(given.path)) stored = open_model(given.path, given.overrides);
    const Config config = stored ? stored->config : load_sized_config(given);
    const Tokenizer* tokenizer = stored && stored->tokenizer ? &*stored->tokenizer : nullptr;
    if (stored && tokenizer == nullptr)
      note("this model has no tokenizer that can be used, so it works from ids only");
    const std::unique_ptr<Transformer> made = make_model(config);
    const Transformer& model = *made;
    if (parameters) {
      print(format_result(parameters_json(model), json));
      return 0;
    }
    const UseCompute in_use(choose_compute(config));
    const DType precision = Precision::current();
    const double memory = training_memory_bytes(config, model, precision);
    const OrderedJson result = {{"parameters",
                                 {{"total", model.parameters().count()},
                                  {"active", std::llround(model.cost().parameters)},
                                  {"trainable", model.parameters().count_trainable()},
                                  {"block", block_parameters(model)}}},
                                {"vocab_size", *config.model.vocab_size},
                                {"flops_per_token", std::llround(training_flops_per_token(model))},
                                {"memory_mib", std::llround(memory / (1 << 20))},
                                {"memory_for",
                                 {{"micro_batch_size", config.train.micro_batch()},
                                  {"context", config.model.context},
                                  {"precision", name_of(precision)},
                                  {"optimizer", value_of(config, "optimizer.name")}}},
                                {"export_formats", export_formats(config.model, tokenizer)}};
    print(format_result(result, json));
    return 0;
  }
};

}  // namespace

Command info_command() { return make_command<Info>(); }

}  // namespace tapeformer::cli
