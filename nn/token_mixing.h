#pragma once

// What a block needs to mix tokens in a way of its own: their positions, the mask, the cache and
// attention. docs/extending.md shows them at work.

#include <optional>
#include <string_view>

#include "nn/sublayers.h"

namespace tapeformer {

// These three describe the `length` tokens that each of the pass's `batch` rows reads now.

// i32 [batch, length]: each token's place in its own sequence, counted from 0.
Var token_positions(const Pass& pass, int64_t batch, int64_t length);
// f32 [batch, length, 1]: 1 for a token, and 0 for padding.
Var token_mask(const Pass& pass, int64_t batch, int64_t length);
// i32 [batch, length, cached tokens + length]: 1 where the model lets a query see a key, else 0.
Var attention_mask(const Pass& pass, int64_t batch, int64_t length);

// Remembers a value for each token, so that generation need not read the earlier tokens again.
class Cache : public Module {
 public:
  using Module::Module;

  // From [batch, length, ...] to [batch, earlier + length, ...]. While generating, it stores x and
  // puts the earlier tokens' values before it, with zeros for padding. Otherwise it returns x.
  // Call it once in each pass.
  Var operator()(const Var& x, const Pass& pass) const;
};

// Rotary positions, with this layer's model.rope_base, model.rope_scaling and model.rope_fraction.
class Rope {
 public:
  explicit Rope(const ModelConfig& config, const BlockOptions& block = {});

  // Rotates x, [batch, length, heads, even size], by each token's place. It returns x unless
  // model.positions is rope.
  Var operator()(const Var& x, const Pass& pass) const;

 private:
  std::optional<RopeOptions> options_;
};

struct AttendOptions {
  std::optional<bool> causal;  // unset: as the model's family says
  std::optional<float> scale;  // of the scores. Unset: 1 / sqrt(head size)
  int64_t window = 0;          // only the keys fewer than this many places away; 0 for all
  Var mask;                    // more to hide, or a bias; see GeneralAttentionOptions
  float cap = 0;               // a soft cap on the scores; 0 for none
};

// The attention op on [batch, length, heads, size], under the model's mask. It never attends to
// padding. If the keys outnumber the queries, as they do after a Cache, the queries are the last
// tokens. It gives the module `at` the hook sites pattern, entropy and largest_score.
Var attend(const Module& at, const Var& queries, const Var& keys, const Var& values,
           const Pass& pass, const AttendOptions& options = {});

}  // namespace tapeformer
