#include "train/runs/data_size.h"

#include <cmath>

#include "train/data/epoch_order.h"
#include "train/data/mixture.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

std::string format_tokens_and_passes(const OrderedJson& size) {
  const double passes = size["passes"];
  const std::string number =
      passes < 100 ? fmt::format("{:.3g}", passes) : with_commas(std::llround(passes));
  const OrderedJson& held_out = size["validation_tokens"];
  return fmt::format("{} tokens for training{}; {} pass{}", with_commas(size["tokens"]),
                     held_out.is_null() ? "" : " and " + with_commas(held_out) + " for validation",
                     number, number == "1" ? "" : "es");
}

}  // namespace

OrderedJson data_size(const RunSetup& run) {
  const TrainConfig& train = run.config.train;
  const auto steps = static_cast<double>(train.steps);
  const double examples = steps * static_cast<double>(train.batch_size);
  const int64_t tokens = run.training->tokens();
  double passes = run.training->passes(examples);
  if (const EpochOrder* order = run.training->epoch_order())
    passes = steps / static_cast<double>(order->steps_per_epoch(train.batch_size));

  const auto parts = Mixture::parts_of(*run.training);
  const auto held_out = Mixture::parts_of(*run.validation);
  OrderedJson sources = OrderedJson::array();
  if (!parts.empty()) passes = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Dataset& data = *parts[i].data;
    const double own = data.passes(parts[i].share * examples);
    passes += own * static_cast<double>(data.tokens()) / static_cast<double>(tokens);
    sources.push_back({{"name", parts[i].name},
                       {"share", parts[i].share},
                       {"tokens", data.tokens()},
                       {"validation_tokens",
                        held_out.empty() ? OrderedJson() : OrderedJson(held_out[i].data->tokens())},
                       {"passes", own}});
  }
  return {{"tokens", tokens},
          {"validation_tokens", run.validation->tokens()},
          {"passes", passes},
          {"sources", sources}};
}

std::string format_data_size(const OrderedJson& size) {
  std::string text = format_tokens_and_passes(size);
  for (const OrderedJson& source : size["sources"]) {
    text += fmt::format("\n  {}: {:.3g}% of the batches; {}", source["name"].get<std::string>(),
                        100 * source["share"].get<double>(), format_tokens_and_passes(source));
  }
  return text;
}

}  // namespace tapeformer
