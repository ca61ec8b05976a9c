#pragma once

#include "nn/sublayers.h"

namespace tapeformer {

// A mixture of FFNs. Each token goes through the few that a router rates highest, and none is
// dropped. In training it adds a loss that keeps their loads even.
class Experts : public Module {
 public:
  Experts(const Module& parent, std::string_view name, const ModelConfig& config,
          const BlockOptions& block = {});

  Var operator()(const Var& x, const Pass& pass) const;

 private:
  void balance(const Var& probabilities, const Tensor& chosen, const Pass& pass) const;

  int64_t active_;
  Linear router_;
  std::vector<FeedForward> experts_;
  std::optional<FeedForward> shared_;  // all the shared experts, as one wider FFN
};

}  // namespace tapeformer
