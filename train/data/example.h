#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace tapeformer {

struct Clip;

// One sequence for the model, and what it should predict. To predict the next token of "a b c",
// `tokens` are the ids of "a b" and `targets` those of "b c".
struct Example {
  std::vector<int32_t> tokens;
  std::vector<int32_t> targets;  // one for each token; kNoTarget where nothing is scored
  std::vector<int32_t> source;   // what an encoder-decoder's encoder reads
  int32_t prefix = 0;            // in a prefix LM, how many leading tokens all see each other
  std::vector<int32_t> positions,
      span_positions;          // GLM's two position ids for each token, or empty
  std::vector<int32_t> types;  // BERT's segment id for each token, or empty
  float score = 0;             // what a model with one output should give
  // In contrastive training: a text that belongs with this one, and then any that do not.
  std::vector<std::vector<int32_t>> others;
  std::vector<size_t> hashes;  // of this text and of those, before any was cropped
  bool truncated = false;      // some of its row's text did not fit the context
  int64_t row = -1;            // of the data, if it was made from one
  std::shared_ptr<Clip> clip;  // what an encoder of speech reads, in place of `source`
};

}  // namespace tapeformer
