#pragma once

#include <filesystem>
#include <memory>
#include <variant>

#include "autograd/onnx_builder.h"
#include "train/formats/number_formats.h"

namespace tapeformer {

// An ONNX graph under construction. Asked for the same node or constant twice, it gives the first
// one's name. So two values have one name exactly if they are computed in the same way.
class OnnxGraph : public OnnxBuilder {
 public:
  using Axes = std::vector<std::variant<std::string, int64_t>>;  // a name is a dynamic size

  // Matrices are stored in `format`. All arithmetic is f32.
  explicit OnnxGraph(NumberFormat format);
  ~OnnxGraph() override;
  OnnxGraph(const OnnxGraph&) = delete;
  OnnxGraph& operator=(const OnnxGraph&) = delete;

  Value input(const std::string& name, const Axes& axes, int64_t type = kInt64);
  void output(const std::string& name, const Value& value, const Axes& axes);

  void add_metadata(const std::string& key, const std::string& value);

  // An f32 tensor, which must stay as it is until `save`.
  Value weights(const std::string& name, const Tensor& values, bool exact);
  Value number(float value) override;
  Value integer(int64_t value) override;
  Value integers(const Integers& values) override;
  Value constant(const Tensor& values) override;
  std::vector<Value> node_outputs(const std::string& op, const std::vector<Value>& inputs,
                                  const Attributes& attributes, int count) override;

  // Where one message could not hold the weights, they go into <path>.data.
  void save(const std::filesystem::path& path);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tapeformer
