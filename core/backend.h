#pragma once

// Everything that differs between devices: their memory, transfers, waiting and kernels.

#include <cstddef>

#include "core/error.h"
#include "core/kernels.h"
#include "core/memory_pool.h"
#include "core/platform.h"

namespace tapeformer {

class OutOfDeviceMemory : public Error {
 public:
  using Error::Error;
};

class Backend {
 public:
  explicit Backend(const Kernels& table) : kernels(table) {}
  virtual ~Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  // Whether the host can use the device's memory as its own. If not, a tensor keeps a copy on the
  // host once the host has asked for its values.
  virtual bool shares_host_memory() const = 0;

  // All that tensors may take.
  virtual int64_t memory_bytes() const { return platform::memory_limit_bytes(); }

  // How many logits the head works on at a time. The CPU's stay in its cache.
  virtual int64_t logits_at_once() const { return 2 << 20; }

  // Memory from the system, aligned to a cache line. Only the pool calls these.
  virtual std::byte* allocate(size_t bytes) = 0;
  virtual void release(std::byte* memory) = 0;

  // Transfers take place in order with the kernels. `download` returns when the bytes have arrived.
  virtual void upload(std::byte* device, const std::byte* host, size_t bytes) = 0;
  virtual void download(std::byte* host, const std::byte* device, size_t bytes) = 0;
  // Returns when every kernel called so far has finished.
  virtual void wait() = 0;

  Kernels kernels;
  MemoryPool pool{*this};
};

// The back end on which new tensors are made and kernels run. It is that of use_device.
Backend& backend();

// Switches the whole process to another back end for its scope. That back end must outlive the
// tensors that are made meanwhile.
class UseBackend {
 public:
  explicit UseBackend(Backend& chosen);
  ~UseBackend();
  UseBackend(const UseBackend&) = delete;
  UseBackend& operator=(const UseBackend&) = delete;

 private:
  Backend* outer_;
};

}  // namespace tapeformer
