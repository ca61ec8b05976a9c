#pragma once

#include "train/formats/onnx/onnx_writer.h"

namespace tapeformer {

// The inputs past_key_values.N.key and .value, and the outputs present.N.key and .value.
//
// Runtimes expect just these two for each layer, as [batch, heads, length, head size], and all of
// one shape. So whatever a layer remembers is cut into heads: the first half of its columns go
// among the keys, and the rest among the values. For attention's own keys and values, that is the
// usual layout. Zeros fill any room that is left.
class OnnxCache {
 public:
  using Value = OnnxGraph::Value;

  // Declares the inputs.
  OnnxCache(OnnxGraph& graph, OnnxWriter& writer, const RecordedPass& pass,
            const ModelConfig& config);

  int64_t heads() const { return heads_; }
  // A runtime that pads prompts on the right leaves that padding between a prompt and its answer.
  // If the model counts the distance between tokens, the cache is read with all its padding moved
  // to the front. Returns the attention mask to go with that.
  Value close_gaps(const Value& mask);
  // Gives the writer a `cache` step, whose new values are x.
  void extend(StepId id, const Value& x);
  void add_outputs();

 private:
  struct Layer {
    int64_t used_heads = 0;
    std::vector<Value> keys, values;
  };

  int64_t heads_for(const RecordedStep& step) const;
  std::string name_of(const char* when, int64_t layer, const char* part) const;
  Value with_zeros(const Value& x, int rank, int axis, int64_t count);

  OnnxGraph& graph_;
  OnnxWriter& writer_;
  Lowering lower_;
  const RecordedPass& pass_;
  bool has_encoder_;
  int64_t head_size_, heads_ = 1;
  std::vector<Layer> layers_;
  Value order_;  // [batch, all tokens]: in which they are read, if gaps are closed
};

// What an encoder-decoder's decoder keeps of the source: outputs present.N.encoder.key and .value
// of the encoder's graph, and inputs past_key_values.N.encoder.key and .value of the decoder's.
void add_kept_outputs(OnnxGraph& graph, OnnxWriter& writer, const RecordedPass& pass,
                      const Heads& heads);
void add_kept_inputs(OnnxGraph& graph, OnnxWriter& writer, const RecordedPass& pass,
                     const Heads& heads);

}  // namespace tapeformer
