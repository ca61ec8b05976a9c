#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "nn/generation.h"
#include "train/data/example.h"

namespace tapeformer {

// One way to fill a blank.
struct Candidate {
  std::string text;
  double probability;
};

// What the model reads for one prediction about a text, and the place where it makes it.
struct PredictionInput {
  Example example;
  int64_t place = 0;
};

// How a trained model is asked: the layout of its prompts, and the tokens that end its answers.
// An objective has its base's, unless it overrides Task::prompting.
class Prompting {
 public:
  using Choose = std::function<int32_t(std::span<const float> logits)>;
  using OnToken = std::function<void(int32_t token)>;

  virtual ~Prompting() = default;

  // What the model reads in order to continue or answer `text`.
  virtual Prompt prompt(const Ids& text) const = 0;
  // The tokens that end what it writes.
  virtual Ids end_tokens() const = 0;
  // Whether what it writes is an answer that stands apart from the prompt.
  virtual bool answers() const = 0;
  // If a single stack answers: the Jinja template with which other tools lay out its prompts.
  virtual std::string chat_template() const = 0;
  // For `inspect` and `neurons`.
  virtual PredictionInput prediction_input(const std::string& text) const = 0;

  // Writes up to `count` tokens after `text`.
  virtual void generate(const Transformer& model, const Ids& text, int64_t count,
                        const Choose& choose, const OnToken& on_token,
                        const Hooks* hooks = nullptr) const = 0;
};

}  // namespace tapeformer
