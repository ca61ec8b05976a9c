#include "train/runs/info.h"

#include "nn/stack.h"
#include "train/config/config_keys.h"
#include "train/engine/cost.h"
#include "train/io/progress.h"
#include "train/models/compute.h"
#include "train/models/export_outlook.h"
#include "train/models/factory.h"
#include "train/models/resolve.h"

namespace tapeformer {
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

OrderedJson info_of(const StoredModel& source, bool by_parameter) {
  const Config& config = source.config;
  const std::unique_ptr<Transformer> made = make_model(config);
  const Transformer& model = *made;
  if (by_parameter) return parameters_json(model);
  const UseCompute in_use(choose_compute(config));
  const DType precision = Precision::current();
  const double memory = training_memory_bytes(config, model, precision);
  OrderedJson result = {{"parameters",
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
                          {"optimizer", value_of(config, "optimizer.name")}}}};
  result.update(export_outlook(source).json());
  return result;
}

// One that reads text as the config's tokenizer would, which is all that the exporters ask of it.
std::optional<Tokenizer> stand_in_tokenizer(const Config& config) try {
  const Silence silence(true);
  if (!config.init_from.empty()) return open_to_fine_tune(config).tokenizer;
  const std::string& kind = config.data.tokenizer;
  if (kind == "char" || kind == "byte") return Tokenizer::bytes();
  if (kind == "bpe") return Tokenizer::bpe(train_bpe({"aa aa aa"}, 257, config.data.bpe_pattern));
  if (kind == "word")
    return Tokenizer::words([](const Tokenizer::VisitText& visit) { visit("a"); });
  return Tokenizer::from_file(kind);
} catch (const InputError&) {  // sizing a model needs no tokenizer
  return std::nullopt;
}

}  // namespace

OrderedJson model_info(const StoredModel& model, bool by_parameter) {
  if (!model.tokenizer)
    note("this model has no tokenizer that can be used, so it works from ids only");
  return info_of(model, by_parameter);
}

OrderedJson config_info(const Request& request, bool by_parameter) {
  const Config config = resolve_shape(request);
  return info_of({config, stand_in_tokenizer(config)}, by_parameter);
}

}  // namespace tapeformer
