#pragma once

// Hooks read or replace a model's activations at named sites. docs/library.md lists the sites.
//
//   Hooks hooks;
//   hooks.edit("*.attention.heads", [&](const Site&, const Var& x) { return x * keep; });
//   const Var logits = model({.tokens = tokens, .hooks = &hooks});

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "autograd/var.h"

namespace tapeformer {

// A place in the forward pass. Its strings last only as long as the call of the hook.
struct Site {
  enum Role {
    kInput,    // of a block or a stack: [batch, length, width]
    kOutput,   // of a block, a stack, an attention or an FFN: [batch, length, width]
    kHeads,    // attention's result before its output projection: [batch, length, heads, head size]
    kNeurons,  // after the FFN's activation: [batch, length, FFN width]
    // The rest can only be read.
    kPattern,       // attention's probabilities: [batch, heads, queries, keys]
    kEntropy,       // of each row of those, in nats: [batch, heads, queries]
    kLargestScore,  // in each row, before the softmax: [batch, heads, queries]
    kResidual,      // the stream to which a sub-layer adds: [batch, length, width]
    kUpdate,        // what it adds, after any output norm and dropout: [batch, length, width]
    kRouting,       // 1 for each expert that a token goes to: [batch, length, experts]
    kLogits,        // [..., vocabulary]; in training, the scored positions, a few at a time
  };

  Role role = kOutput;
  std::string_view module;  // such as "decoder.blocks.5.attention"
  std::string_view stack;   // "encoder" or "decoder"
  int64_t layer = -1;       // in that stack, from 0; -1 outside the blocks
  std::string_view part;    // the module's name within its block; empty for the block itself
  Tensor lengths;           // i32 [batch]: the tokens that are not padding. Undefined if all count

  std::string name() const;  // such as "decoder.blocks.5.attention.heads"
};

// A list of hooks, which are called in the order that they were added, and are given f32 values.
// `sites` is a site's name, in which * stands for any text. It is an error if a forward pass has no
// such site. The list must last until the backward pass is over.
class Hooks {
 public:
  // Gets a constant, once for each forward pass. Reading changes no bit of any result.
  using Reader = std::function<void(const Site&, const Var&)>;
  // Returns a replacement of the same shape, or an undefined Var to change nothing. Gradients flow
  // through the replacement. With activation checkpointing (`recompute`), an editor inside a block
  // is called again during backward, and must then do the same.
  using Editor = std::function<Var(const Site&, const Var&)>;

  Hooks& read(std::string sites, Reader reader);
  // At every site of that role, if there is any.
  Hooks& read(Site::Role role, Reader reader);
  Hooks& edit(std::string sites, Editor editor);

 private:
  friend struct Pass;
  friend class Transformer;

  struct Hook {
    std::string sites;  // empty if it goes by role
    Site::Role role;
    Reader reader;
    Editor editor;
    mutable bool met = false;
  };

  static bool applies(const Hook& hook, const Site& site, bool replaying);
  bool wanted(const Site& site, bool replaying) const;
  // The value after all the hooks, or an undefined Var if none replaced it.
  Var visit(const Site& site, const Var& x, bool replaying) const;
  void check_all_met() const;

  std::vector<Hook> hooks_;
};

}  // namespace tapeformer
