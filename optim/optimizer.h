#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "autograd/parameters.h"

namespace tapeformer {

enum class OptimizerKind {
  kAdam,   // weight decay is an L2 penalty, added to the gradient
  kAdamW,  // weight decay is decoupled: it shrinks the weights directly
  kMuon,   // for the group kMatrix, with AdamW for the rest
  kSgd,    // with momentum; weight decay as in Adam
};

struct OptimizerConfig {
  OptimizerKind name = OptimizerKind::kAdamW;
  double lr = 1e-3;
  std::optional<double> matrix_lr, embedding_lr, head_lr;  // by group; `lr` unless set
  std::array<double, 2> betas = {0.9, 0.99};
  double eps = 1e-8;
  double momentum = 0.9;  // of SGD and Muon
  double weight_decay = 0.1;
  double clip_norm = 1;  // the largest global gradient norm; 0 for no clipping
};

// Updates the trainable ones among a set of allocated parameters, which must outlive it.
class Optimizer {
 public:
  Optimizer(Parameters& parameters, const OptimizerConfig& config);
  ~Optimizer();
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;

  // Clips the gradients, updates the parameters at `rate_factor` times their learning rates, and
  // clears the gradients. Returns their norm before clipping. If that is not finite, no parameter
  // or moment has changed.
  Tensor step(double rate_factor = 1);

  // What resuming needs: the number of updates, and the moments, each laid out like the gradients.
  int64_t steps() const { return steps_; }
  void set_steps(int64_t steps) { steps_ = steps; }
  const std::vector<Tensor>& moments() const { return moments_; }

 private:
  struct Segments;

  Parameters& parameters_;
  OptimizerConfig config_;
  std::unique_ptr<Segments> segments_;
  std::vector<Tensor> moments_;
  int64_t steps_ = 0;
};

}  // namespace tapeformer
