#pragma once

#include <cmath>
#include "train/lab/interventions.h"
#include "train/lab/plot/page.h"
#include "train/models/loading.h"

namespace tapeformer {

// One forward pass on a prompt, in f32, taken apart.
struct Inspection {
  struct Guess {
    int32_t token;
    double probability;
  };
  struct Attention {
    std::string sublayer;
    Tensor probabilities;  // [1, heads, tokens, keys]
    bool across;           // the keys are the source's
  };

  Ids tokens, source;
  int64_t place = 0;  // whose prediction is the answer: the first [MASK], or else the last token
  int32_t answer = 0;
  double logit = 0, probability = 0;

  // The logit lens. For the embedding and each block: the head's best guess from the stream there,
  // at each place from `first_place` to `place`, and the probability that it gives the answer.
  int64_t first_place = 0;
  std::vector<std::vector<Guess>> guesses;
  std::vector<double> answer_by_layer;

  std::vector<Attention> attention;

  // The embedding, each head and FFN of the last stack, and the biases.
  struct Part {
    std::string kind;  // embedding, attention, cross_attention, ffn or biases
    int64_t layer = -1, head = -1;
    double direct = NAN;       // its term of the sum that gives `logit`
    double removed = NAN;      // the answer's probability when its output is set to zero
    std::string name() const;  // such as "layer 2 head 0"
  };
  std::vector<Part> parts;
  std::string why_no_sum;  // empty if the parts have direct shares
  std::optional<Patching> patching;
  double sum_of_parts() const;
  bool parts_add_up() const;
};

struct InspectionOptions {
  std::optional<std::string> answer;   // one token's text; by default, the likeliest
  std::optional<std::string> against;  // a second prompt, to patch
  bool removal = true;                 // which takes a forward pass for each part
};
Inspection inspect(const StoredModel& stored, const std::string& prompt,
                   const InspectionOptions& options = {});
Page inspection_page(const Inspection& inspection, const Tokenizer& tokenizer,
                     const std::string& prompt);

}  // namespace tapeformer
