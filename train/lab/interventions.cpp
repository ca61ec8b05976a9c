#include "train/lab/interventions.h"

#include "autograd/ops.h"
#include "core/check.h"
#include "nn/stack.h"

namespace tapeformer {
namespace {

// [rows, choices]: row r has a 1 in column first + r.
Tensor one_each(int64_t rows, int64_t choices, int64_t first) {
  std::vector<float> values(rows * choices);
  for (int64_t row = 0; row < rows; ++row) values[row * choices + first + row] = 1;
  return Tensor::from_floats({rows, choices}, values);
}

const Ids& first_stack_input(const Example& example) {
  return example.source.empty() ? example.tokens : example.source;
}

}  // namespace

std::vector<double> without_each_head(const PromptProbe& probe, const std::string& module) {
  const int64_t heads = probe.model().config().heads;
  return probe.after_edits(module + ".heads", heads, [&](const Var& x, int64_t first) {
    const int64_t rows = x.shape()[0];
    return x * (1 - Var(one_each(rows, heads, first).reshaped({rows, 1, heads, 1})));
  });
}

double without_output(const PromptProbe& probe, const std::string& module) {
  return probe.after_edits(module + ".output", 1, [](const Var& x, int64_t) { return x * 0; })[0];
}

Patching patch(const PromptProbe& probe, const std::string& other_prompt) {
  const PromptProbe other = probe.with_prompt(other_prompt);
  Patching result{first_stack_input(probe.example()), first_stack_input(other.example())};
  const int64_t length = std::ssize(result.tokens);
  if (std::ssize(result.other_tokens) != length) {
    refuse("patching pairs the prompts token by token, but --prompt has {} and --against {}",
           length, result.other_tokens.size());
  }
  if (other.place() != probe.place()) refuse("the two prompts must have [MASK] at the same place");
  result.unpatched = other.probabilities().value().item();

  const Stack& stack = *probe.model().stacks().front();
  std::vector<Var> streams;
  Hooks hooks;
  hooks.read(stack.name() + ".blocks.*.input",
             [&](const Site&, const Var& x) { streams.push_back(x); });
  probe.logits(1, &hooks);
  for (size_t layer = 0; layer < streams.size(); ++layer) {
    const auto edit = [&](const Var& x, int64_t first) {
      const int64_t rows = x.shape()[0];
      const Var here(one_each(rows, length, first).reshaped({rows, length, 1}));
      return x * (1 - here) + streams[layer] * here;
    };
    result.probabilities.push_back(
        other.after_edits(stack.layers()[layer].module.name() + ".input", length, edit));
  }
  return result;
}

}  // namespace tapeformer
