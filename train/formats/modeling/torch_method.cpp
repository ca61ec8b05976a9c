// Turns steps into statements. A short expression that is used once stands where it is used, and
// any other gets a variable.

#include "train/formats/modeling/torch_method.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "train/formats/modeling/torch_ops.h"

namespace tapeformer {
namespace {

// Until the variables have names, each is its step's number between these. A letter before that
// keeps it from being taken for a number that a loop could count.
constexpr char kVariableStart = '\4', kVariableEnd = '\5';

std::string variable_for(StepId id) {
  return fmt::format("{}v{}{}", kVariableStart, id, kVariableEnd);
}

std::string with_variables(const std::string& code,
                           const std::function<std::string(StepId)>& name) {
  std::string result;
  size_t done = 0;
  for (size_t start = code.find(kVariableStart); start != std::string::npos;
       start = code.find(kVariableStart, done)) {
    const size_t end = code.find(kVariableEnd, start);
    result +=
        code.substr(done, start - done) + name(std::stoi(code.substr(start + 2, end - start - 2)));
    done = end + 1;
  }
  return result + code.substr(done);
}

// About its length. Numbers do not count, so that layers which differ only in those read alike.
int64_t bulk_of(const std::string& code) {
  const std::string plain = with_settings(with_variables(code, [](StepId) { return "value"; }),
                                          [](const CodeSetting&) { return "number"; });
  return std::ranges::count_if(plain, [](char c) { return c < '0' || c > '9'; });
}

// Its inputs, and the steps whose sizes it reads.
std::vector<StepId> steps_read_by(const RecordedStep& step) {
  std::vector<StepId> all = step.inputs;
  for (const SymbolicSize& size : step.sizes) all.push_back(size.owner);
  std::erase(all, kNoStep);
  return all;
}

class MethodWriter {
 public:
  MethodWriter(const TorchSource& source, const TorchMethodRequest& request)
      : source_(source),
        pass_(source.pass),
        request_(request),
        in_encoder_(request.last <= pass_.memory) {}

  TorchMethod write() {
    find_calls(request_.owner);
    find_inputs_and_outputs();
    for (StepId id = request_.first; id <= request_.last; ++id) {
      if (const auto call = calls_.find(id); call != calls_.end()) {
        add_call(*call->second);
        id = call->second->last;
      } else if (!pass_[id].is_leaf()) {
        add_step(id);
      }
    }
    CodeLines results;
    for (const StepId output : method_.outputs) results.push_back(value(output).code);
    statements_.push_back({{}, fmt::format("return {}", fmt::join(results, ", "))});
    write_lines();
    return method_;
  }

 private:
  struct Statement {
    std::vector<StepId> targets;
    std::string code, noun;  // with no noun, each target is named for what it is
  };

  // The outermost classes within the owner.
  void find_calls(const ModuleNode& node) {
    for (const auto& child : node.children) {
      if (child->kind == ModuleNode::kClass) calls_[child->first] = child.get();
      if (child->kind != ModuleNode::kClass) find_calls(*child);
    }
  }

  bool is_variable(StepId id) const {
    return !pass_[id].is_leaf() && (id != pass_.memory || in_encoder_);
  }

  void find_inputs_and_outputs() {
    for (StepId id = request_.first; id <= request_.last; ++id) {
      if (!pass_[id].is_leaf() && source_.last_use[id] > request_.last)
        method_.outputs.push_back(id);
    }
    for (const StepId output : method_.outputs) uses_[output].push_back(kNoStep);
    for (StepId id = request_.first; id <= request_.last; ++id) {
      const auto call = calls_.find(id);
      const bool is_call = call != calls_.end();
      for (const StepId read :
           is_call ? request_.members.at(call->second).inputs : steps_read_by(pass_[id])) {
        if (read < request_.first && is_variable(read) && uses_[read].empty())
          method_.inputs.push_back(read);
        uses_[read].push_back(is_call ? kNoStep : id);
      }
      if (is_call) id = call->second->last;
    }
  }

  TorchExpression value(StepId id) const {
    const RecordedStep& step = pass_[id];
    if (const auto found = inlined_.find(id); found != inlined_.end()) return found->second;
    if (is_variable(id)) return {variable_for(id)};
    if (step.op == "input") return {torch_input(step, in_encoder_)};
    if (step.op == "parameter") return {source_.tree.parameter(step).code_from(request_.owner)};
    if (step.op != "constant") return {"batch.memory"};
    const std::optional<std::string> literal = torch_literal(step.values);
    return {literal ? *literal : request_.store(step.values)};
  }

  void add_step(StepId id) {
    const RecordedStep& step = pass_[id];
    const ModuleNode* layer = source_.tree.layer_of(step);
    if (layer == nullptr) {
      const TorchScope scope{pass_, [&](StepId input) { return value(input); }, in_encoder_,
                             source_.has_windows};
      return define(id, torch_expression(step, scope));
    }
    const std::string input = value(step.inputs[step.op == "embedding" ? 1 : 0]).code;
    define(id, {fmt::format("{}({})", layer->code_from(request_.owner), input)});
  }

  void add_call(const ModuleNode& node) {
    const TorchMethod& callee = request_.members.at(&node);
    CodeLines arguments;
    for (const StepId input : callee.inputs) arguments.push_back(value(input).code);
    if (callee.takes_batch) arguments.emplace_back("batch");
    const std::string code =
        fmt::format("{}({})", node.code_from(request_.owner), fmt::join(arguments, ", "));
    // Blocks and stacks each get a line.
    const bool is_sublayer = !node.is_block && node.parent->parent != nullptr;
    if (callee.outputs.size() == 1 && is_sublayer) return define(callee.outputs[0], {code});
    statements_.push_back({callee.outputs, code, is_sublayer ? "" : "x"});
  }

  void define(StepId id, const TorchExpression& expression) {
    constexpr int64_t kShort = 56, kShortItem = 110;
    const std::vector<StepId>& uses = uses_[id];
    const std::string user = uses.size() == 1 && uses[0] != kNoStep ? pass_[uses[0]].op : "";
    const bool is_result = method_.outputs == std::vector{id} && uses.size() == 1;
    // The items of a list can become a comprehension only if they stand in it.
    const bool is_item =
        user == "put_rows" || (user == "concat" && pass_[uses[0]].inputs.size() > 2);
    if (is_result || user == "identity" || user == "keep" ||
        (uses.size() == 1 && bulk_of(expression.code) <= (is_item ? kShortItem : kShort))) {
      inlined_[id] = expression;
    } else {
      statements_.push_back({{id}, expression.code, noun(id)});
    }
  }

  bool is_like_the_stream(StepId id) const {
    const RecordedStep& step = pass_[id];
    return step.rank() == 3 && !step.is_integral && step.shape[0] == SymbolicSize{.factors = {1}};
  }

  // "gate" for a step that adds a parameter named gate_bias. Otherwise nothing.
  std::string noun_from_bias(const RecordedStep& step) const {
    constexpr std::string_view kEnding = "_bias";
    for (const StepId input : step.inputs) {
      if (step.op != "add" || pass_[input].op != "parameter") continue;
      const std::string& name = source_.tree.parameter(pass_[input]).name;
      const std::string stem = name.substr(0, name.rfind(kEnding));
      if (name.ends_with(kEnding) && !is_python_keyword(stem)) return stem;
    }
    return "";
  }

  // After the layer or the op that it comes from.
  std::string noun(StepId id) const {
    while (id >= request_.first && is_variable(id)) {
      const RecordedStep& step = pass_[id];
      const ModuleNode* layer = source_.tree.layer_of(step);
      if (std::string stem = noun_from_bias(step); !stem.empty()) return stem;
      if (step.op == "add" && is_like_the_stream(id)) return "x";
      if (layer != nullptr && step.op != "norm" && !is_index(layer->name)) return layer->name;
      if (std::string own = noun_for(step); !own.empty()) return own;
      const auto input = std::ranges::find_if(
          step.inputs, [&](StepId each) { return each != kNoStep && is_variable(each); });
      if (input == step.inputs.end()) break;
      id = *input;
    }
    return "y";
  }

  std::string noun_for_input(StepId id) const {
    // A module may get the stream both before and after a norm.
    if (pass_[id].op == "norm" && std::ranges::count(method_.inputs, pass_[id].inputs[0]) > 0)
      return "normed";
    const ModuleNode* layer = source_.tree.layer_of(pass_[id]);
    const bool is_shared =
        layer != nullptr && !is_index(layer->name) && pass_[id].op == "embedding";
    return is_shared && !is_like_the_stream(id) ? layer->name : "x";
  }

  void write_lines() {
    std::map<StepId, size_t> last_read;
    for (size_t line = 0; line < statements_.size(); ++line)
      with_variables(statements_[line].code, [&](StepId id) { return last_read[id] = line, ""; });
    std::map<StepId, std::string> names;  // of the variables that are still needed
    const auto give_name = [&](StepId id, const std::string& wanted) {
      return names[id] = unused_name(wanted, [&](const std::string& name) {
               return source_.global_names.contains(name) ||
                      std::ranges::any_of(names,
                                          [&](const auto& entry) { return entry.second == name; });
             });
    };
    CodeLines arguments = {"self"}, body;
    for (const StepId input : method_.inputs)
      arguments.push_back(give_name(input, noun_for_input(input)));
    for (size_t line = 0; line < statements_.size(); ++line) {
      const Statement& statement = statements_[line];
      const std::string code =
          with_variables(statement.code, [&](StepId id) { return names.at(id); });
      std::map<StepId, std::string> freed;
      std::erase_if(names, [&](const auto& entry) {
        return last_read[entry.first] <= line && freed.insert(entry).second;
      });
      CodeLines targets;
      for (const StepId target : statement.targets) {
        if (statement.noun.empty()) {
          targets.push_back(give_name(target, noun(target)));
          continue;
        }
        // A value that takes the place of another takes its name too.
        const auto replaced = std::ranges::find_if(freed, [&](const auto& entry) {
          return pass_[entry.first].shape == pass_[target].shape &&
                 (entry.second != "x" || statement.noun == "y");
        });
        const bool takes_its_name =
            replaced != freed.end() && (statement.noun != "x" || statement.targets.size() > 1);
        targets.push_back(give_name(target, takes_its_name ? replaced->second : statement.noun));
      }
      body.push_back(targets.empty() ? code
                                     : fmt::format("{} = {}", fmt::join(targets, ", "), code));
      method_.takes_batch |= identifiers_in(code).contains("batch");
    }
    if (method_.takes_batch || request_.owner.parent == nullptr) arguments.emplace_back("batch");
    method_.lines = {fmt::format("def {}({}):", request_.name, fmt::join(arguments, ", "))};
    for (const std::string& line : with_loops(body)) method_.lines.push_back("    " + line);
  }

  const TorchSource& source_;
  const RecordedPass& pass_;
  const TorchMethodRequest& request_;
  const bool in_encoder_;
  TorchMethod method_;
  std::map<StepId, const ModuleNode*> calls_;   // by their first steps
  std::map<StepId, std::vector<StepId>> uses_;  // kNoStep for a use by a call or by the caller
  std::map<StepId, TorchExpression> inlined_;
  std::vector<Statement> statements_;
};

}  // namespace

TorchSource::TorchSource(const Transformer& model, const RecordedPass& recorded,
                         std::set<std::string> taken)
    : pass(recorded),
      tree(model, recorded),
      global_names(std::move(taken)),
      last_use(recorded.steps.size()) {
  for (StepId id = 0; id <= pass.result(); ++id) {
    for (const StepId read : steps_read_by(pass[id])) last_use[read] = id;
    has_windows |= pass[id].settings.contains("window") && pass[id].whole("window") > 0;
  }
  last_use.back() = pass.result() + 1;
}

TorchMethod write_torch_method(const TorchSource& source, const TorchMethodRequest& request) {
  return MethodWriter(source, request).write();
}

}  // namespace tapeformer
