// The FFN as a memory (Geva et al., 2021): a neuron's row of the first matrix is a key that some
// inputs match, and its column of the second is the value that it then adds to the stream.
#pragma once

#include "train/lab/plot/page.h"
#include "train/lab/prompt_probe.h"

namespace tapeformer {

struct Neuron {
  struct Firing {
    double activation;
    std::string before, token, after;
  };
  int64_t layer = 0, index = 0;
  double score = 0;       // its integrated gradient
  double activation = 0;  // at the answer's position
  Ids promotes;           // the tokens whose logits its value raises most
  std::vector<Firing> firings;
};

// The knowledge neurons (Dai et al., 2022) of one answer, in the last stack.
struct KnowledgeNeurons {
  std::vector<Neuron> neurons;  // the best first
  // The answer's probability: as it is, and with those neurons zeroed and doubled at its position.
  double probability = 0, suppressed = 0, amplified = 0;
};
KnowledgeNeurons find_neurons(const PromptProbe& probe, int64_t count);

// Fills in the places of `text` where each neuron is most active, in the direction of its
// activation.
void find_firings(const PromptProbe& probe, const std::string& text, std::vector<Neuron>& neurons);

Page neurons_page(const KnowledgeNeurons& found, const PromptProbe& probe,
                  const std::string& prompt);
Table neurons_table(const KnowledgeNeurons& found, const Tokenizer& tokenizer);

}  // namespace tapeformer
