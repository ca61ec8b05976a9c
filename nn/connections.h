#pragma once
// Residual streams that are more than a running sum: Hyper-Connections, mHC and Attention
// Residuals.

#include "nn/block.h"

namespace tapeformer {

// How one sub-layer reads such a stream, and writes its branch back.
class Connection {
 public:
  struct Reading {
    Var input;  // [batch, length, width]
    std::function<Stream(const Var& branch)> write;
  };

  virtual ~Connection() = default;
  virtual Reading read(Stream x) const = 0;
};

// For sub-layer `index` of the `count` in a stack, or nothing if model.residual needs none. Index
// `count` is the stack's exit, which only reads, and so is made without `writes`.
std::shared_ptr<const Connection> make_connection(const Module& parent, const ModelConfig& config,
                                                  int64_t index, int64_t count, bool writes = true);

}  // namespace tapeformer
