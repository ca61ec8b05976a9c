// Speech to text: clips of audio with their transcripts.

#include <numeric>
#include <set>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "core/machine.h"
#include "train/data/audio.h"
#include "train/io/files.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/tasks/row_task.h"
#include "train/tasks/text_task.h"
#include "train/tasks/token_loss.h"
#include "train/tasks/transcriber.h"
#include "train/tokenizers/splitter.h"

namespace tapeformer {
namespace {

using Words = std::vector<std::string>;

// Case and punctuation are not errors.
Words spoken_words(const std::string& text) {
  static const Splitter splitter(R"([\p{L}\p{M}\p{N}]+(?:'[\p{L}]+)*)", Splitter::kDropGaps);
  Words words;
  splitter.split(case_folded(valid_utf8(text)),
                 [&](std::string_view word) { words.emplace_back(word); });
  return words;
}

// The fewest substitutions, insertions and deletions that turn one into the other.
double edit_distance(const Words& a, const Words& b) {
  std::vector<double> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const std::string& word : a) {
    double diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const double best = std::min({diagonal + (word == b[j] ? 0 : 1), row[j] + 1, row[j + 1] + 1});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

Column audio_column() {
  return {"audio", "the header", {}, {{"file_name"}, {"audio"}, {"path", "file"}}};
}

std::filesystem::path audio_file(const Row& row) { return row.folder / row.text("audio"); }

class Transcribe : public RowTask {
 public:
  using RowTask::RowTask;

  Var loss(const Transformer& model, const Batch& batch) const override {
    return Task::loss(model, encoder_is_fixed(model, batch) ? with_memory(model, batch) : batch);
  }

  Score score(const Transformer& model, std::span<const Example> examples,
              const Hooks* hooks) const override {
    Score score{.metrics = {{"wer", {}}, {"exact_match", {}}}};
    if (examples.empty()) return score;
    const NoTape no_tape;
    Batch batch = with_memory(model, collate(examples));
    const Var memory(batch.input.memory);
    batch.input.hooks = hooks;
    if (hooks != nullptr) batch.input.memory = {};
    score.loss = {predict_tokens(model, batch).nats, static_cast<double>(count_targets(examples))};
    Transcriber transcriber(model, tokenizer_, {config_.objective.language});
    for (int64_t i = 0; i < std::ssize(examples); ++i) {
      const Words wanted = spoken_words(text_of(examples[i].targets));
      const Ids written = transcriber.decode(slice(memory, 0, i, i + 1).value(), false);
      const double errors = edit_distance(wanted, spoken_words(text_of(written)));
      score.bytes += static_cast<double>(text_of(examples[i].targets).size());
      score.metrics["wer"] += {errors, static_cast<double>(wanted.size())};
      score.metrics["exact_match"] += {errors == 0 ? 1.0 : 0.0, 1};
    }
    return score;
  }

  std::string main_metric(const Score& /*score*/) const override { return "wer"; }

  Columns input_columns(const DataConfig& /*data*/) const override { return {audio_column()}; }

  std::vector<OrderedJson> predict(const Transformer& model, std::span<const Row> rows,
                                   int64_t /*tokens*/) const override {
    std::vector<OrderedJson> results;
    for_rows(rows, [&](const Row& row, int64_t) {
      std::string text;
      Transcriber(model, tokenizer_, {}).transcribe(audio_file(row), [&](const Utterance& said) {
        text += said.text;
      });
      results.emplace_back()["text"] = tidy_transcript(text);
    });
    return results;
  }

 private:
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
    return encoder_is_frozen(model) && !batch.input.dropout_keys && batch.input.hooks == nullptr;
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
      if (kept || !encoder_is_frozen(model) || kept_bytes_ > memory_limit_bytes() / 4) continue;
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

  std::unique_ptr<Dataset> examples_of(const Split& split, Need /*need*/) const override {
    const SpeechTokens tokens(tokenizer_);
    const Ids prefix = tokens.prefix(tokens.language(config_.objective.language), false);
    if (!tokens.languages.empty() && !config_.origins.contains("objective.language") &&
        split.begin == 0)
      note(fmt::format("the language of {} is taken as {} (objective.language)", split.name,
                       config_.objective.language));
    std::vector<Example> examples;
    std::vector<std::string> too_long, too_wordy;
    for_rows(split, [&](const Row& row, int64_t number) {
      show_status(fmt::format("reading clip {}/{}", number + 1, split.end - split.begin));
      Example example =
          shifted(joined({prefix,
                          encode_transcript(tidy_transcript(row.text("transcript")), tokens),
                          {tokens.end}}),
                  1);
      example.row = number;
      example.clip = std::make_shared<Clip>(audio_file(row), config_.model);
      if (!example.clip->fits()) return too_long.push_back(row.text("audio"));
      if (std::ssize(example.tokens) > config_.model.context)
        return too_wordy.push_back(row.text("audio"));
      examples.push_back(std::move(example));
    });
    const auto account_for = [&](const std::vector<std::string>& names, const std::string& cause) {
      if (names.empty()) return;
      note(fmt::format("left out {} in {}, as {}: {}", counted(std::ssize(names), "clip"),
                       split.name, cause, first_few(names)));
    };
    account_for(too_long,
                fmt::format("longer than {} seconds",
                            static_cast<double>(window_samples(config_.model)) / kSampleRate));
    account_for(too_wordy, "having a transcript longer than model.context");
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

TaskKind transcribe_task() {
  return {.name = "transcribe",
          .families = {Family::kEncoderDecoder},
          .make = construct<Transcribe>,
          .tokens =
              [](const Config&) {
                return std::vector<std::string>{SpeechTokens::kStart, SpeechTokens::kNoTimestamps};
              },
          .open = open_clips,
          .draws_in_epochs = true,
          .reads_audio = true};
}

}  // namespace tapeformer
