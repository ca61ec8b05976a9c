#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "core/tensor.h"

namespace tapeformer {

// The ONNX graph that an export is writing, at opset 17. An op's OnnxForm adds its nodes to it:
//
//   Op op{"sine", {x}};
//   op.onnx = [](OnnxBuilder& graph, const std::vector<std::string>& inputs) {
//     return std::vector{graph.node("Sin", inputs)};
//   };
//
// In the graph, real numbers are f32, and indices and masks are int64. The batch size and the
// length are not fixed, so a form that needs them reads them with a Shape node.
class OnnxBuilder {
 public:
  using Value = std::string;  // the name of a tensor in the graph
  using Integers = std::vector<int64_t>;
  using Attribute = std::variant<int64_t, float, Integers, std::string>;
  using Attributes = std::vector<std::pair<std::string, Attribute>>;

  // ONNX's numbers for element types, for a Cast node.
  static constexpr int64_t kFloat = 1, kInt64 = 7, kBool = 9;

  OnnxBuilder() = default;
  virtual ~OnnxBuilder() = default;
  OnnxBuilder(const OnnxBuilder&) = delete;
  OnnxBuilder& operator=(const OnnxBuilder&) = delete;

  // Adds a node of a standard operator, such as "MatMul", and returns its first output.
  Value node(const std::string& op, const std::vector<Value>& inputs,
             const Attributes& attributes = {}) {
    return node_outputs(op, inputs, attributes, 1).front();
  }
  // The same, for an operator with `count` outputs, such as "TopK".
  virtual std::vector<Value> node_outputs(const std::string& op, const std::vector<Value>& inputs,
                                          const Attributes& attributes, int count) = 0;

  // Constants: an f32 scalar, an int64 scalar, an int64 vector, and a tensor of any shape.
  virtual Value number(float value) = 0;
  virtual Value integer(int64_t value) = 0;
  virtual Value integers(const Integers& values) = 0;
  virtual Value constant(const Tensor& values) = 0;
};

}  // namespace tapeformer
