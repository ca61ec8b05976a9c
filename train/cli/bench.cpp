#include <algorithm>
#include <numeric>

#include "core/cuda/backend.h"
#include "core/kernel_profile.h"
#include "core/machine.h"
#include "core/platform.h"
#include "core/random.h"
#include "train/cli/command.h"
#include "train/engine/cost.h"
#include "train/engine/trainer.h"
#include "train/io/json.h"
#include "train/io/progress.h"
#include "train/lab/plot/page.h"
#include "train/models/compute.h"
#include "train/models/factory.h"
#include "train/models/gpu_check.h"

namespace tapeformer::cli {
namespace {

std::vector<Example> random_examples(const Config& config, Random random) {
  const auto sequence = [&] {
    Ids ids(config.model.context);
    for (int32_t& id : ids) id = static_cast<int32_t>(random.below(*config.model.vocab_size));
    return ids;
  };
  std::vector<Example> examples(config.train.batch_size);
  for (Example& example : examples) {
    example = {sequence(), sequence()};
    if (config.model.family == Family::kEncoderDecoder) example.source = sequence();
  }
  return examples;
}

// The mean time of a step by kernel, largest first. The rest is the tape, allocation and batching.
OrderedJson profile_of(const std::map<std::string, KernelProfile::Entry>& by_kernel, double steps,
                       double seconds) {
  std::vector<std::pair<std::string, KernelProfile::Entry>> entries(by_kernel.begin(),
                                                                    by_kernel.end());
  KernelProfile::Entry rest{seconds};
  for (const auto& entry : entries) rest.seconds -= entry.second.seconds;
  entries.emplace_back("outside kernels", rest);
  std::ranges::sort(entries, std::greater(),
                    [](const auto& entry) { return entry.second.seconds; });
  OrderedJson rows = OrderedJson::array();
  for (const auto& [name, entry] : entries) {
    rows.push_back({{"op", name},
                    {"calls", static_cast<double>(entry.calls) / steps},
                    {"ms", 1e3 * entry.seconds / steps},
                    {"percent", 100 * entry.seconds / seconds},
                    {"gflops", entry.flops > 0 ? entry.flops / entry.seconds / 1e9 : NAN}});
  }
  return rows;
}

// A GPU times the calls of one more step itself. The rest of that step is the host's time.
void add_gpu_profile(const std::function<void()>& step, OrderedJson& result) {
  std::map<std::string, KernelProfile::Entry> by_kind;
  const Stopwatch watch;
  const auto calls = cuda::GpuBackend::instance().profile(step);
  const double seconds = watch.seconds();
  for (const auto& call : calls) {
    KernelProfile::Entry& entry = by_kind[call.kind];
    entry.seconds += call.microseconds / 1e6;
    ++entry.calls;
    if (call.kind == "gemm")
      entry.flops += std::accumulate(call.shape.begin(), call.shape.end(), 2.0, std::multiplies());
    result["calls"].push_back({{"kind", call.kind},
                               {"shape", call.shape},
                               {"bytes", call.bytes},
                               {"microseconds", call.microseconds}});
  }
  result["profile"] = profile_of(by_kind, 1, seconds);
}

Table table_of(const OrderedJson& profile) {
  Table table = {{"op", "calls", "ms", "share", "GFLOP/s"}};
  for (const OrderedJson& row : profile) {
    const auto number = [&](const char* key) { return row[key].get<double>(); };
    table.push_back({row["op"], fmt::format("{:.0f}", number("calls")),
                     fmt::format("{:.2f}", number("ms")), fmt::format("{:.1f}%", number("percent")),
                     number("gflops") > 0 ? fmt::format("{:.0f}", number("gflops")) : ""});
  }
  return table;
}

struct Bench {
  Positionals given;
  double seconds = 5;
  bool profile = false, json = false;

  Command describe() {
    return {"bench", "Time the trainer on random tokens", "configs/bench/tiny.yaml train.threads=1",
            given.as_config({{"--seconds", &seconds, "Time at least this long, and three steps"},
                             {"--profile", &profile, "Also give the time and GFLOP/s of each op"},
                             {"--json", &json, "Print JSON"}})};
  }

  int run() const {
    constexpr int64_t kWarmUpSteps = 2;
    const Job job;
    const Ranks& ranks = job.ranks();
    const Config config = load_sized_config(given);
    const std::unique_ptr<Transformer> made = make_model(config);
    Transformer& model = *made;
    const Compute compute = choose_compute(config);
    const UseCompute in_use(compute.in_f32());
    check_memory(config, model, compute.precision);
    model.parameters().initialize(config.seed);
    Trainer trainer(config, model, make_task(config, Tokenizer::bytes()));  // no text is read
    trainer.join(ranks);
    std::vector<double> times;
    double total = 0;
    double tokens = 0;
    std::optional<KernelProfile> by_kernel;
    for (int64_t step = 0; times.size() < 3 || ranks.sum(total) < seconds * ranks.count; ++step) {
      const std::vector<Example> examples = random_examples(config, Random(config.seed).fork(step));
      if (profile && compute.device == Device::kCpu && step == kWarmUpSteps) by_kernel.emplace();
      const Stopwatch watch;
      const StepResult result = trainer.step(examples);
      if (step >= kWarmUpSteps) total += times.emplace_back(watch.seconds());
      // A wrong kernel may give NaN, and whoever allows those still wants the time.
      check(std::isfinite(result.gradient_norm) ||
                (compute.device == Device::kCuda && user_skips_the_gpu_check()),
            "the model diverged, so its steps are not real ones");
      tokens = static_cast<double>(result.tokens);
    }
    OrderedJson details;
    if (by_kernel) {
      details["profile"] =
          profile_of(by_kernel->entries(), static_cast<double>(times.size()), total);
    } else if (profile) {
      add_gpu_profile([&] { trainer.step(random_examples(config, Random(config.seed))); }, details);
    }
    if (!ranks.leads()) return 0;
    std::ranges::sort(times);
    const double median = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
    OrderedJson result = {{"step_ms", 1e3 * median},
                          {"tokens_per_s", std::llround(tokens / median)},
                          {"gflops", training_flops_per_token(model) * tokens / median / 1e9},
                          {"peak_rss_mib", platform::peak_resident_bytes() >> 20},
                          {"precision", name_of(trainer.precision())},
                          {"threads", thread_count()},
                          {"ranks", ranks.count},
                          {"steps", times.size()}};
    if (profile && json) result.update(details);
    print(format_result(result, json));
    if (profile && !json) print("\n" + format_text_table(table_of(details["profile"])));
    return 0;
  }
};

}  // namespace

Command bench_command() { return make_command<Bench>(); }

}  // namespace tapeformer::cli
