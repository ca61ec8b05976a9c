#pragma once

#include <functional>
#include <span>
#include <vector>

#include "core/tensor.h"

namespace tapeformer {

// Small results that the host wants from the device, but not yet. Reading one makes the host wait
// for a GPU, so they are gathered in one tensor and read together.
class Readings {
 public:
  using Use = std::function<void(std::span<const float>)>;

  // `use` gets the values of the f32 tensor by the end of `finish`. Nothing may write them until
  // then.
  void add(const Tensor& values, Use use);
  void add_norm(const Tensor& x, std::function<void(double)> use);

  void finish();

 private:
  std::vector<std::pair<Tensor, Use>> waiting_;
};

}  // namespace tapeformer
