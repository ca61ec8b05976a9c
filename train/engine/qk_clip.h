#pragma once

#include <map>
#include <string>
#include <vector>

#include "nn/transformer.h"
#include "train/engine/ranks.h"

namespace tapeformer {

// QK-clip (Kimi Team 2025), for one step. Where a head's largest score S in the step is above the
// limit t, its query and key weights are each multiplied by sqrt(t / S) after the update.
class QkClip {
 public:
  // Its hooks are `others`, if any, and one that notes each head's largest score.
  QkClip(const Transformer& model, double limit, const Hooks* others);
  QkClip(const QkClip&) = delete;
  QkClip& operator=(const QkClip&) = delete;

  const Hooks* hooks() const { return &hooks_; }
  // Once the step's forward passes are over: refuses a model whose weights it could not clip, and
  // takes the largest scores over all ranks.
  void gather(const Ranks& ranks);
  void shrink_weights() const;

 private:
  void note(const Site& site, const Var& scores);

  const Transformer& model_;
  double limit_;
  Hooks hooks_;
  std::map<std::string, std::vector<float>> largest_;  // by attention module, and then by head
};

}  // namespace tapeformer
