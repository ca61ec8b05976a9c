#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "autograd/var.h"

namespace tapeformer {

struct Init {
  enum Kind { kConstant, kNormal, kUniform };
  Kind kind = kConstant;
  float scale = 0;  // the constant, the standard deviation, or the bound on either side of 0
};

// Optimizers give each group its own learning rate. Weight decay applies to all but kVector.
enum class ParameterGroup { kMatrix, kEmbedding, kHead, kVector };

struct ParameterSpec {
  // Consecutive rows that are initialised and optimized as a separate matrix, as Q, K and V are
  // within one packed weight.
  struct Part {
    int64_t rows;
    Init init;
  };

  std::string name;
  Shape shape;
  ParameterGroup group = ParameterGroup::kMatrix;
  std::vector<Part> parts;  // their rows add up to shape[0]
  bool sparse = false;      // a step need not use it; its gradient is then zero, and not an error
  // Under muP, how many times wider this is than the matrix that the learning rate was tuned on.
  float width_ratio = 1;
  // A step updates only the rows that have a gradient. The others keep their values and moments.
  bool lazy = false;
};

// A handle to a declared parameter, usable as a Var once its set is allocated. A default handle is
// an absent parameter, such as the bias of a layer without one, and gives an undefined Var.
class Parameter {
 public:
  explicit operator bool() const { return state_ != nullptr; }
  const ParameterSpec& spec() const { return state_->spec; }
  int64_t offset() const { return state_->offset; }  // in the flat buffers
  bool frozen() const { return state_->frozen; }
  const Var& var() const;
  operator const Var&() const { return var(); }  // NOLINT(google-explicit-constructor)

 private:
  friend class Parameters;
  struct State {
    ParameterSpec spec;
    int64_t offset = 0;
    Var var;
    bool frozen = false;
  };
  std::shared_ptr<State> state_;
};

// Named parameters in one flat buffer. Values, gradients and an optimizer's moments share offsets,
// so clipping and the update are one pass each. Frozen parameters come last, past the end of the
// gradients and the moments. Declaring takes no memory, so a model can be counted before it is
// built.
class Parameters {
 public:
  Parameters() = default;
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;

  Parameter declare(ParameterSpec spec);
  // Lets `change` alter how each parameter starts and learns, but not its name or shape.
  void revise(const std::function<void(ParameterSpec&)>& change);
  const std::vector<Parameter>& all() const { return all_; }
  Parameter find(const std::string& name) const;  // absent if there is none
  // The number of values in the parameters whose names start with `prefix`.
  int64_t count(std::string_view prefix = "") const;

  // Makes the chosen parameters constants, which get no gradient and no update. Values are kept,
  // but offsets change, so call it before making an Optimizer.
  void freeze(const std::function<bool(const ParameterSpec&)>& chosen);
  // The number of values in the parameters that are not frozen.
  int64_t count_trainable() const;

  // Gives every parameter memory, filled with zeros.
  void allocate();
  // Allocates, and draws each parameter from its Init. The draws depend on the seed and its name.
  void initialize(uint64_t seed);
  // Has `initialize` end by calling `adjust`, for initial values that depend on each other.
  void after_initializing(std::function<void()> adjust) { adjust_ = std::move(adjust); }

  const Tensor& values() const;
  // The flat gradients since they were last cleared. Throws if a trainable parameter has none.
  // While backward is still running, pass `from` to check only those at that offset or later.
  const Tensor& gradients(int64_t from = 0) const;
  // The length of the flat values, and that of the flat gradients and moments.
  int64_t size() const { return size_; }
  int64_t trainable_size() const { return size_ - frozen_size_; }
  // The offset of the first trainable parameter from all()[index] on, or else trainable_size().
  int64_t offset_from(size_t index) const;
  void clear_gradients() const;

 private:
  void lay_out();

  std::vector<Parameter> all_;
  std::map<std::string, size_t> index_;
  int64_t size_ = 0, frozen_size_ = 0;
  Tensor values_;
  std::function<void()> adjust_;
  std::shared_ptr<Tensor> gradients_ = std::make_shared<Tensor>();  // allocated on first use
};

}  // namespace tapeformer
