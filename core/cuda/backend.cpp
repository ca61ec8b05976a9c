#include "core/cuda/backend.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/check.h"
#include "core/machine.h"
#include "core/platform.h"

namespace tapeformer::cuda {
namespace {

constexpr size_t kStagingBytes = 32 << 20;

// Beside the program or the Python module that this code is part of, or where `install` puts it.
std::filesystem::path find_plugin() {
  if (const char* named = std::getenv("TAPEFORMER_CUDA_PLUGIN")) return named;
  Dl_info own{};
  dladdr(&kStagingBytes, &own);
  const std::filesystem::path program = platform::program_folder();
  for (const std::filesystem::path& folder :
       {std::filesystem::absolute(own.dli_fname).parent_path(), program,
        program / "../lib/tapeformer"}) {
    if (std::filesystem::exists(folder / "libtapeformer_cuda.so"))
      return folder / "libtapeformer_cuda.so";
  }
  refuse(
      "train.device: cuda needs the plug-in libtapeformer_cuda.so, which this build lacks. Put "
      "nvcc on the PATH and run ./run build, or use the Python package: ./run wheel && pip install "
      "dist/*.whl");
}

Driver& open_driver(const std::filesystem::path& plugin) {
  void* library = dlopen(plugin.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    refuse(
        "train.device: cuda needs NVIDIA's libraries for CUDA 13: pip install "
        "'nvidia-cublas==13.*' 'nvidia-cuda-runtime==13.*'. {}",
        dlerror());
  const auto open = reinterpret_cast<OpenDriver>(dlsym(library, kOpenDriver));
  if (open == nullptr)
    refuse("{} is from another version of tapeformer. Build it again", plugin.string());
  try {
    return *open(local_rank());
  } catch (const std::exception& error) {
    refuse(
        "train.device: cuda needs an NVIDIA GPU of sm_80 or later, and a driver for CUDA 13; check "
        "with "
        "nvidia-smi. CUDA says: {}",
        error.what());
  }
}

}  // namespace

std::vector<std::string> list_cards() try {
  std::vector<std::string> uuids;
  void* library = dlopen(find_plugin().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (void* list = library != nullptr ? dlsym(library, kListCards) : nullptr)
    reinterpret_cast<ListCards>(list)(uuids);
  return uuids;
} catch (const InputError&) {
  return {};
}

// Never destroyed, like the CPU's.
GpuBackend& GpuBackend::instance() {
  static GpuBackend* const only = new GpuBackend(open_driver(find_plugin()), find_plugin());
  return *only;
}

GpuBackend::GpuBackend(Driver& driver, std::filesystem::path plugin)
    : Backend(gpu_kernels()),
      driver_(driver),
      plugin_(std::move(plugin)),
      staging_(driver.allocate_pinned(kStagingBytes)),
      table_of_sums_(GpuBackend::allocate(WaitingSums::kMost * sizeof(ListedSums))) {}

// Thousands of rows of a large vocabulary, in at most a tenth of the memory.
int64_t GpuBackend::logits_at_once() const {
  return std::min<int64_t>(256 << 20, memory_bytes() / 128);
}

std::byte* GpuBackend::allocate(size_t bytes) {
  const std::lock_guard lock(mutex_);
  std::byte* memory = driver_.allocate(bytes);
  if (memory == nullptr)
    throw OutOfDeviceMemory(
        fmt::format("the GPU is out of memory: it refused {} MiB more", (bytes >> 20) + 1));
  return memory;
}

// The address may come back for other memory, which a graph that was recorded before must not use.
void GpuBackend::release(std::byte* memory) {
  const std::lock_guard lock(mutex_);
  recent_.clear();
  driver_.release(memory);
}

void GpuBackend::upload(std::byte* device, const std::byte* host, size_t bytes) {
  if (bytes == 0) return;
  const std::lock_guard lock(mutex_);
  if (staged_ + bytes > kStagingBytes) run_pending();
  if (bytes > kStagingBytes) return driver_.upload(device, host, bytes);
  std::byte* const place = staging_ + std::exchange(staged_, staged_ + (bytes + 15) / 16 * 16);
  std::copy_n(host, bytes, place);
  append(Fill{device, place, bytes});
}

void GpuBackend::download(std::byte* host, const std::byte* device, size_t bytes) {
  const std::lock_guard lock(mutex_);
  wait();
  if (bytes > 0) driver_.download(host, device, bytes);
}

void GpuBackend::append(const Call& call) {
  constexpr size_t kLongestList = 100'000;
  const std::lock_guard lock(mutex_);
  pending_.push_back(call);
  if (pending_.size() == kLongestList) run_pending();
}

void GpuBackend::append_later(const Sums& sums, const Tensor& x, const Tensor& out) {
  const std::lock_guard lock(mutex_);
  sums_.add(sums, x, out);
  if (sums_.is_full()) finish_sums();
}

void GpuBackend::finish_sums_in(const Array& array) {
  const std::lock_guard lock(mutex_);
  if (sums_.uses(array)) finish_sums();
}

void GpuBackend::finish_sums() {
  const WaitingSums sums = std::exchange(sums_, {});
  if (sums.table().size() == 1) append(sums.table().front().sums);
  if (sums.table().size() <= 1) return;
  const std::span<const std::byte> bytes = std::as_bytes(sums.table());
  upload(table_of_sums_, bytes.data(), bytes.size());
  append(sums.as_one_call(table_of_sums_));
}

std::vector<GpuBackend::TimedCall> GpuBackend::profile(const std::function<void()>& work) {
  wait();
  profile_.emplace();
  work();
  wait();
  return std::exchange(profile_, {}).value_or(std::vector<TimedCall>());
}

void GpuBackend::wait() {
  const std::lock_guard lock(mutex_);
  finish_sums();
  run_pending();
}

void GpuBackend::run_pending() {
  constexpr size_t kShortestGraph = 16, kRemembered = 8;
  if (pending_.empty()) return;
  Seen now{std::exchange(pending_, {})};
  staged_ = 0;
  if (profile_) {
    const std::vector<float> times = driver_.run_timed(now.calls);
    for (size_t i = 0; i < times.size(); ++i)
      profile_->push_back({summary_of(now.calls[i]), times[i]});
    return;
  }
  const bool may_repeat =
      now.calls.size() >= kShortestGraph && std::getenv("TAPEFORMER_CUDA_EAGER") == nullptr;
  if (const auto before = std::ranges::find(recent_, now.calls, &Seen::calls);
      may_repeat && before != recent_.end()) {
    now.graph = before->graph ? before->graph : driver_.record(now.calls);
    recent_.erase(before);
  }
  now.graph ? now.graph() : driver_.run(now.calls);
  ++(now.graph ? launches_.graphs : launches_.eager);
  driver_.wait();
  if (may_repeat) recent_.push_front(std::move(now));
  if (recent_.size() > kRemembered) recent_.pop_back();
}

}  // namespace tapeformer::cuda
