// From speech to text, in Whisper's way.
#pragma once

#include <filesystem>
#include <functional>

#include "nn/generation.h"
#include "train/config/config.h"
#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

// The tokens that steer a speech model's decoder. It starts from `start`, then a language and
// `transcribe` if it is multilingual, and then `no_timestamps` unless it is to write those.
struct SpeechTokens {
  static constexpr const char* kStart = "<|startoftranscript|>";
  static constexpr const char* kNoTimestamps = "<|notimestamps|>";

  explicit SpeechTokens(const Tokenizer& tokenizer);
  // The token of a code such as "en", for a model that has one for each language.
  std::optional<int32_t> language(const std::string& code) const;
  Ids prefix(std::optional<int32_t> language, bool timestamps) const;

  int32_t start, end, no_timestamps;
  int32_t transcribe = 0;
  std::map<std::string, int32_t> languages;  // none for a model of one language
  Ids suppressed, suppressed_first;
  bool has_timestamps;  // the k-th token after no_timestamps, from 0, means k / 50 seconds
};

// Some words, and when they were said, in seconds.
struct Utterance {
  double start = 0, end = 0;
  std::string text;
  bool truncated = false;  // the text had not ended when it filled model.context
};

struct TranscriberOptions {
  std::optional<std::string> language;  // by default, the likeliest for the first sound
  bool timestamps = false;              // otherwise an utterance may be a whole window
};

// objective.language, if it was given or the model was trained with it.
std::optional<std::string> known_language(const Config& config);

// It decodes greedily, through the KV cache.
class Transcriber {
 public:
  Transcriber(const Transformer& model, const Tokenizer& tokenizer,
              const TranscriberOptions& options);

  // The tokens for one window, from the encoder's output [1, positions, width].
  Ids decode(const Tensor& memory, bool timestamps);
  // A recording of any length. Only one window of it is in memory at a time.
  void transcribe(const std::filesystem::path& file,
                  const std::function<void(const Utterance&)>& write);

 private:
  Ids decode_some_of(std::span<const float>& window, bool timestamps);
  bool ran_out_of_room(const Ids& ids) const;
  int64_t cut_into_utterances(const Ids& ids, std::span<const float> window,
                              std::vector<Utterance>& out) const;

  const Transformer& model_;
  const Tokenizer& tokenizer_;
  SpeechTokens tokens_;
  std::optional<int32_t> language_;
  bool wants_timestamps_;
};

// Without the spaces around it, on one line.
std::string tidy_transcript(const std::string& text);

}  // namespace tapeformer
