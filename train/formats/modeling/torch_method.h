#pragma once

#include "train/formats/modeling/module_tree.h"
#include "train/formats/modeling/python_code.h"

namespace tapeformer {

// What the methods of all the classes are written from.
struct TorchSource {
  TorchSource(const Transformer& model, const RecordedPass& recorded, std::set<std::string> taken);

  const RecordedPass& pass;
  ModuleTree tree;
  std::set<std::string> global_names;  // which no variable may hide
  std::vector<StepId> last_use;        // of each step's result
  bool has_windows = false;
};

// A method that runs some consecutive steps.
struct TorchMethod {
  std::vector<StepId> inputs, outputs;
  bool takes_batch = false;
  CodeLines lines;  // from its `def` on, and not indented for its class
};

struct TorchMethodRequest {
  const ModuleNode& owner;
  const char* name;
  StepId first, last;
  // The forward method of each class within the owner.
  const std::map<const ModuleNode*, TorchMethod>& members;
  // Gives the code for a constant that is too large to write out, such as self.constant_0.
  std::function<std::string(const Tensor&)> store;
};

TorchMethod write_torch_method(const TorchSource& source, const TorchMethodRequest& request);

}  // namespace tapeformer
