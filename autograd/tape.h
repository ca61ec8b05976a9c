#pragma once

#include <any>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "autograd/var.h"

namespace tapeformer {

// The argument of an op's backward closure: the gradients of its outputs, and the places for those
// of its inputs. Indices follow the op's inputs and outputs.
class Gradients {
 public:
  // The gradient of an output. With several outputs, one that nothing used has an undefined one.
  const Tensor& output(size_t index = 0) const { return outputs_.at(index); }

  bool wanted(size_t input) const { return inputs_.at(input) != nullptr; }
  // Adds a tensor to an input's gradient, if that input needs one.
  void add(size_t input, const Tensor& gradient) const;
  // Instead of `add`, for a kernel: the buffer of that gradient. Write all of it, adding to what is
  // there if its `add` is set. Undefined if the input needs no gradient.
  Destination input(size_t index) const;
  // The type that will do for `add`: the input's own, or bf16 if its gradient is only going to be
  // rounded to that. Writing it so at once saves a pass over a large one.
  DType type_needed(size_t input) const;

 private:
  friend class Tape;

  std::vector<std::shared_ptr<GradientSlot>> inputs_;
  std::vector<Tensor> outputs_;
};

using Backward = std::function<void(const Gradients&)>;

class OnnxBuilder;  // in autograd/onnx_builder.h

// How an op is exported to ONNX. It gets the names that the op's inputs have in the graph, adds the
// nodes that compute the op, and returns the names of its outputs.
using OnnxForm = std::function<std::vector<std::string>(OnnxBuilder& graph,
                                                        const std::vector<std::string>& inputs)>;

// One call of an op. An absent input is an undefined Var.
struct Op {
  std::string_view name;
  std::vector<Var> inputs;
  std::any attributes;  // whatever else a Recorder needs to know
  OnnxForm onnx;        // optional; a model that uses a custom op without one cannot be exported
};

// Every op ends with this call, built-in or not. It wraps the results, puts `backward` on the open
// tape and tells the Recorder. `backward` should capture only the tensors that it reads.
Var apply_op(const Op& op, Tensor output, Backward backward);
std::vector<Var> apply_op(const Op& op, std::vector<Tensor> outputs, Backward backward);

// Calls `action` during backward, once the ops that come after this call have their gradients.
// With no tape open, it does nothing.
void on_backward(std::function<void()> action);

// While a tape is open on a thread, ops append their backward closures to it. Tapes nest.
class Tape {
 public:
  Tape();
  ~Tape();
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  // Runs the closures last to first and destroys each, so activations are freed on the way.
  void backward(const Var& loss);
  // The same, from a result of any shape and that result's gradient.
  void backward(const Var& result, const Tensor& gradient);

  // Whether a tape is open on this thread and has recorded nothing yet.
  static bool is_blank();

 private:
  friend std::vector<Var> apply_op(const Op&, std::vector<Tensor>, Backward);
  friend void on_backward(std::function<void()>);

  struct Entry {
    std::vector<std::shared_ptr<GradientSlot>> inputs, outputs;
    Backward backward;
  };
  std::vector<Entry> entries_;
  Tape* outer_;
};

// Suspends the open tape for its scope.
class NoTape {
 public:
  NoTape();
  ~NoTape();
  NoTape(const NoTape&) = delete;
  NoTape& operator=(const NoTape&) = delete;

 private:
  Tape* suspended_;
};

// Sees every op that runs on its thread during its lifetime, with or without a tape. Ops that it
// runs itself are neither seen nor taped.
class Recorder {
 public:
  Recorder();
  virtual ~Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  // Tells this thread's recorder about an op, if there is a recorder. apply_op calls it.
  static void notify(const Op& op, const std::vector<Var>& outputs);

 private:
  virtual void record(const Op& op, const std::vector<Var>& outputs) = 0;

  Recorder* outer_;
};

// Mixed precision. For its scope, `linear` multiplies operands of this type and returns that type.
// The default is f32. Under int16, tensors stay f32, and large products round them to 12 bits.
class Precision {
 public:
  explicit Precision(DType operands);
  ~Precision();
  Precision(const Precision&) = delete;
  Precision& operator=(const Precision&) = delete;

  static DType current();
  // The type of the tensors that `linear` reads and returns: f32 or bf16.
  static DType operands();

 private:
  DType outer_;
};

}  // namespace tapeformer
