#pragma once

#include <deque>
#include <filesystem>
#include <mutex>
#include <vector>

#include "core/backend.h"
#include "core/cuda/driver.h"

namespace tapeformer::cuda {

// The back end of an NVIDIA GPU. Its kernels only append calls to a list, which goes to the GPU
// when the host waits for a result. A list that equals a recent one goes as a CUDA graph, in one
// launch. So a steady training step is a graph, and one whose shapes change runs call by call,
// without the code above knowing either.
class GpuBackend : public Backend {
 public:
  // Loads the plug-in at its first call. Throws an InputError that says what is missing.
  static GpuBackend& instance();

  bool shares_host_memory() const override { return false; }
  int64_t memory_bytes() const override { return driver_.memory_bytes(); }
  std::byte* allocate(size_t bytes) override;
  void release(std::byte* memory) override { driver_.release(memory); }
  void upload(std::byte* device, const std::byte* host, size_t bytes) override;
  void download(std::byte* host, const std::byte* device, size_t bytes) override;
  void wait() override;

  void append(const Call& call);

  // The GPU and its software, and the file that the plug-in came from.
  std::string description() const { return driver_.description(); }
  const std::filesystem::path& plugin() const { return plugin_; }

  // How many lists have gone each way.
  struct Launches {
    int64_t eager = 0, graphs = 0;
  };
  Launches launches() const { return launches_; }

 private:
  struct Seen {
    std::vector<Call> calls;
    std::function<void()> graph;
  };

  GpuBackend(Driver& driver, std::filesystem::path plugin);

  Driver& driver_;
  std::filesystem::path plugin_;
  std::recursive_mutex mutex_;
  std::vector<Call> pending_;
  std::deque<Seen> recent_;  // the latest first
  // Small uploads wait here, at the same addresses in every step, so a graph reads the new batch.
  std::byte* staging_;
  size_t staged_ = 0;
  Launches launches_;
};

// The 16 bytes of each visible GPU's UUID, in CUDA's order. None if the plug-in does not load.
std::vector<std::string> list_cards();

// The table whose kernels append to that back end's list.
Kernels gpu_kernels();

}  // namespace tapeformer::cuda
