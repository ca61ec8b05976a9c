#pragma once

// A model's forward pass as a list of steps, whose sizes are formulas of the input's. It is what
// the exports to ONNX and to a PyTorch modelling file are written from, so neither knows any
// design.

#include <array>
#include <map>
#include <string>
#include <vector>

#include "autograd/onnx_builder.h"
#include "nn/transformer.h"

namespace tapeformer {

// The sizes that a caller chooses. `kPastLength` counts the tokens in the cache.
enum Dimension { kBatchSize, kLength, kPastLength, kSourceLength, kDimensions };
using Extent = std::array<int64_t, kDimensions>;

using StepId = int;  // a step's index, which also stands for its result
constexpr StepId kNoStep = -1;

// constant + factors . extent, plus the size of an axis of `owner` if there is one.
struct SymbolicSize {
  int64_t constant = 0;
  Extent factors{};
  StepId owner = kNoStep;
  int axis = 0;
  bool is_known = true;  // if not, it follows no such formula

  bool is_fixed() const { return is_known && owner == kNoStep && factors == Extent{}; }
  bool operator==(const SymbolicSize&) const = default;
};

// The end of a slice that runs to the end of its axis. Other bounds are as in Python.
constexpr int64_t kToTheEnd = INT64_MAX;

// One op with one result. Most are those of autograd/ops.h, with the inputs that they have there.
// The others, and those that differ:
//
//   input             `name` is ids, features, types, positions, table_positions, span_positions,
//                     mask, starts, lengths or prefix_lengths. The setting `source` marks an
//                     encoder's
//   parameter         `name`
//   constant          `values`
//   full              the setting `value`, in the shape `sizes`
//   size              sizes[0], as a scalar
//   arange            sizes[1] integers from sizes[0] on
//   relative_buckets  (table): its rows around the middle one, out to a distance of sizes[0]
//   shifted           (counts): max(0, counts + sizes[0])
//   cache             (x, mask): x after the earlier tokens' values, and 0 where any mask is
//   keep              (x): it depends on an encoder-decoder's source alone, so it serves each token
//   attention         (queries, keys and values, relative bias, mask, starts, lengths, prefix
//                     lengths). sizes[0] is the first query's place; without it, they are the last
//   attention_range   the same, with queries and keys of four axes
//   onnx_node         one output of a node in the ONNX form of the custom op `name`
//   onnx_integers     a constant in such a form
struct RecordedStep {
  std::string op;
  std::vector<StepId> inputs;  // kNoStep for an absent one
  std::map<std::string, double> settings;
  std::vector<SymbolicSize> sizes;
  std::string name;
  Tensor values;
  std::string onnx_operator;
  OnnxBuilder::Attributes onnx_attributes;

  std::vector<SymbolicSize> shape;  // of the result
  bool is_integral = false;
  std::string block;  // the name of the block that ran it, if blocks are marked
  int64_t layer = -1;

  double number(const std::string& key) const { return settings.at(key); }
  int64_t whole(const std::string& key) const { return static_cast<int64_t>(settings.at(key)); }
  int rank() const { return static_cast<int>(shape.size()); }
  // Whether it stands for something that is given, and computes nothing.
  bool is_leaf() const { return op == "input" || op == "parameter" || op == "constant"; }
};

struct RecordedPass {
  std::vector<RecordedStep> steps;  // each comes after its inputs, and the last gives the result
  StepId memory = kNoStep;          // the output of an encoder-decoder's encoder

  const RecordedStep& operator[](StepId id) const { return steps.at(id); }
  StepId result() const { return static_cast<StepId>(steps.size()) - 1; }
};

struct RecordingOptions {
  bool cache = false;         // the tokens follow others, which are in a cache
  bool padding = false;       // with a cache, rows may be padded at either end
  bool token_types = false;   // the caller gives each token's type
  bool marks_blocks = false;  // each block then finishes its own residual additions
  bool ends_before_head = false;
};

// Runs the model on inputs of several sizes. Throws an InputError unless they all lead to the same
// steps. The recording shares the model's parameters.
RecordedPass record_model(const Transformer& model, const RecordingOptions& options);

// The settings of a step, as its op had them.
Heads heads_of(const RecordedStep& step);
NormOptions norm_options_of(const RecordedStep& step);
RopeOptions rope_options_of(const RecordedStep& step);

}  // namespace tapeformer
