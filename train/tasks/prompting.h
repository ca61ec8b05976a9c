#pragma once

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

// How a model goes on from a text.
struct TextContinuation {
  Ids ends;  // the tokens that end it
  // The model only fills blanks, so it fills one at the text's end again and again. `ends` then end
  // each of those spans.
  bool in_spans = false;
  Ids unwritten;  // tokens that the model gives and its text leaves out, such as BART's <s>
};

// How a trained model is asked: the layout of its prompts, and the tokens that end its answers.
// An objective has its base's, unless it overrides Task::prompting.
class Prompting {
 public:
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
  // How `sample` continues a text. Throws an InputError if the model never learnt to.
  virtual TextContinuation continuation() const { return {end_tokens()}; }
};

}  // namespace tapeformer
