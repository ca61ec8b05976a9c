#include "autograd/tape.h"

#include <algorithm>

#include "autograd/gradient_slot.h"
#include "autograd/tape_internals.h"
#include "core/check.h"

namespace tapeformer {
namespace {

thread_local Tape* open_tape = nullptr;
thread_local Recorder* active_recorder = nullptr;
thread_local int64_t differentiable_count = 0;
thread_local DType operand_dtype = DType::kF32;

// Keeps ops from the tape and the recorder for its scope.
class Unobserved {
 public:
  Unobserved() : recorder_(std::exchange(active_recorder, nullptr)) {}
  ~Unobserved() { active_recorder = recorder_; }
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;

 private:
  NoTape no_tape_;
  Recorder* recorder_;
};

}  // namespace

void Gradients::add(size_t input, const Tensor& gradient) const {
  if (wanted(input)) inputs_[input]->add(gradient);
}

Destination Gradients::input(size_t index) const {
  return wanted(index) ? inputs_[index]->destination() : Destination();
}

DType Gradients::type_needed(size_t input) const {
  return wanted(input) ? inputs_[input]->type_needed() : DType::kF32;
}

Var apply_op(const Op& op, Tensor output, Backward backward) {
  return apply_op(op, std::vector<Tensor>{std::move(output)}, std::move(backward)).front();
}

std::vector<Var> apply_op(const Op& op, std::vector<Tensor> outputs, Backward backward) {
  const bool differentiable = std::ranges::any_of(op.inputs, &Var::needs_gradient);
  const bool taped = differentiable && open_tape != nullptr;
  differentiable_count += differentiable ? 1 : 0;
  std::vector<Var> results;
  results.reserve(outputs.size());
  for (Tensor& output : outputs) {
    results.push_back(taped ? GradientSlot::attach(std::move(output)) : Var(std::move(output)));
  }
  if (taped) {
    check(static_cast<bool>(backward), "{}: this op has no gradient", op.name);
    Tape::Entry& entry = open_tape->entries_.emplace_back();
    entry.backward = std::move(backward);
    for (const Var& input : op.inputs) entry.inputs.push_back(GradientSlot::of(input));
    for (const Var& result : results) entry.outputs.push_back(GradientSlot::of(result));
  }
  Recorder::notify(op, results);
  return results;
}

int64_t differentiable_ops() { return differentiable_count; }

Tape*& open_tape_of_thread() { return open_tape; }

void on_backward(std::function<void()> action) {
  if (open_tape == nullptr) return;
  open_tape->entries_.push_back(
      {.backward = [action = std::move(action)](const Gradients&) { action(); }});
}

Tape::Tape() : outer_(std::exchange(open_tape, this)) {}

Tape::~Tape() { open_tape = outer_; }

bool Tape::is_blank() { return open_tape != nullptr && open_tape->entries_.empty(); }

void Tape::backward(const Var& loss) {
  check(loss.shape().elements() == 1,
        "backward: the loss has the shape {}; sum it, or pass its gradient too", loss.shape());
  backward(loss, Tensor::full(loss.shape(), 1));
}

void Tape::backward(const Var& result, const Tensor& gradient) {
  check(result.needs_gradient() && !entries_.empty(),
        "backward: nothing on this tape leads to the result. Compute it from a leaf or a "
        "parameter while the tape is open, and call backward once");
  GradientSlot::of(result)->add(gradient);
  const Unobserved unobserved;
  while (!entries_.empty()) {
    Entry entry = std::move(entries_.back());
    entries_.pop_back();
    Gradients gradients;
    gradients.inputs_ = std::move(entry.inputs);
    bool reached = entry.outputs.empty();
    for (const auto& slot : entry.outputs) {
      reached |= static_cast<bool>(gradients.outputs_.emplace_back(slot->take()));
    }
    if (reached) entry.backward(gradients);
  }
}

NoTape::NoTape() : suspended_(std::exchange(open_tape, nullptr)) {}

NoTape::~NoTape() { open_tape = suspended_; }

Recorder::Recorder() : outer_(std::exchange(active_recorder, this)) {}

Recorder::~Recorder() { active_recorder = outer_; }

void Recorder::notify(const Op& op, const std::vector<Var>& outputs) {
  Recorder* recorder = active_recorder;
  if (recorder == nullptr) return;
  const Unobserved unobserved;
  recorder->record(op, outputs);
}

Precision::Precision(DType operands) : outer_(operand_dtype) {
  check(operands != DType::kI32, "the precision is f32, bf16 or int16, not i32");
  operand_dtype = operands;
}

Precision::~Precision() { operand_dtype = outer_; }

DType Precision::current() { return operand_dtype; }

DType Precision::operands() { return operand_dtype == DType::kInt16 ? DType::kF32 : operand_dtype; }

}  // namespace tapeformer
