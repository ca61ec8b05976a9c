#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "autograd/var.h"

namespace tapeformer {

struct Init {
  enum Kind { kConstant, kNormal, kUniform };
  Kind kind = kConstant;
  float scale = 0;  // the value, the deviation, or the bound on either side of 0
};

// Optimizers give each group its own learning rate. Only vectors escape weight decay.
enum class ParameterGroup { kMatrix, kEmbedding, kHead, kVector };

struct ParameterSpec {
  // A run of rows that is a matrix in its own right, as Q, K and V are in one packed weight.
  struct Part {
    int64_t rows;
    Init init;
  };

  std::string name;
  Shape shape;
  ParameterGroup group = ParameterGroup::kMatrix;
  std::vector<Part> parts;  // their rows add up to shape[0]
  bool sparse = false;      // a step may pass it by, and then its gradient is zero
};

// A handle to a declared parameter, usable as a Var once its set is allocated. A default handle is
// an absent parameter, such as the bias of a layer without one, and gives an undefined Var.
class Parameter {
 public:
  explicit operator bool() const { return state_ != nullptr; }
  const ParameterSpec& spec() const { return state_->spec; }
  int64_t offset() const { return state_->offset; }  // in the flat buffers
  const Var& var() const;
  operator const Var&() const { return var(); }  // NOLINT(google-explicit-constructor)

 private:
  friend class Parameters;
  struct State {
    ParameterSpec spec;
    int64_t offset = 0;
    Var var;
  };
  std::shared_ptr<State> state_;
};

// Named parameters in one flat buffer. Values, gradients and an optimizer's moments share offsets,
// so clipping and the update are one pass each. Declaring takes no memory, so a model can be
// counted without being built.
class Parameters {
 public:
  Parameters() = default;
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;

  Parameter declare(ParameterSpec spec);
  const std::vector<Parameter>& all() const { return all_; }
  Parameter find(const std::string& name) const;  // absent if there is none
  // The number of values in the parameters whose names start with `prefix`.
  int64_t count(std::string_view prefix = "") const;

  // Gives every parameter memory, filled with zeros.
  void allocate();
  // Allocates, and draws each parameter from its Init. The draws depend on the seed and its name.
  void initialize(uint64_t seed);

  const Tensor& values() const;
  // The flat gradients since they were last cleared. Throws if a parameter has none, unless it
  // lies before the offset `from`, as it may while backward is still running.
  const Tensor& gradients(int64_t from = 0) const;
  // The length of the flat buffers so far, which is the offset of the next parameter.
  int64_t size() const { return size_; }
  void clear_gradients() const;

 private:
  std::vector<Parameter> all_;
  std::map<std::string, size_t> index_;
  int64_t size_ = 0;
  Tensor values_;
  std::shared_ptr<Tensor> gradients_ = std::make_shared<Tensor>();  // allocated on first use
};

}  // namespace tapeformer
