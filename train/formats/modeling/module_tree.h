#pragma once

#include <memory>

#include "train/formats/recording/recording.h"

namespace tapeformer {

// A module of the model, as the names of the parameters show it, and what it is in PyTorch.
struct ModuleNode {
  enum Kind {
    kWeights,  // it only holds parameters and other modules, with which another computes
    kList,     // of modules numbered from 0
    kLayer,    // a Linear, an Embedding or a norm
    kClass,    // with a forward method of its own: the steps from `first` to `last`
  };

  std::string name;  // as an attribute of its parent
  ModuleNode* parent = nullptr;
  std::vector<std::unique_ptr<ModuleNode>> children;
  Shape shape;  // of a parameter, which is a node with no children
  bool is_parameter = false, is_block = false;

  Kind kind = kWeights;
  StepId first = kNoStep, last = kNoStep;  // for a layer, a step that shows which one it is

  const ModuleNode* find(const std::string& child) const;
  // Whether it is `other`, or inside that.
  bool is_within(const ModuleNode& other) const;
  // Its name in a state dict, with a dot after each part.
  std::string prefix() const { return parent == nullptr ? "" : parent->prefix() + name + "."; }
  // How a method of `owner` reaches it, as in self.blocks[0].ffn.
  std::string code_from(const ModuleNode& owner) const;
};

// Gives each module the steps that it runs. Those are the steps from the first use of its
// parameters to the last, if no other module's come between. A block has all that ran in it.
class ModuleTree {
 public:
  ModuleTree(const Transformer& model, const RecordedPass& pass);

  const ModuleNode& root() const { return root_; }
  const ModuleNode& parameter(const RecordedStep& step) const { return *by_name_.at(step.name); }
  // The layer of which this step is a plain call, or null.
  const ModuleNode* layer_of(const RecordedStep& step) const;

 private:
  ModuleNode& node_for(const std::string& name);
  std::vector<ModuleNode*> owners_of(const RecordedStep& step) const;
  ModuleNode* called_layer(const RecordedStep& step) const;
  void choose_kind(ModuleNode& node);
  bool can_be_class(const ModuleNode& node) const;

  const RecordedPass& pass_;
  ModuleNode root_;
  std::map<std::string, ModuleNode*> by_name_;
};

}  // namespace tapeformer
