#include "train/data/audio.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/check.h"

namespace tapeformer {
namespace {

// The scale is linear up to 1 kHz, which is 15 mels, and from there 27 mels are a factor of 6.4.
double hertz_of(double mels) {
  return mels < 15 ? mels * 200 / 3 : 1000 * std::pow(6.4, (mels - 15) / 27);
}

// Frame i is centred on sample i * kFrameStep, with the signal mirrored at both its ends.
std::vector<float> windowed_frames(std::span<const float> samples, int64_t count, int64_t padded) {
  std::vector<float> frames(count * kFrameLength);
  for (int64_t j = 0; j < kFrameLength; ++j) {
    const auto hann = static_cast<float>(
        std::pow(std::sin(std::numbers::pi * static_cast<double>(j) / kFrameLength), 2));
    for (int64_t i = 0; i < count; ++i) {
      int64_t at = std::abs(i * kFrameStep + j - kFrameLength / 2);
      if (at >= padded) at = 2 * (padded - 1) - at;
      if (at < std::ssize(samples)) frames[i * kFrameLength + j] = hann * samples[at];
    }
  }
  return frames;
}

}  // namespace

Recording::Recording(std::filesystem::path file) : file_(std::move(file)) {
  if (!std::filesystem::exists(file_)) refuse("there is no file {}", file_.string());
  if (std::filesystem::is_directory(file_))
    refuse("{} is a folder, and not a recording", file_.string());
  if (std::filesystem::is_regular_file(file_) && std::filesystem::is_empty(file_))
    refuse("{} is empty", file_.string());
  source_ = libraries().open_audio(file_, kSampleRate);
  if (peek(1).empty()) refuse("{} is empty: it has no samples", file_.string());
}

std::span<const float> Recording::peek(int64_t count) try {
  while (source_ && std::ssize(samples_) < count) {
    const std::vector<float> block = source_->next_block();
    if (!std::ranges::all_of(block, [](float x) { return std::isfinite(x); }))
      refuse("it is damaged: a sample is not a finite number");
    samples_.insert(samples_.end(), block.begin(), block.end());
    if (block.empty()) source_.reset();
  }
  return std::span(samples_).first(std::min<int64_t>(count, std::ssize(samples_)));
} catch (const InputError& error) {
  refuse("{}: {}", file_.string(), error.what());
}

std::vector<float> mel_filters(int64_t bins) {
  const double top = 15 + 27 * std::log(kSampleRate / 2000.0) / std::log(6.4);
  const auto corner = [&](int64_t i) {
    return hertz_of(top * static_cast<double>(i) / static_cast<double>(bins + 1));
  };
  std::vector<float> filters;
  for (int64_t bin = 0; bin < bins; ++bin) {
    const double low = corner(bin), peak = corner(bin + 1), high = corner(bin + 2);
    for (int i = 0; i < kFrequencies; ++i) {
      const double hertz = 1.0 * i * kSampleRate / kFrameLength;
      const double height = std::min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
      filters.push_back(static_cast<float>(std::max(0.0, height) * 2 / (high - low)));
    }
  }
  return filters;
}

Tensor log_mel(std::span<const float> samples, int64_t frames, int64_t bins) {
  constexpr float kSilence = 1e-10F, kRange = 8;  // the range is in powers of ten
  const int64_t heard =
      std::min<int64_t>(frames, (std::ssize(samples) + kFrameLength / 2) / kFrameStep + 1);
  const std::vector<float> power =
      libraries().power_spectra(windowed_frames(samples, heard, frames * kFrameStep), kFrameLength);
  const Precision exact(DType::kF32);
  std::vector<float> values =
      linear(Var(Tensor::from_floats({heard, kFrequencies}, power)),
             Var(Tensor::from_floats({bins, kFrequencies}, mel_filters(bins))))
          .value()
          .to_vector();
  for (float& value : values) value = std::log10(std::max(value, kSilence));
  values.resize(frames * bins, std::log10(kSilence));
  const float floor = std::ranges::max(values) - kRange;
  for (float& value : values) value = (std::max(value, floor) + 4) / 4;
  return Tensor::from_floats({1, frames, bins}, values);
}

int64_t Clip::length(int64_t most) const {
  const int64_t samples = std::ssize(Recording(file).peek(most * kPositionStep + 1));
  return (samples + kPositionStep - 1) / kPositionStep;
}

Tensor Clip::features() const {
  Recording recording(file);
  const std::span<const float> samples = recording.peek(positions * kPositionStep + 1);
  if (std::ssize(samples) > positions * kPositionStep) {
    refuse("{} is longer than the {} seconds that the encoder reads", file.string(),
           static_cast<double>(positions * kPositionStep) / kSampleRate);
  }
  return log_mel(samples, 2 * positions, bins);
}

}  // namespace tapeformer
