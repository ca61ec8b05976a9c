#include "train/models/export_check.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "autograd/tape.h"
#include "nn/inputs.h"
#include "train/config/config_value.h"
#include "train/data/batch.h"
#include "train/formats/exported_tokenizer.h"
#include "train/formats/generation_config.h"
#include "train/formats/hugging_face.h"
#include "train/formats/hugging_face_files.h"
#include "train/formats/peft.h"
#include "train/io/progress.h"
#include "train/models/loading.h"
#include "train/tasks/transcriber.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// Ids from all over a vocabulary.
Ids spread_ids(int64_t count, int64_t vocabulary) {
  constexpr int64_t kLargePrime = 1'000'003;
  Ids ids;
  for (int64_t i = 1; i <= count; ++i)
    ids.push_back(static_cast<int32_t>(i * kLargePrime % vocabulary));
  return ids;
}

// Whatever keys it has beyond ours were accepted when the model was first read.
StoredModel reopened(const fs::path& path, const StoredModel& source) {
  const Silence silence(true);
  StoredModel again = open_model(path, {"init_ignore='*'"});
  again.config.train.device = source.config.train.device;
  again.config.train.threads = source.config.train.threads;
  return again;
}

// What the first stack would read for a few texts, one after another.
Ids probe_ids(const StoredModel& source, const std::vector<std::string>& texts) {
  const std::shared_ptr<const Task> task = make_task(source.config, *source.tokenizer);
  Ids all;
  for (const std::string& text : texts) {
    try {
      all = joined({all, task->framed(source.tokenizer->encode(text))});
    } catch (const InputError&) {  // a `char` or `word` model may lack some of it
      all.push_back(SpecialTokens::kAbsent);
    }
  }
  return all;
}

bool gives_same_ids(const StoredModel& source, const StoredModel& again) {
  if (!source.tokenizer) return true;
  // Without the library that runs a foreign tokenizer, neither side has ids to compare.
  if (!again.tokenizer)
    return source.tokenizer->is_foreign() &&
           probe_ids(source, {"a"}) == Ids{SpecialTokens::kAbsent};
  const Tokenizer& tokenizer = *source.tokenizer;
  const Ids& added = tokenizer.tables().added;
  Ids ordinary = spread_ids(200, tokenizer.size());
  std::erase_if(ordinary, [&](int32_t id) { return std::ranges::count(added, id) > 0; });
  std::vector<std::string> texts = {"It's 2024:  Café,\n\tмир 你好 ", tokenizer.decode(ordinary),
                                    tokenizer.decode(added)};
  if (is_tagger(source.config.model)) {  // it reads words, each after one space
    std::istringstream words(texts[0] + texts[1]);
    texts.clear();
    for (std::string word; words >> word;) texts.push_back(" " + word);
  }
  return probe_ids(source, texts) == probe_ids(again, texts);
}

// The length of the difference, as a share of the length of `expected` if that is over 1.
double relative_error(const Tensor& expected, const Tensor& actual) {
  if (expected.shape() != actual.shape()) return INFINITY;
  const std::span<const float> wanted = expected.floats(), given = actual.floats();
  double error = 0, size = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    error += std::pow(double{wanted[i]} - given[i], 2);
    size += std::pow(double{wanted[i]}, 2);
  }
  return std::sqrt(error / std::max(1.0, size));
}

[[noreturn]] void refuse_adapter(const std::string& cause) {
  refuse("{}. Export this model as hf, which merges the adapter into it", cause);
}

void check_frozen_weights(const StoredModel& base, const std::string& name,
                          const Transformer& adapted) {
  const std::unique_ptr<Transformer> model = load_transformer(base);
  for (const Parameter& parameter : adapted.parameters().all()) {
    const Parameter stored = model->parameters().find(parameter.spec().name);
    if (stored && parameter.frozen() &&
        !std::ranges::equal(stored.var().value().floats(), parameter.var().value().floats())) {
      refuse_adapter(fmt::format("the base model, {}, has changed since this run began: {} differs",
                                 name, parameter.spec().name));
    }
  }
}

// The tokens with which training closed each answer.
Ids taught_ends(const StoredModel& source) {
  const std::string layout =
      make_task(source.config, *source.tokenizer)->prompting().chat_template();
  if (layout.empty()) return {};
  const SpecialTokens special(*source.tokenizer);
  Ids ends = special.ends;
  std::erase_if(ends, [&](int32_t id) {
    return layout.find(source.tokenizer->bytes_of(id)) == std::string::npos;
  });
  if (ends.empty() || layout.find("eos_token") != std::string::npos) ends.push_back(special.end);
  return ends;
}

void check_base_settings(const StoredModel& base, const std::string& name,
                         const StoredModel& source) {
  const bool has_file = base.metadata.files.contains("generation_config.json");
  const char* file = has_file ? "generation_config.json" : "config.json";
  const Json settings = base.metadata.json(file);
  const Json& stops = member(settings, "eos_token_id");
  for (const int32_t id : taught_ends(source)) {
    if (std::find(stops.begin(), stops.end(), id) != stops.end()) continue;
    refuse_adapter(fmt::format(
        "this run ends an answer with {}, but PEFT takes its end tokens from the base, and would "
        "not stop: eos_token_id in the {} of {} lacks {}",
        source.tokenizer->bytes_of(id), file, name, id));
  }
  const ModelConfig& model = source.config.model;
  const Ids& closing = source.tokenizer->tables().after;
  if (model.pooling == Pooling::kLast && !model.labels.empty() && !closing.empty() &&
      member(base.metadata.json("config.json"), "pad_token_id") == closing.back() &&
      classifier_padding_id(*source.tokenizer) != closing.back()) {
    refuse_adapter(fmt::format(
        "this run classifies a text by its last token, {}, which PEFT would pass over: it is the "
        "pad_token_id of {}",
        source.tokenizer->bytes_of(closing.back()), name));
  }
  const std::optional<std::string> language = trained_language(source);
  if (!language || SpeechTokens(*source.tokenizer).languages.size() == 1) return;
  if (declared_language(base.metadata, *source.tokenizer) == language) return;
  refuse_adapter(fmt::format(
      "this run has objective.language: {0}, but PEFT takes its language from the base, and would "
      "guess one: the generation_config.json of {1} lacks \"language\": \"{0}\"",
      *language, name));
}

}  // namespace

Tensor probe_outputs(const Transformer& model) {
  constexpr int64_t kLongestProbe = 48;
  const ModelConfig& config = model.config();
  const Example example{spread_ids(std::min(config.context, kLongestProbe), *config.vocab_size)};
  ModelInput input = collate(std::span(&example, 1)).input;
  if (config.family == Family::kEncoderDecoder) input.source = made_up_input(config, kLongestProbe);
  const NoTape no_tape;
  const Precision exact(DType::kF32);
  return model(input).value();
}

void check_read_back(const fs::path& folder, const StoredModel& source, const Tensor& expected,
                     NumberFormat format) try {
  // As NumberFormat. f16 rounds a weight by up to 0.05% and bf16 by 0.4%, and layers compound that.
  constexpr std::array kTolerances = {3e-4, 2e-2, 1.5e-1};
  StoredModel again = reopened(folder, source);
  if (!gives_same_ids(source, again)) refuse("its tokenizer gives other ids");
  if (again.config.model.labels != source.config.model.labels) refuse("it has other labels");
  // Rows that only pad the vocabulary are read if the model has them.
  again.config.model.vocab_size =
      std::min(source.config.model.vocab_size,
               std::max(again.config.model.vocab_size, again.stored_vocabulary));
  const double error = relative_error(expected, probe_outputs(*load_transformer(again)));
  const double tolerance = kTolerances.at(static_cast<size_t>(format));
  if (!(error <= tolerance)) {
    refuse("its outputs are off by {:.2g}%, where rounding explains {:.2g}%{}", 100 * error,
           100 * tolerance, format == NumberFormat::kF32 ? "" : ". Use --dtype f32");
  }
} catch (const InputError& error) {
  refuse("nothing was written, as the export was read back and failed its check: {}", error.what());
}

std::string checked_base(const StoredModel& source, const Transformer& adapted) {
  const fs::path start = source.config.init_from.empty() ? "" : source.config.init_from[0];
  const bool on_hub = start.native().starts_with(kHubPrefix);
  if (start.empty() ||
      !(on_hub || fs::exists(start / "config.json") || PeftAdapter::is_at(start))) {
    refuse_adapter(
        fmt::format("an adapter needs a Hugging Face model as its base, and init_from was {}{}",
                    start.empty() ? "not set" : start.string(),
                    start.empty() || fs::exists(start) ? "" : ", which is gone"));
  }
  std::string name =
      on_hub ? start.string().substr(kHubPrefix.size()) : fs::absolute(start).string();
  StoredModel base = reopened(start, source);
  if (std::ranges::any_of(base.read_from, PeftAdapter::is_at)) {
    refuse_adapter(fmt::format(
        "an adapter needs a whole model as its base, and init_from was {}, an adapter itself",
        name));
  }
  const int64_t base_tokens =
      base.tokenizer ? base.tokenizer->size() : base.stored_vocabulary.value_or(0);
  if (base_tokens < source.config.model.vocab_size)
    refuse_adapter("this run added tokens to its base, and an adapter has no place for them");
  if (const ModelConfig& model = source.config.model;
      model.has_pooler() &&
      declared_pooling(base.metadata).value_or(model.pooling) != model.pooling)
    refuse_adapter(fmt::format(
        "PEFT would pool as the config.json of {} says, and this run has another model.pooling",
        name));
  base.config.model.vocab_size = source.config.model.vocab_size;
  if (source.tokenizer) check_base_settings(base, name, source);
  check_frozen_weights(base, name, adapted);
  return name;
}

}  // namespace tapeformer
