#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "autograd/parameters.h"

namespace tapeformer {

// What the forward pass costs for each token of a full context. `tapeformer info` and the check on
// memory before a run are worked out from this.
struct Cost {
  double parameters = 0;     // that a token uses; fewer than all in a mixture of experts
  double multiply_adds = 0;  // in matrix products and attention
  // The activations that are kept for the backward pass, counted in elements: those in the type of
  // the matrix operands, and those that are always f32.
  double saved_operands = 0, saved_floats = 0;
};

// Low-rank adapters (LoRA). Each chosen Linear computes x W' + scale (x A') B', where A is
// [rank, inputs] and B is [outputs, rank]. B starts at zero, so at first nothing changes.
struct Adapters {
  int64_t rank = 0;
  float scale = 1;
  std::function<bool(const std::string& layer)> chosen;
};

// For its scope, every Linear on this thread leaves out its adapter, and so computes what it did
// before any training.
class NoAdapters {
 public:
  NoAdapters();
  ~NoAdapters();
  NoAdapters(const NoAdapters&) = delete;
  NoAdapters& operator=(const NoAdapters&) = delete;

  static bool active();
};

// Whether a parameter of this name is an A or a B.
inline bool is_adapter(std::string_view name) {
  return name.ends_with(".lora_a") || name.ends_with(".lora_b");
}

// A named place in a model. It declares its parameters under that name, so a Linear called "up" in
// the module "ffn" owns "ffn.up.weight". A subclass keeps the handles and defines operator().
class Module {
 public:
  explicit Module(Parameters& parameters, const Adapters& adapters = {});  // the nameless root
  // A child. With an empty name, it only groups some of its parent's members.
  Module(const Module& parent, std::string_view name);

  const std::string& name() const { return name_; }
  // Where its trainable parameters start in the flat buffers.
  int64_t offset() const { return parameters_->offset_from(first_); }

  Parameter declare(std::string_view name, const Shape& shape, ParameterGroup group,
                    std::vector<ParameterSpec::Part> parts) const;
  Parameter declare(std::string_view name, const Shape& shape, ParameterGroup group,
                    Init init) const {
    return declare(name, shape, group, {{shape[0], init}});
  }
  // The same from a whole spec, whose name is taken to be within this module.
  Parameter declare(ParameterSpec spec) const;

  // The cost of this module and all its members. `declare` counts each parameter and its matrix
  // product, and the library's layers count their activations. A constructor adds any more.
  const Cost& cost() const;
  void add_cost(const Cost& cost) const;
  // Says that only this share of the tokens pass through here. Call it before adding members.
  void set_share(double share) const;

 protected:
  // Those of the root, if they choose this module. Otherwise null.
  const Adapters* adapters() const;

 private:
  struct Account;

  std::string path_to(std::string_view child) const;

  Parameters* parameters_;
  std::string name_;
  size_t first_ = 0;  // the index of its first parameter
  std::shared_ptr<Account> account_;
  std::shared_ptr<const Adapters> adapters_;
};

}  // namespace tapeformer
