#include "train/models/text_model.h"

#include <algorithm>
#include <cmath>

#include "autograd/tape.h"
#include "core/check.h"
#include "train/data/batch.h"
#include "train/formats/generation_config.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/tasks/generation.h"

namespace tapeformer {
namespace {

// Where two logits are nearly equal, bf16's rounding can choose the other token, and all the text
// after it would then differ from other tools'.
DType writing_precision(const Config& config) {
  const DType fastest = prepare_device(config);
  return config.train.precision == PrecisionChoice::kAuto ? DType::kF32 : fastest;
}

Config config_for_use(const ModelSource& source) {
  Config config = source.config;
  config.model.context = source.row_limit();
  return config;
}

// A published model of speech may come with its language fixed.
ModelSource with_declared_language(ModelSource source) {
  Config& config = source.config;
  if (config.model.mel_bins == 0 || !source.tokenizer || known_language(config)) return source;
  if (const auto code = declared_language(source.metadata, *source.tokenizer)) {
    config.objective.language = *code;
    config.origins["objective.language"] = "generation_config.json";
  }
  return source;
}

Task::Choose chooser(const TextModel::Sampling& sampling) {
  return [options = sampling.options,
          random = Random(sampling.seed).fork("sample")](std::span<const float> logits) mutable {
    return sample_token(logits, options, random);
  };
}

}  // namespace

TextModel::TextModel(ModelSource source)
    : source_(with_declared_language(std::move(source))),
      task_(source_.tokenizer ? make_task(config_for_use(source_), *source_.tokenizer) : nullptr),
      model_(load_model(source_)),
      precision_(writing_precision(config())) {
  source_.read_weights = {};  // these hold the file open
  source_.load_with_adapters = {};
}

TextModel TextModel::untrained(const Config& config) {
  if (!config.model.vocab_size) refuse("a model with no tokenizer needs model.vocab_size");
  ModelSource source;
  source.config = config;
  source.read_weights = [&](Transformer& model) { model.parameters().initialize(config.seed); };
  return TextModel(std::move(source));
}

const Task& TextModel::task() const {
  tokenizer_of(source_);
  return *task_;
}

ModelSource TextModel::as_source() const {
  ModelSource source = source_;
  source.stored_vocabulary = {};
  source.read_weights = [own = model_](Transformer& model) {
    model.parameters().allocate();
    for (const Parameter& parameter : model.parameters().all()) {
      std::ranges::copy(own->parameters().find(parameter.spec().name).var().value().floats(),
                        parameter.var().value().mutable_floats().begin());
    }
  };
  return source;
}

void TextModel::check_ids(const Ids& ids) const {
  const int64_t size = *config().model.vocab_size;
  for (const int32_t id : ids) {
    if (id < 0 || id >= size) refuse("the id {} is not one of the {} tokens", id, size);
  }
}

Ids TextModel::encode(const std::string& text) const {
  return task().framed(task().tokenizer().encode(text));
}

std::string TextModel::decode(const Ids& ids) const {
  check_ids(ids);
  return task().tokenizer().decode(ids);
}

Ids TextModel::sequence_of(const std::string& text) const {
  const Ids ids = encode(text);
  return ids.empty() ? task().prompt({}).tokens : ids;
}

Example TextModel::example(const Ids& ids, const std::optional<Ids>& decoder_ids) const {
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

void TextModel::sample(const std::string& prompt, const Sampling& sampling,
                       const std::function<void(const std::string&)>& write) const {
  check_has_head();
  const Precision precision(precision_);
  const Tokenizer& tokenizer = task().tokenizer();
  const Ids ids = tokenizer.encode(prompt);
  TextStream stream(tokenizer, task_->answers() ? Ids() : ids);
  task_->generate(
      *model_, ids, sampling.tokens, chooser(sampling),
      [&](int32_t token) { write(stream.feed(token)); }, sampling.hooks);
  write(stream.finish());
}

void TextModel::sample_ids(const Ids& prompt, const Sampling& sampling,
                           const Task::OnToken& write) const {
  check_has_head();
  const Precision precision(precision_);
  if (!config().model.predicts_tokens())
    refuse("this model gives labels or vectors, and no tokens");
  const Example input = example(prompt);
  SpanLimits limits{.most = sampling.tokens, .hooks = sampling.hooks};
  if (task_) limits.ends = task_->special().ends;
  write_span(*model_, {input.tokens, input.source}, limits, chooser(sampling), write);
}

std::vector<std::vector<Candidate>> TextModel::fill(const std::string& prompt,
                                                    int64_t count) const {
  check_has_head();
  const Precision precision(precision_);
  return task().fill(*model_, prompt, count);
}

void TextModel::transcribe(const std::filesystem::path& file, const TranscriberOptions& options,
                           const std::function<void(const Utterance&)>& write) const {
  if (config().model.mel_bins == 0)
    refuse("this model reads text, and transcribe needs one of speech, such as Whisper");
  const Precision precision(precision_);
  const TranscriberOptions own{options.language ? options.language : known_language(config()),
                               options.timestamps};
  Transcriber(*model_, task().tokenizer(), own).transcribe(file, [&](const Utterance& said) {
    write(said);
    if (said.truncated) {
      note(fmt::format("{}: the text from {:.1f} to {:.1f} seconds is cut off at model.context",
                       file.string(), said.start, said.end));
    }
  });
}

}  // namespace tapeformer
