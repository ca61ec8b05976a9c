#include "train/tasks/transcriber.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "autograd/tape.h"
#include "core/check.h"
#include "train/data/audio.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/tokenizers/special_tokens.h"
#include "train/tokenizers/unicode.h"

namespace tapeformer {
namespace {

using Samples = std::span<const float>;

double seconds_of(int64_t samples) { return static_cast<double>(samples) / kSampleRate; }

double mean_power(Samples samples) {
  return std::inner_product(samples.begin(), samples.end(), samples.begin(), 0.0) /
         static_cast<double>(std::max<size_t>(1, samples.size()));
}

// The middle of the quietest fifth of a second that has its middle from `first` to `last`.
int64_t quietest_place(Samples samples, int64_t first, int64_t last) {
  constexpr int64_t kReach = kSampleRate / 10;
  std::pair<double, int64_t> best = {INFINITY, last};
  for (int64_t place = std::min(last, std::ssize(samples) - kReach);
       place >= std::max(first, kReach); place -= kFrameStep) {
    const double power = mean_power(samples.subspan(place - kReach, 2 * kReach));
    if (power < best.first) best = {power, place};
  }
  return best.second;
}

Ids role_ids(const Tokenizer& tokenizer, const char* role) {
  const auto found = tokenizer.roles().find(role);
  return found != tokenizer.roles().end() ? found->second : Ids();
}

// Whisper's rules for timestamps: each utterance has one before and one after it, and they never
// decrease.
void apply_timestamp_rules(const SpeechTokens& tokens, std::span<float> logits,
                           const Draft& draft) {
  const std::span<const int32_t> so_far = draft.answer;
  constexpr int64_t kLatestStart = 50;
  const int64_t zero = tokens.no_timestamps + 1, all = std::ssize(logits),
                count = std::ssize(so_far);
  const auto ban = [&](int64_t first, int64_t end) {
    std::fill(logits.begin() + std::min(first, all), logits.begin() + std::min(end, all),
              -INFINITY);
  };
  ban(tokens.end + 1, zero);
  if (so_far.empty()) {
    ban(0, zero);
    return ban(zero + kLatestStart + 1, all);
  }
  const bool just_opened = so_far.back() >= zero && (count < 2 || so_far[count - 2] >= zero);
  const bool just_closed = so_far.back() >= zero && !just_opened;
  if (just_opened) return ban(zero, all);
  if (just_closed) ban(0, tokens.end);
  ban(zero, std::ranges::max(so_far) + (just_closed ? 0 : 1));
  // The timestamps split their probability among many neighbours, so they compete as one.
  const float best_text = std::ranges::max(logits.first(zero));
  double together = 0;
  for (const float logit : logits.subspan(zero)) together += std::exp(logit - best_text);
  if (together > 1) ban(0, zero);
}

}  // namespace

SpeechTokens::SpeechTokens(const Tokenizer& tokenizer)
    : start(tokenizer.find_added(kStart).value_or(-1)),
      end(SpecialTokens(tokenizer).end),
      no_timestamps(tokenizer.find_added(kNoTimestamps).value_or(-1)),
      suppressed(role_ids(tokenizer, "suppress")),
      suppressed_first(role_ids(tokenizer, "begin_suppress")),
      has_timestamps(tokenizer.find_added("<|0.00|>") == no_timestamps + 1) {
  if (start < 0 || no_timestamps < 0)
    refuse("this is not a model of speech: it has no token {}", kStart);
  // The English models list the languages too, but have GPT-2's vocabulary and never learnt them.
  constexpr int32_t kEnglishEnd = 50256;
  if (end == kEnglishEnd) return;
  transcribe = tokenizer.find_added("<|transcribe|>").value_or(0);
  for (int32_t id = start + 1; id < tokenizer.find_added("<|translate|>").value_or(0); ++id) {
    const std::string& name = tokenizer.bytes_of(id);
    if (name.starts_with("<|")) languages[name.substr(2, name.size() - 4)] = id;
  }
}

std::optional<int32_t> SpeechTokens::language(const std::string& code) const {
  if (const auto found = languages.find(case_folded(code)); found != languages.end())
    return found->second;
  if (languages.empty() && case_folded(code) == "en") return std::nullopt;
  if (languages.empty()) refuse("this model has one language, so it cannot be set to '{}'", code);
  std::string known;
  for (const auto& entry : languages) known += " " + entry.first;
  refuse("this model has no language '{}'. Its codes are:{}", code, known);
}

Ids SpeechTokens::prefix(std::optional<int32_t> language, bool timestamps) const {
  Ids ids = {start};
  if (language) ids.insert(ids.end(), {*language, transcribe});
  if (!timestamps) ids.push_back(no_timestamps);
  return ids;
}

std::optional<std::string> known_language(const Config& config) {
  const bool was_trained = !config.data.path.empty() || !config.data.roles.empty();
  if (!was_trained && !config.objective.language_is_declared) return std::nullopt;
  return config.objective.language;
}

Transcriber::Transcriber(const Transformer& model, const Tokenizer& tokenizer,
                         const TranscriberOptions& options)
    : model_(model),
      tokenizer_(tokenizer),
      tokens_(tokenizer),
      wants_timestamps_(options.timestamps) {
  if (options.language) language_ = tokens_.language(*options.language);
  if (options.timestamps && !tokens_.has_timestamps)
    refuse("this model's tokenizer has no timestamps");
}

Ids Transcriber::decode(const Tensor& memory, bool timestamps) {
  Generator generator(model_, {.tokens = {tokens_.start}, .memory = memory});
  if (!language_ && !tokens_.languages.empty()) {
    const Samples logits = generator.logits();
    language_ = std::ranges::max_element(tokens_.languages, {}, [&](const auto& entry) {
                  return logits[entry.second];
                })->second;
  }
  const Ids prefix = tokens_.prefix(language_, timestamps);
  generator.extend_prompt(std::span(prefix).subspan(1));
  GenerationOptions options{.max_tokens = model_.config().context - std::ssize(prefix),
                            .ends = {tokens_.end}};
  options.filters.emplace_back([&](std::span<float> logits, const Draft& draft) {
    for (const int32_t id : tokens_.suppressed) logits[id] = -INFINITY;
    if (!draft.answer.empty()) return;
    for (const int32_t id : tokens_.suppressed_first) logits[id] = -INFINITY;
  });
  if (timestamps)
    options.filters.emplace_back(std::bind_front(apply_timestamp_rules, std::cref(tokens_)));
  Continuation text = generate(generator, options).front();
  if (text.ended) text.ids.push_back(tokens_.end);
  return text.ids;
}

// With a timestamp among them, the next window can start where the text stopped.
bool Transcriber::ran_out_of_room(const Ids& ids) const {
  const auto is_time = [&](int32_t id) {
    return tokens_.has_timestamps && id > tokens_.no_timestamps;
  };
  return (ids.empty() || ids.back() != tokens_.end) && std::ranges::count_if(ids, is_time) < 2;
}

// Where there is more to write than the decoder has room for, the window is cut in about half.
Ids Transcriber::decode_some_of(Samples& window, bool timestamps) {
  const ModelConfig& config = model_.config();
  const int64_t most = window_samples(config);
  while (true) {
    const Var memory =
        model_.encode({.features = log_mel(window, most / kFrameStep, config.mel_bins)});
    Ids ids = decode(memory.value(), timestamps);
    // A model that repeats itself would fill the context for any window, however short.
    const int64_t length = std::ssize(window);
    if (!ran_out_of_room(ids) || length < std::max<int64_t>(most / 4, kSampleRate / 2)) return ids;
    window = window.first(quietest_place(window, length / 3, 2 * length / 3));
  }
}

// Returns how many of the samples those utterances cover. The next window starts there.
int64_t Transcriber::cut_into_utterances(const Ids& ids, Samples window,
                                         std::vector<Utterance>& out) const {
  const int64_t length = std::ssize(window);
  int64_t start = 0, covered = 0;
  Ids words;
  const auto close = [&](int64_t end) {
    out.push_back(
        {seconds_of(start), seconds_of(end), tokenizer_.decode(std::exchange(words, {}))});
    covered = end;
  };
  for (const int32_t id : ids) {
    if (id <= tokens_.no_timestamps || !tokens_.has_timestamps) {
      if (!tokenizer_.is_special(id)) words.push_back(id);
      continue;
    }
    const int64_t time =
        std::min<int64_t>(length, (id - tokens_.no_timestamps - 1) * kPositionStep);
    if (!words.empty()) close(time);
    start = time;
  }
  if (covered == 0) {
    close(length);
    out.back().truncated = ids.empty() || ids.back() != tokens_.end;
  }
  // The model may stop before the speech does. What it left, or left unfinished, is heard again.
  const Samples rest = window.subspan(covered);
  const bool has_speech =
      std::ssize(rest) > kSampleRate && mean_power(rest) > mean_power(window) / 30;
  if (words.empty() && !has_speech) return length;
  constexpr int64_t kDoubt = kSampleRate / 2;  // how far off a timestamp may be
  return quietest_place(window, std::max(covered / 2, covered - kDoubt),
                        std::min(length, covered + kDoubt));
}

void Transcriber::transcribe(const std::filesystem::path& file,
                             const std::function<void(const Utterance&)>& write) {
  const NoTape no_tape;
  const int64_t most = window_samples(model_.config());
  Recording recording(file);
  const bool timestamps =
      wants_timestamps_ || (tokens_.has_timestamps && std::ssize(recording.peek(most + 1)) > most);
  double last_end = 0;
  for (int64_t done = 0; !recording.peek(1).empty();) {
    check_for_stop();
    show_status(
        fmt::format("{}: at {}", file.filename().string(), format_duration(seconds_of(done))));
    // A window that is not the last ends in a pause, so that no word is cut in two.
    Samples window = recording.peek(most + 1);
    if (std::ssize(window) > most)
      window = window.first(quietest_place(window, most * 3 / 4, most));
    int64_t covered = std::ssize(window);
    constexpr double kSilence = 1e-9;  // to which the model would make up words
    if (mean_power(window) > kSilence) {
      const Ids ids = decode_some_of(window, timestamps);
      std::vector<Utterance> utterances;
      covered = cut_into_utterances(ids, window, utterances);
      for (const auto& [start, end, text, truncated] : utterances) {
        if (is_blank(text) && !truncated) continue;
        const double from = std::max(last_end, seconds_of(done) + start);  // windows may overlap
        last_end = std::max(from, seconds_of(done) + end);
        write({from, last_end, text, truncated});
      }
    }
    recording.skip(covered);
    done += covered;
  }
}

std::string tidy_transcript(const std::string& text) {
  std::string line = valid_utf8(text);
  std::ranges::replace_if(
      line, [](char c) { return c == '\n' || c == '\r'; }, ' ');
  return std::string(without_trailing_space(without_leading_space(line)));
}

}  // namespace tapeformer
