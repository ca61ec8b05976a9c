// The boundary of the plug-in, which is the only part of the program that needs CUDA.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "core/cuda/calls.h"

namespace tapeformer::cuda {

// One GPU, with one stream. Failures are std::runtime_errors.
class Driver {
 public:
  virtual ~Driver() = default;

  // Such as "NVIDIA A100 (sm_80), CUDA driver 13.0, cuBLAS 130000".
  virtual std::string description() const = 0;
  virtual int64_t memory_bytes() const = 0;

  virtual std::byte* allocate(size_t bytes) = 0;  // null if the device is full
  virtual void release(std::byte* memory) = 0;
  virtual std::byte* allocate_pinned(size_t bytes) = 0;

  // Puts the calls on the stream.
  virtual void run(std::span<const Call> calls) = 0;
  // Makes a CUDA graph of calls that have run before. The result puts that on the stream.
  virtual std::function<void()> record(std::span<const Call> calls) = 0;
  virtual void wait() = 0;
  // These wait.
  virtual std::vector<float> run_timed(std::span<const Call> calls) = 0;  // each one's microseconds
  virtual void upload(std::byte* device, const std::byte* host, size_t bytes) = 0;
  virtual void download(std::byte* host, const std::byte* device, size_t bytes) = 0;
};

// The plug-in's main function. Processes on one host take the GPUs in turn, by their rank.
using OpenDriver = Driver* (*)(int local_rank);
// Its name. Raise the number with any change to this file or to calls.h.
constexpr const char* kOpenDriver = "tapeformer_open_driver_2";

// Its other one gives the UUID of each GPU that the process sees, and takes no memory on them.
using ListCards = void (*)(std::vector<std::string>& uuids);
constexpr const char* kListCards = "tapeformer_list_cards";

}  // namespace tapeformer::cuda
