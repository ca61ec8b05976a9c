#include "train/formats/modeling/module_tree.h"

#include <algorithm>

#include "core/check.h"
#include "nn/stack.h"
#include "train/formats/modeling/python_code.h"

namespace tapeformer {

const ModuleNode* ModuleNode::find(const std::string& child) const {
  const auto found = std::ranges::find(children, child, &ModuleNode::name);
  return found == children.end() ? nullptr : found->get();
}

bool ModuleNode::is_within(const ModuleNode& other) const {
  return this == &other || (parent != nullptr && parent->is_within(other));
}

std::string ModuleNode::code_from(const ModuleNode& owner) const {
  if (this == &owner) return "self";
  const std::string holder = parent->code_from(owner);
  if (parent->kind == kList) return fmt::format("{}[{}]", holder, name);
  return is_index(name) ? fmt::format("getattr({}, \"{}\")", holder, name) : holder + "." + name;
}

ModuleTree::ModuleTree(const Transformer& model, const RecordedPass& pass) : pass_(pass) {
  for (const Parameter& parameter : model.parameters().all()) {
    ModuleNode& node = node_for(parameter.spec().name);
    node.is_parameter = true;
    node.shape = parameter.spec().shape;
  }
  for (const Stack* stack : model.stacks()) {
    for (const Stack::Layer& layer : stack->layers()) node_for(layer.module.name()).is_block = true;
  }
  for (const auto& [name, node] : by_name_) {
    if (node->is_parameter && !node->children.empty())
      refuse("{} is the name of both a parameter and a module. Rename one of them", name);
  }
  for (StepId id = 0; id <= pass.result(); ++id) {
    for (ModuleNode* owner : owners_of(pass[id])) {
      for (; owner != nullptr; owner = owner->parent) {
        if (owner->first == kNoStep) owner->first = id;
        owner->last = id;
      }
    }
  }
  for (StepId id = 0; id <= pass.result(); ++id) {
    ModuleNode* layer = called_layer(pass[id]);
    if (layer == nullptr || layer->kind == ModuleNode::kLayer) continue;
    layer->kind = ModuleNode::kLayer;
    layer->first = id;
  }
  for (const auto& child : root_.children) choose_kind(*child);
  root_.kind = ModuleNode::kClass;
}

ModuleNode& ModuleTree::node_for(const std::string& name) {
  if (const auto found = by_name_.find(name); found != by_name_.end()) return *found->second;
  const size_t dot = name.rfind('.');
  ModuleNode& parent = dot == std::string::npos ? root_ : node_for(name.substr(0, dot));
  ModuleNode& node = *parent.children.emplace_back(std::make_unique<ModuleNode>());
  node.name = attribute_name(name.substr(dot + 1));
  node.parent = &parent;
  by_name_[name] = &node;
  return node;
}

// The parameters that a step reads, and the block that it ran in.
std::vector<ModuleNode*> ModuleTree::owners_of(const RecordedStep& step) const {
  std::vector<ModuleNode*> owners;
  if (step.is_leaf()) return owners;
  for (const StepId input : step.inputs) {
    if (input != kNoStep && pass_[input].op == "parameter")
      owners.push_back(by_name_.at(pass_[input].name));
  }
  if (!step.block.empty()) owners.push_back(by_name_.at(step.block));
  return owners;
}

// The module whose parameters are just the weight, and any bias, that this step takes.
ModuleNode* ModuleTree::called_layer(const RecordedStep& step) const {
  if (step.op != "linear" && step.op != "norm" && step.op != "embedding") return nullptr;
  const auto parameter = [&](size_t input, const char* name) -> ModuleNode* {
    const StepId id = step.inputs[input];
    if (id == kNoStep || pass_[id].op != "parameter") return nullptr;
    ModuleNode* node = by_name_.at(pass_[id].name);
    return node->name == name ? node->parent : nullptr;
  };
  ModuleNode* layer = parameter(step.op == "embedding" ? 0 : 1, "weight");
  const bool has_bias = step.op != "embedding" && step.inputs[2] != kNoStep;
  if (layer == nullptr || layer->is_block || layer->children.size() != (has_bias ? 2 : 1))
    return nullptr;
  const bool is_rms = step.op == "norm" && step.whole("rms") != 0;
  return !has_bias || (parameter(2, "bias") == layer && !is_rms) ? layer : nullptr;
}

const ModuleNode* ModuleTree::layer_of(const RecordedStep& step) const {
  const ModuleNode* layer = called_layer(step);
  if (layer == nullptr) return nullptr;
  const RecordedStep& first = pass_[layer->first];
  return first.op == step.op && first.settings == step.settings ? layer : nullptr;
}

void ModuleTree::choose_kind(ModuleNode& node) {
  if (node.is_parameter || node.kind == ModuleNode::kLayer) return;
  bool is_list = !node.is_block;
  for (size_t i = 0; i < node.children.size(); ++i) {
    choose_kind(*node.children[i]);
    is_list &= !node.children[i]->is_parameter && node.children[i]->name == std::to_string(i);
  }
  node.kind = is_list ? ModuleNode::kList : can_be_class(node) ? ModuleNode::kClass : node.kind;
}

bool ModuleTree::can_be_class(const ModuleNode& node) const {
  if (node.first == node.last) return node.is_block && node.first != kNoStep;
  if (node.first <= pass_.memory && node.last > pass_.memory) return false;
  for (StepId id = node.first; id <= node.last; ++id) {
    for (const ModuleNode* owner : owners_of(pass_[id])) {
      if (!owner->is_within(node) && !node.is_within(*owner)) return false;
    }
  }
  return true;
}

}  // namespace tapeformer
