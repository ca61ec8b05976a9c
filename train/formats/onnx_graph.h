#pragma once

#include <filesystem>
#include <memory>
#include <variant>

#include "train/formats/number_formats.h"

namespace tapeformer {

// An ONNX graph at opset 17, under construction. Values are known by their names.
class OnnxGraph {
 public:
  using Value = std::string;
  using Integers = std::vector<int64_t>;
  using Attributes = std::vector<std::pair<std::string, std::variant<int64_t, float, Integers>>>;
  using Axes = std::vector<std::variant<std::string, int64_t>>;  // a name is a dynamic size

  // ONNX's numbers for element types, for Cast.
  static constexpr int64_t kFloat = 1, kInt64 = 7, kBool = 9;

  // Matrices are stored in `format`. All arithmetic is f32.
  explicit OnnxGraph(NumberFormat format);
  ~OnnxGraph();
  OnnxGraph(const OnnxGraph&) = delete;
  OnnxGraph& operator=(const OnnxGraph&) = delete;

  Value input(const std::string& name, const Axes& axes);  // int64
  void output(const std::string& name, const Value& value, const Axes& axes);

  void add_metadata(const std::string& key, const std::string& value);

  // An f32 tensor, which must stay as it is until `save`.
  Value weights(const std::string& name, const Tensor& values, bool exact);
  Value number(float value);
  Value integer(int64_t value);
  Value integers(const Integers& values);
  // Asked for the same node twice, it gives the first one's value. `output` picks among several.
  Value node(const std::string& op, const std::vector<Value>& inputs,
             const Attributes& attributes = {}, int output = 0);

  // Where one message could not hold the weights, they go into <path>.data.
  void save(const std::filesystem::path& path);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tapeformer
