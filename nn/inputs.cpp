#include "nn/inputs.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/check.h"
#include "nn/audio_stem.h"

namespace tapeformer {
namespace {

Sequences made_up_text(const ModelConfig& config, int64_t most_tokens) {
  constexpr int64_t kLargePrime = 1'000'003;
  std::vector<int32_t> ids(std::min(most_tokens, config.source_context()));
  for (int64_t i = 0; i < std::ssize(ids); ++i)
    ids[i] = static_cast<int32_t>((i + 1) * kLargePrime % config.vocab_size.value_or(1));
  return {.ids = Tensor::from_ints({1, std::ssize(ids)}, ids)};
}

InputLayer audio_input_layer(const Module& root, const ModelConfig& config,
                             const Embedding& /*tokens*/) {
  return [stem = AudioStem(root, "encoder.stem", config), config](const Sequences& batch,
                                                                  const Pass& pass) {
    if (!batch.features) check_reads_text(config);
    return stem(Var(batch.features), pass);
  };
}

Sequences made_up_audio(const ModelConfig& config, int64_t /*most_tokens*/) {
  const Tensor features = Tensor::empty({1, 2 * config.source_context(), config.mel_bins});
  double angle = 0;
  for (float& value : features.mutable_floats()) value = static_cast<float>(std::sin(++angle));
  return {.features = features};
}

struct InputEntry {
  std::string_view name;
  std::string_view command;  // that takes such input
  InputLayer (*make_layer)(const Module& root, const ModelConfig&, const Embedding& tokens);
  Sequences (*make_up)(const ModelConfig&, int64_t most_tokens);
};

// In the order of InputKind.
const InputEntry& entry_of(InputKind kind) {
  static const std::array entries = {
      InputEntry{"text", "sample",
                 [](const Module&, const ModelConfig& config, const Embedding& tokens) {
                   return token_input_layer(config, tokens);
                 },
                 made_up_text},
      InputEntry{"audio", "transcribe", audio_input_layer, made_up_audio}};
  return entries.at(static_cast<size_t>(kind));
}

}  // namespace

InputLayer token_input_layer(const ModelConfig& config, const Embedding& tokens) {
  return [tokens, scale = static_cast<float>(config.embedding_scale)](const Sequences& batch,
                                                                      const Pass& /*pass*/) {
    const Shape& shape = batch.ids.shape();
    check(shape.rank() == 2 && shape.elements() > 0,
          "a model reads ids of [batch, length], not {}. An encoder-decoder needs a source too",
          shape);
    return tokens(batch.ids, scale);
  };
}

InputLayer make_input_layer(const Module& root, const ModelConfig& config,
                            const Embedding& tokens) {
  return entry_of(config.input()).make_layer(root, config, tokens);
}

std::string_view name_of(InputKind kind) { return entry_of(kind).name; }

void check_reads_text(const ModelConfig& config) {
  if (config.reads_text()) return;
  const InputEntry& own = entry_of(config.input());
  refuse("this model reads {}, and not text. Use {}", own.name, own.command);
}

Sequences made_up_input(const ModelConfig& config, int64_t most_tokens) {
  return entry_of(config.input()).make_up(config, most_tokens);
}

}  // namespace tapeformer
