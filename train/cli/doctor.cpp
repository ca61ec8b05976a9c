#include <fmt/ranges.h>

#include "autograd/check/kernel_check.h"
#include "core/device.h"
#include "core/machine.h"
#include "train/cli/command.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/lab/plot/page.h"
#include "train/models/compute.h"

namespace tapeformer::cli {
namespace {

struct Doctor {
  Strings overrides;

  Command describe() {
    return {"doctor",
            "Check each kernel on this machine, and name the type that train.precision means",
            "train.threads=1",
            {{"SET", &overrides, "Overrides of train.device, train.threads or train.precision"}}};
  }

  int run() const {
    Config config;
    apply_settings(parse_overrides(overrides), config);
    const Compute compute = choose_compute(config);
    const UseCompute in_use(compute.in_f32());
    const DType chosen = compute.precision;
    if (config.train.device == Device::kCpu)
      print(fmt::format("The processor runs {} with {}, on {} of its threads.\n", vector_target(),
                        matmul_library(), thread_count()));
    print(fmt::format("train.precision={} means {}.\n\n", value_of(config, "train.precision"),
                      name_of(chosen)));
    std::vector<DType> precisions = {DType::kF32};  // which commands that write text use
    if (chosen != DType::kF32) precisions.push_back(chosen);
    Table table = {{"kernel"}};
    Strings wrong;
    for (const DType precision : precisions) {
      table[0].push_back(fmt::format("error in {}", name_of(precision)));
      size_t row = 0;
      for (const KernelCheck& result : check_kernels(precision)) {
        if (++row == table.size()) table.push_back({result.name});
        table[row].push_back(
            fmt::format("{:.1e} {}", result.error, result.passed() ? "ok" : "WRONG"));
        if (!result.passed())
          wrong.push_back(fmt::format("{} in {}", result.name, name_of(precision)));
      }
    }
    print(format_text_table(table));
    check(wrong.empty(),
          "these kernels give wrong results on this machine: {}. Try another train.precision, or "
          "ONEDNN_MAX_CPU_ISA=AVX2, and please report this output",
          fmt::join(wrong, ", "));
    print("\nEvery kernel agrees with its reference.\n");
    return 0;
  }
};

}  // namespace

Command doctor_command() { return make_command<Doctor>(); }

}  // namespace tapeformer::cli
