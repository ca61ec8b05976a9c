#include "train/models/model.h"

#include <algorithm>
#include <cmath>

#include "autograd/tape.h"
#include "core/check.h"
#include "train/data/batch.h"
#include "train/formats/generation_config.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/models/loading.h"
#include "train/tasks/generation.h"
#include "train/tasks/transcriber.h"

namespace tapeformer {
namespace {

// Where two logits are nearly equal, bf16's rounding can choose the other token, and all the text
// after it would then differ from other tools'.
Compute compute_for_use(const Config& config) {
  const Compute fastest = choose_compute(config);
  return config.train.precision == PrecisionChoice::kAuto ? fastest.in_f32() : fastest;
}

StoredModel untrained(const Config& config) {
  if (!config.model.vocab_size) refuse("a model with no tokenizer needs model.vocab_size");
  return {.config = config, .read_weights = [seed = config.seed](Transformer& model) {
            model.parameters().initialize(seed);
          }};
}

// A published model of speech may come with its language fixed.
StoredModel with_declared_language(StoredModel source) {
  Config& config = source.config;
  if (config.model.input() != InputKind::kAudio || !source.tokenizer || known_language(config))
    return source;
  if (const auto code = declared_language(source.metadata, *source.tokenizer)) {
    config.objective.language = *code;
    config.objective.language_is_declared = true;
  }
  return source;
}

std::vector<Random> randoms_for(size_t prompts, const Model::Sampling& sampling) {
  return std::vector(prompts, Random(sampling.seed).fork("sample"));
}

GenerationOptions options_of(const Model::Sampling& sampling, std::span<Random> randoms) {
  return {.max_tokens = sampling.tokens,
          .slide = true,
          .sampling = sampling.options,
          .randoms = randoms};
}

}  // namespace

Model::Model(StoredModel stored) : compute_(compute_for_use(stored.config)) {
  const UseCompute in_use(compute_.in_f32());
  stored = with_declared_language(std::move(stored));
  if (stored.tokenizer) task_ = task_of(stored);
  transformer_ = load_transformer(stored);
  stored.read_weights = {};  // these hold the file open
  stored.load_with_adapters = {};
  stored_ = std::make_shared<StoredModel>(std::move(stored));
}

Model::Model(const Config& config) : Model(untrained(config)) {}

Model::Model(const ModelConfig& config, uint64_t seed)
    : Model(Config{.seed = static_cast<int64_t>(seed),
                   .model = config,
                   .train = {.device = current_device()}}) {}

Model Model::load(const std::filesystem::path& path, const std::vector<std::string>& settings) {
  return Model(open_model(path, settings));
}

void Model::save(const std::filesystem::path& file) const {
  const UseCompute in_use(compute_.in_f32());
  save_model(file, *stored_, *transformer_);
}

const Config& Model::config() const { return stored_->config; }

const Task& Model::task() const {
  stored_->text_tokenizer();
  return *task_;
}

StoredModel Model::snapshot() const {
  StoredModel source = *stored_;
  source.stored_vocabulary = {};
  source.read_weights = [own = transformer_](Transformer& model) {
    model.parameters().allocate();
    for (const Parameter& parameter : model.parameters().all()) {
      std::ranges::copy(own->parameters().find(parameter.spec().name).var().value().floats(),
                        parameter.var().value().mutable_floats().begin());
    }
  };
  return source;
}

void Model::check_ids(const Ids& ids) const {
  const int64_t size = *config().model.vocab_size;
  for (const int32_t id : ids) {
    if (id < 0 || id >= size) refuse("the id {} is not one of the {} tokens", id, size);
  }
}

Ids Model::encode(const std::string& text) const {
  return task().framed(task().tokenizer().encode(text));
}

std::string Model::decode(const Ids& ids) const {
  check_ids(ids);
  return task().tokenizer().decode(ids);
}

Ids Model::sequence_of(const std::string& text) const {
  const Ids ids = encode(text);
  return ids.empty() ? task().prompting().prompt({}).tokens : ids;
}

Example Model::example(const Ids& ids, const std::optional<Ids>& decoder_ids) const {
  if (ids.empty() || (decoder_ids && decoder_ids->empty()))
    refuse("a sequence needs at least one id");
  check_ids(ids);
  Example example;
  example.prefix = static_cast<int32_t>(ids.size());
  example.tokens = ids;
  if (config().model.family != Family::kEncoderDecoder) {
    if (decoder_ids) refuse("decoder ids are for an encoder-decoder, and this model has one stack");
    return example;
  }
  if (!decoder_ids && !task_) refuse("this model has no tokenizer, so it needs decoder ids too");
  example.source =
      std::exchange(example.tokens, decoder_ids ? *decoder_ids : Ids{task_->special().start});
  check_ids(example.tokens);
  return example;
}

void Model::sample(const std::string& prompt, const Sampling& sampling,
                   const std::function<void(const std::string&)>& write) const {
  sample({&prompt, 1}, sampling, [&](int64_t, const std::string& piece) { write(piece); });
}

void Model::sample_ids(const Ids& prompt, const Sampling& sampling,
                       const std::function<void(int32_t)>& write) const {
  sample_ids({&prompt, 1}, sampling, [&](int64_t, int32_t id) { write(id); });
}

void Model::sample(std::span<const std::string> prompts, const Sampling& sampling,
                   const std::function<void(int64_t, const std::string&)>& write) const {
  check_has_head(*stored_);
  const UseCompute in_use(compute_);
  const Prompting& prompting = task().prompting();
  const Tokenizer& tokenizer = task().tokenizer();
  std::vector<Ids> texts;
  std::vector<TextStream> streams;
  for (const std::string& prompt : prompts) {
    texts.push_back(tokenizer.encode(prompt));
    streams.emplace_back(tokenizer, prompting.answers() ? Ids() : texts.back());
  }
  std::vector<Random> randoms = randoms_for(prompts.size(), sampling);
  GenerationOptions options = options_of(sampling, randoms);
  options.on_token = [&](const Draft& draft) {
    write(draft.prompt, streams[draft.prompt].feed(draft.answer.back()));
  };
  continue_texts(prompting, *transformer_, texts, options, sampling.hooks);
  for (int64_t i = 0; i < std::ssize(streams); ++i) write(i, streams[i].finish());
}

void Model::sample_ids(std::span<const Ids> prompts, const Sampling& sampling,
                       const std::function<void(int64_t, int32_t)>& write) const {
  check_has_head(*stored_);
  const UseCompute in_use(compute_);
  if (!config().model.predicts_tokens())
    refuse("this model gives labels or vectors, and no tokens");
  std::vector<Prompt> inputs;
  for (const Ids& ids : prompts) {
    const Example input = example(ids);
    inputs.push_back({input.tokens, input.source});
  }
  std::vector<Random> randoms = randoms_for(prompts.size(), sampling);
  GenerationOptions options = options_of(sampling, randoms);
  if (task_) options.ends = task_->special().ends;
  options.on_token = [&](const Draft& draft) { write(draft.prompt, draft.answer.back()); };
  generate(*transformer_, inputs, options, sampling.hooks);
}

std::vector<std::vector<Candidate>> Model::fill(const std::string& prompt, int64_t count) const {
  check_has_head(*stored_);
  const UseCompute in_use(compute_);
  return task().predicting().fill(*transformer_, prompt, count);
}

void Model::transcribe(const std::filesystem::path& file, const TranscriberOptions& options,
                       const std::function<void(const Utterance&)>& write) const {
  if (config().model.input() != InputKind::kAudio)
    refuse("this model reads text, and transcribe needs one of speech, such as Whisper");
  const UseCompute in_use(compute_);
  const TranscriberOptions own{options.language ? options.language : known_language(config()),
                               options.timestamps};
  Transcriber(*transformer_, task().tokenizer(), own).transcribe(file, [&](const Utterance& said) {
    write(said);
    if (said.truncated) {
      note(fmt::format("{}: the text from {:.1f} to {:.1f} seconds is cut off at model.context",
                       file.string(), said.start, said.end));
    }
  });
}

}  // namespace tapeformer
