#include "nn/module.h"

namespace tapeformer {

namespace {

thread_local int open_no_adapters = 0;

}  // namespace

NoAdapters::NoAdapters() { ++open_no_adapters; }

NoAdapters::~NoAdapters() { --open_no_adapters; }

bool NoAdapters::active() { return open_no_adapters > 0; }

struct Module::Account {
  std::shared_ptr<Account> parent;
  double share = 1;
  Cost total;
};

Module::Module(Parameters& parameters, const Adapters& adapters)
    : parameters_(&parameters),
      account_(std::make_shared<Account>()),
      adapters_(std::make_shared<Adapters>(adapters)) {}

Module::Module(const Module& parent, std::string_view name)
    : parameters_(parent.parameters_),
      name_(parent.path_to(name)),
      first_(parameters_->all().size()),
      account_(std::make_shared<Account>(Account{parent.account_})),
      adapters_(parent.adapters_) {}

const Adapters* Module::adapters() const {
  const bool wanted = adapters_->rank > 0 && adapters_->chosen(name_);
  return wanted ? adapters_.get() : nullptr;
}

Parameter Module::declare(std::string_view name, const Shape& shape, ParameterGroup group,
                          std::vector<ParameterSpec::Part> parts) const {
  return declare({std::string(name), shape, group, std::move(parts)});
}

Parameter Module::declare(ParameterSpec spec) const {
  const auto size = static_cast<double>(spec.shape.elements());
  const bool multiplies =
      spec.group == ParameterGroup::kMatrix || spec.group == ParameterGroup::kHead;
  add_cost({.parameters = size, .multiply_adds = multiplies ? size : 0});
  spec.name = path_to(spec.name);
  return parameters_->declare(std::move(spec));
}

const Cost& Module::cost() const { return account_->total; }

void Module::add_cost(const Cost& cost) const {
  double share = 1;
  for (Account* account = account_.get(); account != nullptr; account = account->parent.get()) {
    share *= account->share;
    account->total.parameters += share * cost.parameters;
    account->total.multiply_adds += share * cost.multiply_adds;
    account->total.saved_operands += share * cost.saved_operands;
    account->total.saved_floats += share * cost.saved_floats;
  }
}

void Module::set_share(double share) const { account_->share = share; }

std::string Module::path_to(std::string_view child) const {
  return name_ + (name_.empty() || child.empty() ? "" : ".") + std::string(child);
}

}  // namespace tapeformer
