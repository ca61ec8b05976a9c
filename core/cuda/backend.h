#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "core/backend.h"
#include "core/cuda/call_summary.h"
#include "core/cuda/driver.h"
#include "core/cuda/waiting_sums.h"
#include "core/rope_angles.h"

namespace tapeformer::cuda {

// The back end of an NVIDIA GPU. Its kernels only append calls to a list, which goes to the GPU
// when the host waits for a result. A list that equals a recent one goes as a CUDA graph, in one
// launch. So a steady training step is a graph, and one whose shapes change runs call by call,
// without the code above knowing either.
class GpuBackend : public Backend {
 public:
  // Loads the plug-in at its first call. Throws an InputError that says what is missing.
  static GpuBackend& instance();
  GpuBackend(Driver& driver, std::filesystem::path plugin);

  bool shares_host_memory() const override { return false; }
  int64_t memory_bytes() const override { return driver_.memory_bytes(); }
  int64_t logits_at_once() const override;
  std::byte* allocate(size_t bytes) override;
  void release(std::byte* memory) override;
  void upload(std::byte* device, const std::byte* host, size_t bytes) override;
  void download(std::byte* host, const std::byte* device, size_t bytes) override;
  void wait() override;

  void append(const Call& call);
  // A sum that may wait, so that many go in one launch. `x` and `out` own its arrays.
  void append_later(const Sums& sums, const Tensor& x, const Tensor& out);
  // Appends the waiting sums if one of them uses this memory. Any call that will use it asks first.
  void finish_sums_in(const Array& array);

  // Does `work` with no graphs, and gives the GPU's own time for each call.
  struct TimedCall : CallSummary {
    double microseconds;
  };
  std::vector<TimedCall> profile(const std::function<void()>& work);

  // The GPU and its software, and the file that the plug-in came from.
  std::string description() const { return driver_.description(); }
  const std::filesystem::path& plugin() const { return plugin_; }

  // How many lists have gone each way.
  struct Launches {
    int64_t eager = 0, graphs = 0;
  };
  Launches launches() const { return launches_; }

  // What RoPE's kernel keeps on the device, for each set of frequencies.
  struct RopeTables {
    Tensor angles, frequencies;
  };
  std::map<RopeKey, RopeTables> rope_tables;

 private:
  struct Seen {
    std::vector<Call> calls;
    std::function<void()> graph;
  };

  void finish_sums();
  void run_pending();

  Driver& driver_;
  std::filesystem::path plugin_;
  std::recursive_mutex mutex_;
  std::vector<Call> pending_;
  std::deque<Seen> recent_;  // the latest first
  // Small uploads wait here, at the same addresses in every step, so a graph reads the new batch.
  std::byte* staging_;
  size_t staged_ = 0;
  WaitingSums sums_;
  std::byte* table_of_sums_;
  Launches launches_;
  std::optional<std::vector<TimedCall>> profile_;  // while one is being taken
};

// The 16 bytes of each visible GPU's UUID, in CUDA's order. None if the plug-in does not load.
std::vector<std::string> list_cards();

// The table whose kernels append to that back end's list.
Kernels gpu_kernels();

}  // namespace tapeformer::cuda
