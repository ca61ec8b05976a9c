#pragma once

#include "autograd/tape.h"
#include "core/device.h"

namespace tapeformer {

struct Config;

// Where and how a model or a run computes: train.device, train.threads and train.precision.
struct Compute {
  Device device = Device::kCpu;
  int threads = 0;  // 0 for as many as the caller has; see set_thread_count
  DType precision = DType::kF32;

  Compute in_f32() const { return {device, threads}; }
};

// What those three keys mean on this machine. Throws an InputError if it cannot do that.
Compute choose_compute(const Config& config);

Device current_device();

// Applies all three for its scope, and then puts back what was in use.
class UseCompute {
 public:
  explicit UseCompute(const Compute& compute);
  ~UseCompute();
  UseCompute(const UseCompute&) = delete;
  UseCompute& operator=(const UseCompute&) = delete;

 private:
  Device outer_device_;
  int outer_threads_;
  Precision precision_;
};

}  // namespace tapeformer
