#pragma once

#include "autograd/ops.h"
#include "autograd/ops/windows.h"
#include "nn/layers.h"
#include "nn/sublayers.h"

namespace tapeformer {

// What stands in for the token embedding when an encoder reads speech, as in Whisper: two
// convolutions of width 3, of which the second halves the length.
class AudioStem : public Module {
 public:
  static constexpr int64_t kTaps = 3;

  AudioStem(const Module& parent, std::string_view name, const ModelConfig& config)
      : Module(parent, name),
        first_(*this, "first", kTaps * config.mel_bins, config.width, {true, InitScheme::kFanIn}),
        second_(*this, "second", kTaps * config.width, config.width, {true, InitScheme::kFanIn}) {}

  // From [batch, frames, mel bins] to f32 [batch, frames / 2, width].
  Var operator()(const Var& features, const Pass& pass) const {
    Var x = pass.hook(*this, Site::kInput, features);
    x = first_(windows(x, kTaps, 1), Activation::kGelu);
    x = second_(windows(x, kTaps, 2), Activation::kGelu);
    return cast(x, DType::kF32);
  }

 private:
  Linear first_, second_;
};

}  // namespace tapeformer
