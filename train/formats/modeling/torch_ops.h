#pragma once

// Each kind of step as an expression in PyTorch, with the help of the functions of
// modeling_parts.py.

#include <functional>

#include "train/formats/recording/recording.h"

namespace tapeformer {

struct TorchExpression {
  enum Binding { kComparison, kSum, kProduct, kAtom };

  std::string code;
  Binding binding = kAtom;

  // In brackets, unless it binds at least this tightly.
  std::string as(Binding least) const { return binding >= least ? code : "(" + code + ")"; }
};

// What a step's expression needs from the method that it stands in.
struct TorchScope {
  const RecordedPass& pass;
  std::function<TorchExpression(StepId)> value;
  bool in_encoder;   // of an encoder-decoder, where `batch` is the source
  bool has_windows;  // whether any layer has one. All then name theirs, and so read alike
};

// For a step that is not a leaf. Throws an InputError for a custom op that has no form in PyTorch.
TorchExpression torch_expression(const RecordedStep& step, const TorchScope& scope);

// The same for an input of the model, and for a constant of a few values or of only one.
std::string torch_input(const RecordedStep& input, bool in_encoder);
std::optional<std::string> torch_literal(const Tensor& constant);

// What a variable that holds the step's result is called. Empty if its input's name serves.
std::string noun_for(const RecordedStep& step);

}  // namespace tapeformer
