#pragma once

#include <exception>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "autograd/parameters.h"
#include "autograd/tape.h"
#include "train/formats/onnx_lowering.h"

namespace tapeformer {

// Follows a forward pass, and adds each op to an ONNX graph.
//
// An op sees plain numbers, such as the 5 in reshape(x, {3, 5, 8}). To tell a length from a fixed
// size, the tracer is given the trace of a pass on an input of another size. A number that is the
// same in both is a constant. One that differs must follow a dynamic axis, or the model is refused.
class OnnxTracer : public Recorder {
 public:
  using Value = OnnxGraph::Value;
  using Integers = OnnxGraph::Integers;

  struct Step {
    std::string op;
    std::vector<Value> results;
  };
  struct Trace {
    std::vector<Step> steps;
    std::vector<Integers> sizes;  // each list of numbers that might have been dynamic, in order
  };

  // Without `other`, every size is taken as a constant. `is_long` tells which of the two this is.
  OnnxTracer(OnnxGraph& graph, const Parameters& parameters, bool is_long, const Trace* other);

  // Says what a tensor is in the graph, and returns it.
  Tensor bind(const Tensor& tensor, const Value& value);
  // Makes the axes of a bound tensor the dynamic sizes that others may follow.
  void add_dynamic_axes(const Tensor& ids);
  // Binds the i32 [batch] lengths of a padded batch, which the graph has as a [batch, length] mask.
  Tensor bind_padding(const Tensor& lengths, const Value& mask);

  // The trace, whose last step gives `result`. Throws an InputError if an op could not be added.
  Trace finish(const Var& result);

  // Throws an InputError unless two traces into one graph computed the same values.
  static void check_same(const Trace& a, const Trace& b);

 private:
  // A number, as it was in each of the two passes.
  struct Size {
    int64_t in_short, in_long;
    bool is_fixed() const { return in_short == in_long; }
    bool operator==(const Size&) const = default;
  };
  // An axis of a value in the graph.
  struct Axis {
    Size size;
    Value owner;
    int64_t index;
  };
  using Values = std::vector<Value>;

  void record(const Op& op, const std::vector<Var>& outputs) override;
  void add_op(const Op& op, const std::vector<Var>& outputs);
  // Empty for an absent tensor. One that no op made is a constant.
  Value value_of(const Tensor& tensor);
  Value general_op(const Op& op, const Values& in, const Tensor& result);
  Value layer_op(const Op& op, const Values& in, const Shape& result);
  Value attention_op(const Op& op, const Values& in);

  std::vector<Size> sizes_of(const Integers& numbers);
  std::vector<Size> sizes_of(const Shape& shape) {
    return sizes_of(Integers(shape.begin(), shape.end()));
  }
  std::optional<Value> find_size(Size size, const std::vector<Axis>& nearby = {});
  Value scalar_size(Size size);
  Value vector_of(const Values& scalars);
  Value reshape_op(const Value& x, const Shape& from, const Shape& to);
  Value slice_bound(Size bound, Size whole);
  Value constant_of(const Tensor& tensor);
  Value positions_from(Size first, const Value& x);
  Value mask_of(const Tensor& lengths, const Value& keys);
  Lowering::KeyRange range_of(const AttentionMask& mask, const Op& op, const Values& in);

  OnnxGraph& graph_;
  Lowering lower_;
  bool is_long_;
  const Trace* other_;
  Trace trace_;
  std::exception_ptr refusal_;
  std::vector<Axis> dynamic_axes_;
  Tensor lengths_;
  Value padding_mask_;
  // By address, shape and type. The tensors are kept, so that no address comes twice.
  std::map<std::tuple<const void*, Integers, DType>, std::pair<Tensor, Value>> known_;
};

}  // namespace tapeformer
