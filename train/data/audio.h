// Recordings, and the log-mel spectrograms that a speech model reads, as Whisper defines them.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "core/tensor.h"
#include "nn/config.h"
#include "train/io/libraries.h"

namespace tapeformer {

constexpr int kSampleRate = 16'000;
constexpr int kFrameLength = 400, kFrameStep = 160;  // in samples
constexpr int kFrequencies = kFrameLength / 2 + 1;
constexpr int kPositionStep = 2 * kFrameStep;  // the encoder's stem halves the frames

// The samples that the encoder reads at once: 30 seconds, for Whisper.
inline int64_t window_samples(const ModelConfig& model) {
  return model.source_context() * kPositionStep;
}

// An audio file, read from front to back. Errors name it.
class Recording {
 public:
  explicit Recording(std::filesystem::path file);

  // Up to `count` samples from the current place. There are fewer only at the end.
  std::span<const float> peek(int64_t count);
  void skip(int64_t count) { samples_.erase(samples_.begin(), samples_.begin() + count); }

 private:
  std::filesystem::path file_;
  std::unique_ptr<LibrarySamples> source_;  // null once it has ended
  std::vector<float> samples_;
};

// [bins, kFrequencies]: triangles of equal area, evenly spaced on Slaney's mel scale up to 8 kHz.
std::vector<float> mel_filters(int64_t bins);

// [1, frames, bins], for `samples` followed by silence up to the length of `frames`.
Tensor log_mel(std::span<const float> samples, int64_t frames, int64_t bins);

// A file as part of an Example. It is read again for each use, so a data set need not fit in
// memory.
struct Clip {
  Clip(std::filesystem::path file, const ModelConfig& model)
      : file(std::move(file)), positions(model.source_context()), bins(model.mel_bins) {}

  // In the encoder's positions. It counts no further than one past `most`.
  int64_t length(int64_t most) const;
  bool fits() const { return length(positions) <= positions; }
  Tensor features() const;  // throws an InputError unless it fits

  std::filesystem::path file;
  int64_t positions, bins;
  std::string transcript;
  Tensor encoded;  // what a frozen encoder has made of it, once that is known
};

}  // namespace tapeformer
