#pragma once

#include <functional>

#include "train/formats/onnx/onnx_lowering.h"
#include "train/formats/recording/recording.h"

namespace tapeformer {

// Adds the steps of a recording to an ONNX graph.
class OnnxWriter {
 public:
  using Value = OnnxGraph::Value;
  using KeysAndValues = Lowering::KeysAndValues;

  OnnxWriter(OnnxGraph& graph, const RecordedPass& pass)
      : graph_(graph), lower_(graph), pass_(pass) {}

  // Says what one of the recording's inputs is in the graph. Positions need not be given, and the
  // starts and lengths follow from the mask.
  void give_input(const std::string& name, bool of_source, const Value& value) {
    inputs_[{name, of_source}] = value;
  }
  Value input(const std::string& name, bool of_source);
  void give_dimension(Dimension dimension, const Value& owner, int64_t axis) {
    dimensions_.at(dimension) = {owner, axis};
  }
  // Says what a step is in the graph, which is then not computed.
  void give_step(StepId step, const Value& value) { values_[step] = value; }
  // The same for one whose columns are split into heads, which attention reads with no copy.
  void give_step(StepId step, const KeysAndValues& split, const Heads& heads) {
    by_head_[step] = {split, heads};
  }

  // Adds the steps that `result` depends on. At a `cache`, it calls `on_cache` with that step and
  // its new values, which must give the step.
  Value write(StepId result, const std::function<void(StepId, const Value&)>& on_cache = {});
  Value size(const SymbolicSize& size);

 private:
  using Values = std::vector<Value>;
  using Integers = OnnxGraph::Integers;

  Value value_of(StepId id);
  Value compute(const RecordedStep& step);
  Value given_step(const RecordedStep& step, const Values& in);
  Value general_step(const RecordedStep& step, const Values& in);
  Value layer_step(const RecordedStep& step, const Values& in);
  Value attention_step(const RecordedStep& step);
  Value reshape_step(const RecordedStep& step, const Value& x);
  Value without_padding(const RecordedStep& cache);
  Value vector_of(const std::vector<SymbolicSize>& sizes);
  int64_t columns_of(const RecordedStep& step, size_t input) const;

  OnnxGraph& graph_;
  Lowering lower_;
  const RecordedPass& pass_;
  std::map<std::pair<std::string, bool>, Value> inputs_;
  std::array<std::pair<Value, int64_t>, kDimensions> dimensions_;
  std::map<StepId, Value> values_;
  std::map<StepId, std::pair<KeysAndValues, Heads>> by_head_;
};

}  // namespace tapeformer
