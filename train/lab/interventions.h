// Interventions. A part's direct share of a logit says little about what later layers do with its
// output; changing it and running the model again does.
#pragma once

#include "train/lab/prompt_probe.h"

namespace tapeformer {

// The answer's probability with each head of an attention module set to zero in turn, at every
// position.
std::vector<double> without_each_head(const PromptProbe& probe, const std::string& module);
// The same, for the whole output of an FFN.
double without_output(const PromptProbe& probe, const std::string& module);

// Activation patching (Meng et al., 2022), in the first stack. The model reads a second prompt, but
// at one block's input and one position it is given the stream that the first prompt had there.
struct Patching {
  Ids tokens, other_tokens;
  double unpatched = 0;  // the answer's probability after the second prompt
  std::vector<std::vector<double>> probabilities;  // by layer and position
};
Patching patch(const PromptProbe& probe, const std::string& other_prompt);

}  // namespace tapeformer
