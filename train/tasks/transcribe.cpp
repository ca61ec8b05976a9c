// Speech to text: clips of audio with their transcripts.

#include <set>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "core/platform.h"
#include "train/data/audio.h"
#include "train/io/files.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/tasks/fitted_context.h"
#include "train/tasks/loss.h"
#include "train/tasks/row_task.h"
#include "train/tasks/text_task.h"
#include "train/tasks/transcriber.h"
#include "train/tasks/word_errors.h"

namespace tapeformer {
namespace {

Column audio_column() {
  return {"audio", "the header", {}, {{"file_name"}, {"audio"}, {"path", "file"}}};
}

std::filesystem::path audio_file(const Row& row) { return row.folder / row.text("audio"); }

class Transcribe : public RowTask {
 public:
  using RowTask::RowTask;

  Loss loss(const Transformer& model, const Batch& batch) const override {
    return StandardTask::loss(model,
                              encoder_is_fixed(model, batch) ? with_memory(model, batch) : batch);
  }

  Score score(const Transformer& model, const Batch& batch) const override {
    const std::span<const Example> examples = batch.examples;
    Score score{.metrics = {{"wer", {}}, {"exact_match", {}}}};
    const auto judge = [&](const Example& example, const std::string& text) {
      const auto [errors, words] = word_errors(example.clip->transcript, text);
      score.metrics["wer"] += {static_cast<double>(errors), static_cast<double>(words)};
      score.metrics["exact_match"] += {errors == 0 ? 1.0 : 0.0, 1};
    };
    std::vector<Example> fitting;
    for (const Example& example : examples) {
      if (example.truncated) {
        judge(example, heard_in(model, example.clip->file).text);
      } else {
        fitting.push_back(example);
      }
    }
    if (fitting.empty()) return score;
    Batch heard = with_memory(model, fitting.size() == examples.size() ? batch : collate(fitting));
    const Var memory(heard.input.memory);
    heard.input.hooks = batch.input.hooks;
    if (heard.input.hooks != nullptr) heard.input.memory = {};
    score.loss = {predict_tokens(model, heard).nats, static_cast<double>(count_targets(fitting))};
    for (int64_t i = 0; i < std::ssize(fitting); ++i) {
      const Ids written = transcriber(model).decode(slice(memory, 0, i, i + 1).value(), false);
      judge(fitting[i], text_of(written));
      score.bytes += static_cast<double>(text_of(fitting[i].targets).size());
    }
    return score;
  }

  std::string show(const Example& example) const override {
    return example.clip->file.filename().string() + " → " + StandardTask::show(example);
  }

  Columns input_columns(const DataConfig& /*data*/) const override { return {audio_column()}; }

  std::vector<OrderedJson> predict(const Transformer& model, std::span<const Row> rows,
                                   int64_t /*tokens*/) const override {
    std::vector<OrderedJson> results;
    for_rows(rows, [&](const Row& row, int64_t) {
      const Utterance all = heard_in(model, audio_file(row));
      results.emplace_back()["text"] = tidy_transcript(all.text);
      mark_if_truncated(results.back(), all.truncated);
    });
    return results;
  }

 private:
  Transcriber transcriber(const Transformer& model) const {
    return {model, tokenizer_, {known_language(config_)}};
  }

  Utterance heard_in(const Transformer& model, const std::filesystem::path& file) const {
    Utterance all;
    transcriber(model).transcribe(file, [&](const Utterance& said) {
      all.text += said.text;
      all.truncated = all.truncated || said.truncated;
    });
    return all;
  }

  std::string text_of(Ids ids) const {
    std::erase_if(ids, [&](int32_t id) { return tokenizer_.is_special(id); });
    return tokenizer_.decode(ids);
  }

  static bool encoder_is_frozen(const Transformer& model) {
    return std::ranges::all_of(model.parameters().all(), [](const Parameter& parameter) {
      return parameter.frozen() || !parameter.spec().name.starts_with("encoder.");
    });
  }
  static bool encoder_is_fixed(const Transformer& model, const Batch& batch) {
    const bool drops = batch.input.dropout_keys && model.config().dropout > 0;
    return encoder_is_frozen(model) && !drops && batch.input.hooks == nullptr;
  }

  // A frozen encoder's outputs are kept, while they take less than a quarter of the machine's
  // memory.
  Batch with_memory(const Transformer& model, Batch batch) const {
    const NoTape no_tape;
    std::vector<Var> outputs;
    for (int64_t i = 0; i < std::ssize(batch.examples); ++i) {
      Tensor& kept = batch.examples[i].clip->encoded;
      outputs.push_back(
          kept ? Var(kept)
               : model.encode(
                     {.features = slice(Var(batch.input.source.features), 0, i, i + 1).value()}));
      if (kept || !encoder_is_frozen(model) || kept_bytes_ > platform::memory_limit_bytes() / 4)
        continue;
      kept = outputs.back().value();
      kept_bytes_ += kept.elements() * size_of(kept.dtype());
    }
    batch.input.memory = concat(outputs, 0).value();
    return batch;
  }

  // Whisper's text starts with a space, unless that would be a token of its own.
  Ids encode_transcript(const std::string& text, const SpeechTokens& tokens) const {
    const Ids spaced = tokenizer_.encode(" " + text);
    return std::ranges::count(tokens.suppressed_first, spaced.front()) > 0 ? tokenizer_.encode(text)
                                                                           : spaced;
  }

  // Nothing says which of a long clip's words belong to which window, so it cannot be trained on.
  // In scoring it has no loss, but is transcribed whole for its word errors.
  std::unique_ptr<Dataset> examples_of(const Split& split, Need need) const override {
    const SpeechTokens tokens(tokenizer_);
    const Ids prefix = tokens.prefix(tokens.language(key<std::string>("language")), false);
    const bool is_training = need == Need::kFullWindow;
    if (is_training && !tokens.languages.empty())
      note(fmt::format("the language of {} is taken as {} (objective.language)", split.name,
                       config_.objective.language));
    std::vector<Example> examples;
    std::vector<std::string> too_long;
    for_rows(split, [&](const Row& row, int64_t number) {
      show_status(fmt::format("reading clip {}/{}", number + 1, split.end - split.begin));
      const auto clip = std::make_shared<Clip>(audio_file(row), config_.model);
      clip->transcript = tidy_transcript(row.text("transcript"));
      Example example =
          shifted(joined({prefix, encode_transcript(clip->transcript, tokens), {tokens.end}}), 1);
      if (!clip->fits() || std::ssize(example.tokens) > example_length()) {
        too_long.push_back(fmt::format("{} ({})", row.text("audio"), row.place));
        example = {.tokens = {tokens.start}, .targets = {kNoTarget}, .truncated = true};
      }
      example.row = number;
      example.clip = clip;
      examples.push_back(std::move(example));
    });
    if (too_long.empty()) return dataset_of_rows(split, std::move(examples));
    const std::string problem =
        fmt::format("{} has {} of over {} seconds, or of over {} tokens (model.context): {}",
                    split.name, counted(std::ssize(too_long), "clip"),
                    static_cast<double>(window_samples(config_.model)) / kSampleRate,
                    example_length(), first_few(too_long));
    if (is_training) {
      refuse("{}. Cut each into shorter clips with their own words, or remove its row{}", problem,
             config_.init_from.empty()
                 ? ". Or raise model.encoder_context, of which 50 are a second"
                 : "");
    }
    note(problem + ". Such a clip counts in wer, and not in the loss");
    return dataset_of_rows(split, std::move(examples));
  }

  mutable int64_t kept_bytes_ = 0;
};

// A folder's rows are in its metadata files, as in Hugging Face's `audiofolder`.
std::shared_ptr<Source> open_clips(const Paths& paths, const Paths& files,
                                   const DataConfig& config) {
  Paths tables;
  std::set<std::filesystem::path> others;
  for (const std::filesystem::path& file : files) {
    if (std::ranges::count(paths, file) > 0 ||
        case_folded(file.filename().string()).starts_with("metadata.")) {
      tables.push_back(file);
    } else {
      others.insert(file.lexically_normal());
    }
  }
  if (tables.empty())
    refuse("{} has no metadata.csv. That needs the columns file_name and transcription",
           paths[0].string());
  const Column transcript{"transcript",
                          "data.text_field",
                          config.text_field,
                          {{"transcription", "transcript"}, {"text", "sentence"}},
                          Column::kRequiredOrLast};
  const auto read = [&](const DataFile& file) {
    RowStream rows = stream_rows(file, config, {audio_column(), transcript});
    rows.next = [&others, next = rows.next] {
      std::optional<Row> row = next();
      if (!row || is_blank(row->text("audio"))) return row;
      others.erase(audio_file(*row).lexically_normal());
      if (!std::filesystem::is_regular_file(audio_file(*row)))
        row->reject("there is no file " + audio_file(*row).string());
      // So that resuming notices a change, and the split knows a copy.
      row->values["checksum"] = checksum(read_file(audio_file(*row)));
      return row;
    };
    return rows;
  };
  auto source =
      std::make_shared<RowSource>(identify_rows(tables, config), config, read,
                                  RowRules{.ignored_in_copies = {"audio"}, .more_text = " "});
  std::vector<std::string> unused;
  unused.reserve(others.size());
  for (const std::filesystem::path& file : others) unused.push_back(file.filename());
  if (!unused.empty())
    note(fmt::format("skipped {} that no row names: {}", counted(std::ssize(unused), "file"),
                     first_few(unused)));
  return source;
}

}  // namespace

void fit_audio_window(Config& config, const Corpus& corpus) {
  constexpr int64_t kWhispersWindow = 1500, kPositionsPerSecond = kSampleRate / kPositionStep;
  if (!config.init_from.empty() || config.model.encoder_context) return;
  int64_t longest = 0;
  for (const Split& split : {corpus.training, corpus.validation}) {
    for_rows(split, [&](const Row& row, int64_t) {
      longest = std::max(longest, Clip(audio_file(row), config.model).length(kWhispersWindow));
    });
  }
  const int64_t seconds =
      (std::min(longest, kWhispersWindow) + kPositionsPerSecond - 1) / kPositionsPerSecond;
  config.model.encoder_context =
      longest <= config.model.context
          ? config.model.context
          : std::max(config.model.context, seconds * kPositionsPerSecond);
}

TaskKind transcribe_task() {
  return {.name = "transcribe",
          .make = construct<Transcribe>,
          .families = {Family::kEncoderDecoder},
          .tokens =
              [](const Config&) {
                return std::vector<std::string>{SpeechTokens::kStart, SpeechTokens::kNoTimestamps};
              },
          .open = open_clips,
          .draws_in_epochs = true,
          .input = InputKind::kAudio};
}

}  // namespace tapeformer
