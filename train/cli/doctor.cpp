#include <fmt/ranges.h>

#include <algorithm>

#include "autograd/check/kernel_check.h"
#include "core/cuda/backend.h"
#include "core/device.h"
#include "core/machine.h"
#include "train/cli/command.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/io/json.h"
#include "train/io/npy.h"
#include "train/lab/plot/page.h"
#include "train/models/compute.h"
#include "train/models/gpu_check.h"

namespace tapeformer::cli {
namespace {

std::string device_in_use() {
  if (current_device() == Device::kCuda) return cuda::GpuBackend::instance().description();
  return fmt::format("{} with {}, on {} of its threads", vector_target(), matmul_library(),
                     thread_count());
}

// "attention, heads of 64" in bf16 becomes attention-heads-of-64-bf16.
std::string folder_name_of(const std::string& kernel, DType precision) {
  std::string name;
  for (const char letter : fmt::format("{} {}", kernel, name_of(precision))) {
    if (letter != ',' && letter != '\'') name += letter == ' ' ? '-' : letter;
  }
  return name;
}

// The reference has no gradient for each element, so a GPU's are saved beside the CPU's.
void keep_arrays(KernelCheck wrong, const KernelReference& reference, DType precision,
                 const std::filesystem::path& folder) {
  const bool is_of_a_gpu = current_device() == Device::kCuda;
  const UseCompute on_the_cpu({});
  if (is_of_a_gpu) {
    for (const auto& [name, array] : check_kernel(reference, precision).arrays) {
      if (name.starts_with("input") && name.ends_with("_gradient"))
        wrong.arrays["expected_" + name] = array;
    }
  }
  std::filesystem::create_directories(folder);
  for (const auto& [name, array] : wrong.arrays)
    write_npy(folder / (name + ".npy"), Tensor::from_floats(array.shape, array.values));
}

struct Doctor {
  Strings overrides, only;
  std::string keep;
  bool list = false, json = false;

  Command describe() {
    return {"doctor",
            "Check each kernel on this machine, and name the type that train.precision means",
            "train.threads=1",
            {{"SET", &overrides, "Overrides of train.device, train.threads or train.precision"},
             {"--list", &list, "Only name the device and the kernels"},
             {"--only", &only, "Check this kernel alone; may be repeated"},
             {"--keep", &keep, "Save each wrong kernel's arrays in this folder, as .npy files"},
             {"--json", &json, "Print a line of JSON as each check ends"}}};
  }

  int run() const {
    Config config;
    apply_settings(parse_overrides(overrides), config);
    leave_the_gpu_unchecked();
    const Compute compute = choose_compute(config);
    const UseCompute in_use(compute.in_f32());
    const bool on_gpu = compute.device == Device::kCuda;
    const std::vector<KernelReference> references = chosen_references();
    if (list) {
      Strings names;
      for (const KernelReference& reference : references) names.push_back(reference.name);
      print(json ? format_result({{"device", device_in_use()}, {"kernels", names}}, true)
                 : fmt::format("{}\n\n{}\n", device_in_use(), fmt::join(names, "\n")));
      return 0;
    }
    if (!json) {
      if (!on_gpu) print(fmt::format("The processor runs {}.\n", device_in_use()));
      print(fmt::format("train.precision={} means {}.\n\n", value_of(config, "train.precision"),
                        name_of(compute.precision)));
    }
    std::vector<DType> precisions = {DType::kF32};  // which commands that write text use
    if (compute.precision != DType::kF32) precisions.push_back(compute.precision);
    const Strings wrong = check_all(references, precisions);
    check(wrong.empty(),
          "these kernels give wrong results on this machine: {}. {}, and please report this output",
          fmt::join(wrong, "; "),
          on_gpu ? "Use train.device=cpu"
                 : "Try another train.precision, or ONEDNN_MAX_CPU_ISA=AVX2");
    if (!json) print("\nEvery kernel agrees with its reference.\n");
    return 0;
  }

  std::vector<KernelReference> chosen_references() const {
    std::vector<KernelReference> all = kernel_references(), chosen;
    for (const std::string& name : only) {
      const auto found = std::ranges::find(all, name, &KernelReference::name);
      if (found == all.end()) refuse("--only: no kernel is named '{}'. See doctor --list", name);
      chosen.push_back(*found);
    }
    return only.empty() ? all : chosen;
  }

  // Prints the results, and names the wrong ones. After a fault a GPU fails every call, so the
  // table ends at the first.
  Strings check_all(const std::vector<KernelReference>& references,
                    const std::vector<DType>& precisions) const {
    Table table = {{"kernel"}};
    for (const DType precision : precisions)
      table[0].push_back(fmt::format("error in {}", name_of(precision)));
    Strings wrong;
    for (const KernelReference& reference : references) {
      Strings row = {reference.name};
      for (const DType precision : precisions) {
        const std::string name = fmt::format("{} in {}", reference.name, name_of(precision));
        KernelCheck result;
        try {
          result = check_kernel(reference, precision);
        } catch (const std::exception& error) {
          if (!json) print(format_text_table(table));
          fail("the kernel {} failed: {}", name, error.what());
        }
        row.push_back(fmt::format("{:.1e} {}", result.error, result.passed() ? "ok" : "WRONG"));
        if (!result.passed()) wrong.push_back(name);
        report(result, reference, precision);
      }
      table.push_back(row);
    }
    if (!json) print(format_text_table(table));
    return wrong;
  }

  void report(const KernelCheck& result, const KernelReference& reference, DType precision) const {
    OrderedJson line = {{"kernel", result.name},     {"precision", name_of(precision)},
                        {"error", result.error},     {"tolerance", result.tolerance},
                        {"passed", result.passed()}, {"worst", result.worst}};
    if (!result.passed() && !keep.empty()) {
      const std::string folder = folder_name_of(result.name, precision);
      keep_arrays(result, reference, precision, std::filesystem::path(keep) / folder);
      line["kept"] = folder;
    }
    if (json) print(format_result(line, true));
  }
};

}  // namespace

Command doctor_command() { return make_command<Doctor>(); }

}  // namespace tapeformer::cli
