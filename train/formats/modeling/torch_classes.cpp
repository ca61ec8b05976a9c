// Each module is written as if it had a class to itself. Those that then read alike, but for their
// settings, share one.

#include "train/formats/modeling/torch_classes.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/tensor_internals.h"
#include "train/formats/modeling/torch_method.h"

namespace tapeformer {
namespace {

// Whole numbers are stored as integers, which loading a model in a narrower type does not round.
RawTensor stored_constant(const std::string& name, const Tensor& constant) {
  const bool is_integral = constant.dtype() == DType::kI32;
  const std::vector<float> reals = is_integral ? std::vector<float>() : constant.to_vector();
  const bool is_whole = std::ranges::all_of(
      reals, [](float x) { return std::abs(x) < 0x1p60F && x == std::round(x); });
  std::vector<int64_t> integers;
  if (is_whole) integers.assign(reals.begin(), reals.end());
  if (is_integral) integers.assign(constant.ints().begin(), constant.ints().end());
  const auto bytes = std::make_shared<std::string>(is_whole ? bytes_of(std::span(integers))
                                                            : bytes_of(std::span(reals)));
  return {name, is_whole ? "I64" : "F32", constant.shape(), {bytes, *bytes}};
}

std::string camel_case(const std::string& name) {
  std::string camel;
  bool starts_word = true;
  for (const char c : name) {
    if (c != '_') camel += starts_word ? static_cast<char>(std::toupper(c)) : c;
    starts_word = c == '_';
  }
  return camel;
}

int height_of(const ModuleNode& node) {
  int below = 0;
  for (const auto& child : node.children) below = std::max(below, height_of(*child));
  return below + (node.kind == ModuleNode::kClass ? 1 : 0);
}

class ClassWriter {
 public:
  ClassWriter(const Transformer& model, const RecordedPass& pass,
              const std::set<std::string>& global_names)
      : source_(model, pass, global_names) {}

  // Members come first, since their classes' names stand in their owners' code.
  TorchClasses write() {
    std::map<int, std::vector<const ModuleNode*>> by_height;
    list_classes(source_.tree.root(), by_height);
    for (const auto& level : by_height) {
      std::vector<std::vector<Draft>> groups;
      std::map<std::string, size_t> group_of;
      for (const ModuleNode* node : level.second) {
        Draft own = draft(*node);
        const std::string outline = with_settings(
            fmt::format("{}\n{}", fmt::join(own.declarations, "\n"), fmt::join(own.methods, "\n")),
            [](const CodeSetting& setting) {
              return marked_setting({setting.name, ""});
            });
        const size_t group = group_of.try_emplace(outline, groups.size()).first->second;
        groups.resize(std::max(groups.size(), group + 1));
        groups[group].push_back(std::move(own));
      }
      for (const std::vector<Draft>& group : groups) write_class(group);
    }
    return result_;
  }

 private:
  struct Draft {
    const ModuleNode* node;
    CodeLines declarations, methods;
  };

  static void list_classes(const ModuleNode& node,
                           std::map<int, std::vector<const ModuleNode*>>& by_height) {
    if (node.kind == ModuleNode::kClass) by_height[height_of(node)].push_back(&node);
    for (const auto& child : node.children) list_classes(*child, by_height);
  }

  Draft draft(const ModuleNode& node) {
    Draft own{&node};
    for (const auto& child : node.children) declare(*child, node, own.declarations);
    std::map<const void*, std::string> stored;
    const auto store = [&](const Tensor& constant) {
      const auto [entry, is_new] = stored.try_emplace(TensorInternals::address(constant));
      if (!is_new) return entry->second;
      const std::string name = fmt::format("constant_{}", stored.size() - 1);
      const RawTensor& tensor =
          result_.constants.emplace_back(stored_constant(node.prefix() + name, constant));
      const bool is_whole = tensor.dtype == "I64";
      own.declarations.push_back(fmt::format("self.register_buffer(\"{}\", torch.zeros({}{}))",
                                             name, fmt::join(constant.shape(), ", "),
                                             is_whole ? ", dtype=torch.long" : ""));
      return entry->second = "self." + name + (constant.dtype() == DType::kI32 ? "" : ".float()");
    };
    const auto add_method = [&](const char* name, StepId first, StepId last) {
      TorchMethod method = write_torch_method(source_, {node, name, first, last, methods_, store});
      own.methods.emplace_back();
      own.methods.insert(own.methods.end(), method.lines.begin(), method.lines.end());
      methods_[&node] = std::move(method);
    };
    const RecordedPass& pass = source_.pass;
    if (node.parent != nullptr) {
      add_method("forward", node.first, node.last);
    } else {
      if (pass.memory != kNoStep) add_method("encode", 0, pass.memory);
      add_method("forward", pass.memory + 1, pass.result());
    }
    return own;
  }

  std::string layer_constructor(const ModuleNode& node) const {
    const RecordedStep& step = source_.pass[node.first];
    const Shape& shape = node.find("weight")->shape;
    const char* bias = node.find("bias") != nullptr ? "" : ", bias=False";
    if (step.op == "embedding") return fmt::format("Embedding({}, {})", shape[0], shape[1]);
    if (step.op == "linear") return fmt::format("Linear({}, {}{})", shape[1], shape[0], bias);
    const std::string eps = python_float(step.number("eps"));
    if (step.whole("rms") != 0) return fmt::format("RMSNorm({}, eps={})", shape[0], eps);
    return fmt::format("LayerNorm({}, eps={}{})", shape[0], eps, bias);
  }

  // The expression that makes a node. `rest` gets the members that it leaves to later statements.
  std::string constructor(const ModuleNode& node, std::vector<const ModuleNode*>& rest) const {
    if (node.is_parameter) return fmt::format("parameter({})", fmt::join(node.shape, ", "));
    if (node.kind == ModuleNode::kClass) return constructors_.at(&node);
    if (node.kind == ModuleNode::kLayer) return layer_constructor(node);
    CodeLines parts;
    for (const auto& child : node.children) {
      if (node.kind == ModuleNode::kList) {
        parts.push_back(constructor(*child, rest));
      } else if (child->is_parameter && !is_index(child->name)) {
        parts.push_back(fmt::format("{}=[{}]", child->name, fmt::join(child->shape, ", ")));
      } else {
        rest.push_back(child.get());
      }
    }
    if (node.kind == ModuleNode::kList)
      return fmt::format("nn.ModuleList({})", python_list(parts, 2));
    return parts.empty() ? "nn.Module()" : fmt::format("Weights({})", fmt::join(parts, ", "));
  }

  void declare(const ModuleNode& node, const ModuleNode& owner, CodeLines& lines) const {
    std::vector<const ModuleNode*> rest;
    const std::string made = constructor(node, rest);
    lines.push_back(
        is_index(node.name)
            ? fmt::format("setattr({}, \"{}\", {})", node.parent->code_from(owner), node.name, made)
            : fmt::format("{} = {}", node.code_from(owner), made));
    for (const ModuleNode* member : rest) declare(*member, owner, lines);
  }

  std::string wanted_name(const ModuleNode& node) const {
    const ModuleNode* named = &node;
    while (is_index(named->name)) named = named->parent;
    std::string name = named->name == "ffn" ? "feed_forward" : named->name;
    if (named != &node && name.size() > 1 && name.ends_with('s')) name.pop_back();
    if (node.is_block && source_.pass.memory != kNoStep) name = named->parent->name + "_" + name;
    return camel_case(name);
  }

  std::string class_name(const ModuleNode& node) {
    if (node.parent == nullptr) return "Network";
    std::string name = unused_name(
        wanted_name(node),
        [&](const std::string& each) {
          return source_.global_names.contains(each) || is_python_keyword(each) ||
                 each.ends_with("Error");
        },
        "");
    source_.global_names.insert(name);
    return name;
  }

  // The docstring of a second class for one kind of module, which says why there is one.
  std::string variant_note(const ModuleNode& node, const std::string& name) {
    if (node.parent == nullptr) return "";
    const auto [first, is_first] = first_classes_.try_emplace(wanted_name(node), name);
    if (is_first) return "";
    return fmt::format(
        "    \"\"\"Not a {}, as its layers or steps differ. First used for {}\"\"\"\n\n",
        first->second, node.prefix());
  }

  // For each setting in a draft, in order: its name and its value in each of the group.
  static std::vector<CodeLines> settings_of(const std::vector<Draft>& group) {
    std::vector<CodeLines> settings;
    for (const Draft& draft : group) {
      size_t index = 0;
      for (const CodeLines& lines : {draft.declarations, draft.methods}) {
        with_settings(fmt::format("{}", fmt::join(lines, "")), [&](const CodeSetting& setting) {
          if (index == settings.size()) settings.push_back({setting.name});
          settings[index++].push_back(setting.literal);
          return "";
        });
      }
    }
    return settings;
  }

  void write_class(const std::vector<Draft>& group) {
    const Draft& first = group.front();
    const std::string name = class_name(*first.node);
    const std::vector<CodeLines> settings = settings_of(group);
    std::map<CodeLines, std::string> argument_for;  // each setting that differs within the group
    CodeLines signature = {"self"}, attributes;
    std::vector<CodeLines> given(group.size());
    size_t index = 0;
    const auto resolved = [&](const std::string& line, bool in_method) {
      return with_settings(line, [&](const CodeSetting& setting) {
        const CodeLines& values = settings[index++];
        if (std::count(values.begin() + 1, values.end(), setting.literal) == std::ssize(group))
          return setting.literal;
        std::string& argument = argument_for[values];
        if (argument.empty()) {
          argument = unused_name(setting.name, [&](const std::string& each) {
            return first.node->find(each) != nullptr || std::ranges::count(signature, each) > 0;
          });
          signature.push_back(argument);
          for (size_t i = 0; i < group.size(); ++i)
            given[i].push_back(argument + "=" + marked_setting({setting.name, values[i + 1]}));
        }
        const std::string kept = fmt::format("self.{0} = {0}", argument);
        if (in_method && std::ranges::count(attributes, kept) == 0) attributes.push_back(kept);
        return in_method ? "self." + argument : argument;
      });
    };
    std::string declarations, methods;
    for (const std::string& line : first.declarations)
      declarations += wrapped_line("        " + resolved(line, false));
    for (const std::string& line : first.methods)
      methods += line.empty() ? "\n" : wrapped_line("    " + resolved(line, true));
    for (const std::string& line : attributes) declarations += "        " + line + "\n";
    result_.code += fmt::format(
        "{}class {}(nn.Module):\n{}    def __init__({}):\n        super().__init__()\n{}{}",
        result_.code.empty() ? "" : "\n\n", name, variant_note(*first.node, name),
        fmt::join(signature, ", "), declarations, methods);
    for (size_t i = 0; i < group.size(); ++i)
      constructors_[group[i].node] = fmt::format("{}({})", name, fmt::join(given[i], ", "));
  }

  TorchSource source_;
  TorchClasses result_;
  std::map<const ModuleNode*, TorchMethod> methods_;
  std::map<const ModuleNode*, std::string> constructors_;
  std::map<std::string, std::string> first_classes_;  // by the name that they wanted
};

}  // namespace

TorchClasses write_torch_classes(const Transformer& model, const RecordedPass& pass,
                                 const std::set<std::string>& global_names) {
  return ClassWriter(model, pass, global_names).write();
}

}  // namespace tapeformer
