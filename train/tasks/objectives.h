#pragma once

#include "core/random.h"
#include "train/data/batch.h"
#include "train/tokenizers/special_tokens.h"

namespace tapeformer {

// The sizes of one example of T5's span corruption.
struct SpanCorruptionSizes {
  int64_t noise, spans, source, target;
};
SpanCorruptionSizes span_corruption_sizes(int64_t tokens, const ObjectiveConfig& config);

// Turns text, or a pair of texts, into what a model reads and predicts.
class Objective {
 public:
  // The tokenizer must have the tokens that `with_tokens_for` adds.
  Objective(const Config& config, const Tokenizer& tokenizer);

  const Tokenizer& tokenizer() const { return tokenizer_; }

  // How many tokens of running text make a full example, and how far apart consecutive ones start.
  int64_t window() const { return window_; }
  int64_t stride() const { return window_ > context_ && !two_stacks_ ? context_ : window_; }

  // The length of one training window. Models of blanks get some short ones, as BERT did, since
  // the prompts that they will fill are short.
  int64_t draw_window(Random& random) const;

  // From 2 to window() tokens.
  Example from_text(const Ids& text, Random random) const;
  // Only the target is scored. The result may be longer than the context.
  Example from_pair(const Ids& source, const Ids& target) const;
  bool fits(const Example& example) const;

 private:
  Example masked(const Ids& text, Random& random) const;
  Example span_corruption(const Ids& text, Random& random) const;
  Example blank_infilling(const Ids& text, Random& random) const;
  Example teacher_forced(Ids source, Ids target) const;

  ObjectiveKind kind_;
  ObjectiveConfig config_;
  bool two_stacks_;
  int64_t context_, window_;
  Tokenizer tokenizer_;
  SpecialTokens special_;
};

}  // namespace tapeformer
