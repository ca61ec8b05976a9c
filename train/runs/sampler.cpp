#include "train/runs/sampler.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "train/data/row_source.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/tasks/dialogue.h"
#include "train/tasks/generation.h"
#include "train/tokenizers/bare_ids.h"

namespace tapeformer {
namespace {

bool asks_for_samples(const TrainConfig& train) {
  return train.sample_tokens ? *train.sample_tokens > 0 : !train.sample_prompts.empty();
}

// Past the context, each token costs a whole forward pass, so by default a sample stays within it.
int64_t sample_length(const Config& config) {
  constexpr int64_t kUsualTokens = 64;
  return config.train.sample_tokens.value_or(std::min(kUsualTokens, config.example_length()));
}

// Whether the model learns to continue running text, and has the words for its ids.
bool continues_text(const RunSetup& run) {
  const std::string objective = built_in_name(run.config);
  return (objective == "next_token" || objective == "prefix") && run.training->length(0) == 0 &&
         !has_bare_ids(run.task->tokenizer());
}

// INT64_MAX if there are to be no samples. Those that nobody asked for must be cheap: writing a
// token costs as much as training on 10 or so, which makes this about 1% of the run's time.
int64_t steps_for_each_sampling(const RunSetup& run, int ranks) {
  constexpr int64_t kTrainedForEachWritten = 800;
  const Config& config = run.config;
  if (asks_for_samples(config.train)) return 0;
  if (config.train.sample_tokens == 0 || !continues_text(run)) return INT64_MAX;
  const int64_t each_step = config.train.batch_size * config.example_length();
  return (kTrainedForEachWritten * sample_length(config) * ranks - 1) / each_step + 1;
}

// A few of the validation rows. One with no prompt has it at the start of its first column.
std::vector<Row> held_out_rows(const RunSetup& run) {
  constexpr int64_t kRows = 3;
  std::vector<Row> rows;
  if (dynamic_cast<const RowSource*>(run.validation_split.source.get()) == nullptr) return rows;
  const Names& columns = run.task->setup().kind->columns;
  const int64_t count = std::min(kRows, run.validation->size());
  for (int64_t i = 0; i < count; ++i) {
    const Example example = run.validation->spread(i, count);
    if (example.truncated || example.row < 0) continue;
    Row& row = rows.emplace_back(RowSource::of(run.validation_split)[example.row]);
    if (!row.values.contains("prompt"))
      row.values["prompt"] = OrderedJson(row.values[columns.at(0)]);
  }
  return rows;
}

// What `predict` would answer to each of train.sample_prompts, or else to some held-out rows.
std::vector<TextSample> answers_in_chat(const RunSetup& run, int64_t tokens) {
  std::vector<Row> rows;
  for (const std::string& prompt : run.config.train.sample_prompts) {
    rows.emplace_back().values["prompt"] = prompt;
    rows.back().place = fmt::format("prompt {}", rows.size());
  }
  if (rows.empty()) rows = held_out_rows(run);
  const std::vector<OrderedJson> answers = run.task->predicting().predict(*run.model, rows, tokens);
  std::vector<TextSample> samples;
  for (size_t i = 0; i < rows.size(); ++i) {
    Dialogue dialogue = dialogue_of(rows[i]);
    dialogue.remove_last_answers();
    samples.push_back(
        {run.state.step, dialogue.messages.back()["content"], answers.at(i).at("answer")});
  }
  return samples;
}

// What `sample` would write with its default options, except that an answer is greedy. The random
// numbers are the same at each step, so the text changes only because the model does.
void continue_samples(const RunSetup& run, std::vector<TextSample>& samples, int64_t tokens) {
  constexpr double kTemperature = 0.8;
  const Prompting& prompting = run.task->prompting();
  const Tokenizer& tokenizer = run.task->tokenizer();
  std::vector<Ids> texts;
  std::vector<TextStream> streams;
  for (const TextSample& sample : samples) {
    texts.push_back(tokenizer.encode(sample.prompt));
    streams.emplace_back(tokenizer, prompting.answers() ? Ids() : texts.back());
  }
  std::vector randoms(samples.size(), Random(1).fork("sample"));
  const auto take = [&](const Draft& draft) {
    check_for_stop();
    samples[draft.prompt].text += streams[draft.prompt].feed(draft.answer.back());
  };
  continue_texts(prompting, *run.model, texts,
                 {.max_tokens = tokens,
                  .slide = true,
                  .sampling = {.temperature = prompting.answers() ? 0 : kTemperature},
                  .randoms = randoms,
                  .on_token = take},
                 nullptr);
  for (size_t i = 0; i < samples.size(); ++i) samples[i].text += streams[i].finish();
}

std::vector<TextSample> samples_of(const RunSetup& run, int64_t tokens) {
  std::vector<TextSample> samples;
  for (const std::string& prompt : run.config.train.sample_prompts) {
    if (valid_utf8(prompt) != prompt) refuse("a prompt is not valid UTF-8");
    samples.push_back({run.state.step, prompt});
  }
  if (built_in_name(run.config) == "chat") return answers_in_chat(run, tokens);
  if (samples.empty()) samples.push_back({run.state.step});
  continue_samples(run, samples, tokens);
  return samples;
}

}  // namespace

// To write no tokens is to lay out the prompts, which finds what is wrong with them.
void check_sample_prompts(const RunSetup& run) {
  if (!asks_for_samples(run.config.train)) return;
  try {
    if (run.config.model.input() == InputKind::kAudio) refuse("this model reads speech");
    samples_of(run, 0);
  } catch (const InputError& error) {
    const char* key =
        run.config.train.sample_prompts.empty() ? "train.sample_tokens" : "train.sample_prompts";
    run.config.refuse_keys(
        {key}, fmt::format("{0}: {1}. Change {0}, or set it to null", key, error.what()));
  }
}

Sampler::Sampler(const RunSetup& run, RunFolder* folder, int ranks)
    : run_(run),
      folder_(folder),
      least_steps_(folder != nullptr ? steps_for_each_sampling(run, ranks) : INT64_MAX) {}

// Where evaluations are closer together than `least_steps_`, only every so many have samples.
bool Sampler::is_due() const {
  const TrainConfig& train = run_.config.train;
  const int64_t step = run_.state.step;
  if (step < least_steps_ || folder_->has_samples_of(step)) return false;
  if (least_steps_ == 0 || step == train.steps) return true;
  return step / least_steps_ > (step - train.eval_every) / least_steps_;
}

void Sampler::generate() {
  samples_.clear();
  failure_.clear();
  try {
    if (is_due()) samples_ = samples_of(run_, sample_length(run_.config));
  } catch (const Stopped&) {  // NOLINT(bugprone-empty-catch): the evaluation will stop too
  } catch (const std::exception& error) {
    failure_ = error.what();
  }
}

std::vector<TextSample> Sampler::log() {
  try {
    if (!samples_.empty()) folder_->log(samples_);
  } catch (const std::exception& error) {
    failure_ = error.what();
  }
  if (!failure_.empty()) {
    note("warning: training goes on without samples: " + std::exchange(failure_, ""));
    least_steps_ = INT64_MAX;
    samples_.clear();
  }
  return std::exchange(samples_, {});
}

}  // namespace tapeformer
