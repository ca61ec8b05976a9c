#pragma once

#include "train/lab/plot/page.h"
#include "train/models/stored_model.h"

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

  // The terms that add up to `logit`, or else why it is not such a sum.
  std::vector<std::pair<std::string, double>> contributions;
  std::string why_no_sum;
};

// `answer` is one token's text; by default, the likeliest.
Inspection inspect(const StoredModel& stored, const std::string& prompt,
                   const std::optional<std::string>& answer);

Page inspection_page(const Inspection& inspection, const Tokenizer& tokenizer,
                     const std::string& prompt);

}  // namespace tapeformer
