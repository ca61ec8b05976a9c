#pragma once

#include <string>
#include <string_view>

#include "autograd/parameters.h"

namespace tapeformer {

// A named place in a model. It declares its parameters under that name, so a Linear called "up" in
// the module "ffn" owns "ffn.up.weight". A subclass keeps the handles and defines operator().
class Module {
 public:
  explicit Module(Parameters& parameters) : parameters_(&parameters) {}  // the nameless root
  Module(const Module& parent, std::string_view name)
      : parameters_(parent.parameters_),
        name_(parent.path_to(name)),
        first_(parameters_->all().size()) {}

  const std::string& name() const { return name_; }
  // Where its trainable parameters start in the flat buffers.
  int64_t offset() const { return parameters_->offset_from(first_); }

  Parameter declare(std::string_view name, const Shape& shape, ParameterGroup group,
                    std::vector<ParameterSpec::Part> parts) const {
    return parameters_->declare({path_to(name), shape, group, std::move(parts)});
  }
  Parameter declare(std::string_view name, const Shape& shape, ParameterGroup group,
                    Init init) const {
    return declare(name, shape, group, {{shape[0], init}});
  }

 private:
  std::string path_to(std::string_view child) const {
    return name_.empty() ? std::string(child) : name_ + "." + std::string(child);
  }

  Parameters* parameters_;
  std::string name_;
  size_t first_ = 0;  // the index of its first parameter
};

}  // namespace tapeformer
