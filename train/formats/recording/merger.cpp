#include "train/formats/recording/merger.h"

#include <algorithm>

#include "core/check.h"

namespace tapeformer {
namespace {

// The places of these among the inputs of attention.
constexpr size_t kMaskInput = 3, kStartsInput = 4, kLengthsInput = 5;

bool has_range(const RecordedStep& step) {
  return step.op == "attention" || step.op == "attention_range";
}

}  // namespace

RecordedPass Merger::merge() {
  check_same_ops();
  const TracedPass& first = traces_.front();
  const std::vector<bool> used = used_ops();
  // What is given, and what the prefill left in the cache, are added where they are first needed.
  for (current_ = 0; current_ < std::ssize(used); ++current_) {
    const bool is_prefill = current_ > first.memory && current_ < first.after_prefill;
    if (used[current_] && !traced(current_).step.is_leaf() && !is_prefill) step_for(current_);
  }
  if (steps_.contains(first.memory)) recording_.memory = steps_.at(first.memory);
  return std::move(recording_);
}

void Merger::refuse_changing_graph() const {
  const auto longest = std::ranges::max_element(
      traces_, {}, [](const TracedPass& trace) { return trace.ops.size(); });
  refuse(
      "at the op {}, it computes something else for another batch size, length or text. An export "
      "follows only ops, so compute with those, and not with arrays or branches that depend on the "
      "input",
      longest->ops[current_].step.op);
}

void Merger::check_same_ops() {
  const auto name = [](const TracedOp& op) { return std::pair(op.step.op, op.inputs.size()); };
  const std::vector<TracedOp>& first = traces_.front().ops;
  for (const TracedPass& trace : traces_) {
    const auto [here, there] = std::ranges::mismatch(first, trace.ops, {}, name, name);
    current_ = static_cast<StepId>(here - first.begin());
    if (here != first.end() || there != trace.ops.end()) refuse_changing_graph();
  }
}

// Those that the result depends on.
std::vector<bool> Merger::used_ops() {
  std::vector<bool> used(traces_.front().ops.size());
  used.back() = true;
  for (auto op = static_cast<StepId>(used.size()) - 1; op >= 0; --op) {
    for (size_t input = 0; used[op] && input < traced(op).inputs.size(); ++input) {
      if (const StepId maker = maker_of(op, input); maker != kNoStep) used[maker] = true;
    }
  }
  return used;
}

// The last op that made this input in all the traces, if any did.
StepId Merger::maker_of(StepId op, size_t input) const {
  StepId found = kNoStep;
  for (const StepId maker : traced(op).inputs[input].makers) {
    const auto agrees = [&](const TracedPass& trace) {
      return std::ranges::count(trace.ops[op].inputs[input].makers, maker) > 0;
    };
    if (std::ranges::all_of(traces_, agrees)) found = maker;
  }
  return found;
}

StepId Merger::step_for(StepId op) {
  if (const auto found = steps_.find(op); found != steps_.end()) return found->second;
  const TracedOp& first = traced(op);
  RecordedStep step = first.step;
  for (const TracedPass& trace : traces_) {
    const TracedOp& other = trace.ops[op];
    if (!other.refusal.empty()) refuse("{}", other.refusal);
    if (other.step.settings != step.settings || other.step.name != step.name ||
        other.step.onnx_operator != step.onnx_operator ||
        other.step.onnx_attributes != step.onnx_attributes ||
        other.shape.rank() != first.shape.rank())
      refuse_changing_graph();
  }
  for (int axis = 0; axis < first.shape.rank(); ++axis)
    step.shape.push_back(formula_for(sampled([&](size_t t) { return traced(op, t).shape[axis]; })));
  for (size_t input = 0; input < first.inputs.size(); ++input) {
    const std::optional<StepId> shifted =
        has_range(step) && input > kMaskInput ? as_shifted_counts(op, input, step) : std::nullopt;
    step.inputs.push_back(shifted ? *shifted : input_step(op, input));
  }
  const bool changes_nothing = step.op == "reshape" &&
                               step.shape == recording_[step.inputs[0]].shape &&
                               std::ranges::all_of(step.shape, &SymbolicSize::is_known);
  if (changes_nothing) return steps_[op] = step.inputs[0];
  resolve_sizes(op, step);
  return steps_[op] = add(std::move(step));
}

StepId Merger::input_step(StepId op, size_t input) {
  const TracedPass& first = traces_.front();
  if (const StepId maker = maker_of(op, input); maker != kNoStep) {
    const bool outlasts_prefill =
        op >= first.after_prefill && maker >= first.memory && maker < first.after_prefill;
    return outlasts_prefill && !traced(maker).step.is_leaf() ? kept(maker) : step_for(maker);
  }
  Tensors tensors;
  for (const TracedPass& trace : traces_) {
    const TracedInput& own = trace.ops[op].inputs[input];
    if (own.tensor) tensors.push_back(own.tensor);
    if (!own.tensor && !own.is_absent()) refuse_changing_graph();
  }
  if (tensors.empty()) return kNoStep;
  if (tensors.size() < traces_.size()) refuse_changing_graph();
  return constant_step(tensors);
}

StepId Merger::kept(StepId op) {
  if (!kept_.contains(op)) {
    const StepId value = step_for(op);
    kept_[op] = add({.op = "keep",
                     .inputs = {value},
                     .shape = recording_[value].shape,
                     .is_integral = recording_[value].is_integral});
  }
  return kept_.at(op);
}

// The op of the traces that declares it, or kNoStep.
StepId Merger::model_input(const std::string& name, bool of_source) const {
  const std::vector<TracedOp>& ops = traces_.front().ops;
  for (StepId op = 0; op < std::ssize(ops) && ops[op].step.is_leaf(); ++op) {
    const RecordedStep& step = ops[op].step;
    if (step.op == "input" && step.name == name && (step.whole("source") != 0) == of_source)
      return op;
  }
  return kNoStep;
}

StepId Merger::add(RecordedStep step) {
  step.block = traced(current_).step.block;
  step.layer = traced(current_).step.layer;
  recording_.steps.push_back(std::move(step));
  return recording_.result();
}

void Merger::resolve_sizes(StepId op, RecordedStep& step) {
  const auto number = [&](size_t index) {
    return sampled([&](size_t t) { return traced(op, t).numbers[index]; });
  };
  if (step.op == "reshape") {
    for (int axis = 0; axis < step.rank(); ++axis) {
      const Samples size = sampled([&](size_t t) { return traced(op, t).shape[axis]; });
      step.sizes.push_back(formula_near(size, op, step, 0));
    }
    if (std::ranges::count(step.sizes, false, &SymbolicSize::is_known) > 1) refuse_changing_graph();
  } else if (step.op == "slice") {
    const Samples whole = input_size(op, 0, static_cast<int>(step.whole("axis")));
    step.sizes = {slice_bound(number(0), whole), slice_bound(number(1), whole)};
  } else if (step.op == "rope" && step.inputs[1] == kNoStep) {
    const SymbolicSize length = known(formula_near(input_size(op, 0, 1), op, step, 0));
    step.inputs[1] = places_along(0, {length}, known(formula_for(number(0))));
  } else if (step.op == "cache") {
    step.inputs.push_back(step.whole("hides_padding") != 0 ? step_for(model_input("mask", false))
                                                           : kNoStep);
  } else if (step.op == "pool") {
    step.inputs.push_back(step_for(model_input("mask", false)));
  } else if (has_range(step)) {
    resolve_range(op, step);
  }
}

void Merger::resolve_range(StepId op, RecordedStep& step) {
  const Samples queries = input_size(op, 0, 1), keys = input_size(op, 1, 1);
  const Samples first = sampled([&](size_t t) { return traced(op, t).numbers[0]; });
  const bool places_matter =
      step.whole("causal") != 0 || step.whole("window") != 0 || step.inputs[2] != kNoStep;
  if (places_matter &&
      first != sampled([&](size_t t) { return std::max<int64_t>(0, keys[t] - queries[t]); }))
    step.sizes = {known(formula_near(first, op, step, 1))};
  // Where the keys are the model's tokens, the caller's own mask says which are padding.
  for (const size_t input : {kStartsInput, kLengthsInput}) {
    if (step.inputs[input] == kNoStep) continue;
    const RecordedStep& counts = recording_[step.inputs[input]];
    if (counts.op != "input" || counts.name != (input == kStartsInput ? "starts" : "lengths"))
      continue;
    const StepId mask = model_input("mask", counts.whole("source") != 0);
    if (keys != sampled([&](size_t t) { return traced(mask, t).shape[1]; })) continue;
    step.inputs[kMaskInput] = step_for(mask);
    step.inputs[input] = kNoStep;
  }
}

}  // namespace tapeformer
