#pragma once

#include <tuple>

#include "autograd/tape.h"
#include "train/formats/recording/recording.h"

namespace tapeformer {

// A tensor that an op read.
struct TracedInput {
  // The ops that may have made it, earliest first. There are several where one returned its input.
  std::vector<StepId> makers;
  Tensor tensor;  // kept if it may be a constant

  bool is_absent() const { return makers.empty() && !tensor; }
};

// An op as it ran on one input, with plain numbers for sizes.
struct TracedOp {
  RecordedStep step;  // without its inputs and sizes
  std::vector<TracedInput> inputs;
  std::vector<int64_t> numbers;  // those of its arguments that may follow the input's size
  Shape shape;
  std::string refusal;  // why it cannot be exported, which matters only if its result is used
};

// One forward pass. Its last op gives the result.
struct TracedPass {
  Extent extent;
  std::vector<TracedOp> ops;
  StepId memory = kNoStep;
  StepId after_prefill = 0;  // the ops before this one filled an encoder-decoder's cache
};

// Notes the ops that run while it lives. Fused ops that only save time are taken apart.
class Tracer : public Recorder {
 public:
  Tracer(const Parameters& parameters, const Extent& extent);

  // Makes a tensor an input of the model, if it is defined.
  void declare(const std::string& name, bool of_source, const Tensor& tensor);
  // The encoder is done when an op reads these ids.
  void watch_for_decoder(const Tensor& ids) { decoder_ids_ = ids; }
  void end_prefill() { trace_.after_prefill = static_cast<StepId>(trace_.ops.size()); }
  // For the model to run with, if its blocks are to be marked.
  const Hooks& block_marks() const { return block_marks_; }

  TracedPass finish(const Var& result);

 private:
  class FormTracer;
  using Inputs = std::vector<TracedInput>;
  using Identity = std::tuple<const void*, std::vector<int64_t>, DType>;

  void record(const Op& op, const std::vector<Var>& outputs) override;
  void add_form(const Op& op, const Inputs& in, const std::vector<Var>& outputs);
  bool add_fused_op(const Op& op, const Inputs& in, const std::vector<Var>& outputs);
  void describe_general_op(const Op& op, TracedOp& traced);
  void describe_layer_op(const Op& op, TracedOp& traced);
  void describe_attention_op(const Op& op, TracedOp& traced);

  TracedInput input_for(const Tensor& tensor);
  TracedInput add(TracedOp op);
  // Adds the op as the maker of `result`.
  TracedInput add(TracedOp op, const Tensor& result);
  void bind(const Tensor& tensor, const TracedInput& made);

  TracedPass trace_;
  Hooks block_marks_;
  std::string block_;
  int64_t layer_ = -1;
  Tensor decoder_ids_;
  // By address, shape and type. The tensors are kept, so that no address comes twice.
  struct Known {
    Tensor tensor;
    TracedInput input;
  };
  std::map<Identity, Known> known_;
};

}  // namespace tapeformer
