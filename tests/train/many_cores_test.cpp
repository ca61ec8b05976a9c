// How a whole training step divides among more cores than the machine has. These are counts.

#include "core/cpu/work_count.h"
#include "core/machine.h"
#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/engine/trainer.h"
#include "train/models/compute.h"
#include "train/models/factory.h"
#include "train/models/resolve.h"

namespace tapeformer {
namespace {

struct StepCount {
  cpu::Work busiest;
  int64_t regions;
};

StepCount count_a_step(const std::string& workload, int threads) {
  const Config config = resolve_shape(
      load_config(fs::path(SOURCE_FOLDER) / "configs/bench" / (workload + ".yaml"),
                  {"train.precision=int16", "train.threads=" + std::to_string(threads)}));
  const std::unique_ptr<Transformer> model = make_model(config);
  const UseCompute in_use(choose_compute(config).in_f32());
  model->parameters().allocate();
  Trainer trainer(config, *model, make_task(config, Tokenizer::bytes()));
  const Ids ids(config.model.context);
  const std::vector<Example> examples(config.train.batch_size, {ids, ids});
  const cpu::WorkCount count;
  trainer.step(examples);
  return {count.busiest, count.regions};
}

TEST(ManyCores, TheBusiestOf16ThreadsHasAtMostATwelfthOfAStep) {
  if (!has_int16_products()) GTEST_SKIP() << "oneDNN shares out this processor's products";
  for (const char* workload : {"small", "recipe"}) {
    const cpu::Work one = count_a_step(workload, 1).busiest,
                    many = count_a_step(workload, 16).busiest;
    EXPECT_GT(17 * many.multiplications, one.multiplications) << workload;
    EXPECT_LE(12 * many.multiplications, one.multiplications) << workload;
    EXPECT_LE(12 * many.bytes, one.bytes) << workload;
  }
}

TEST(ManyCores, ANarrowBlockTakes16Regions) {
  if (!has_int16_products()) GTEST_SKIP() << "oneDNN shares out this processor's products";
  EXPECT_LE(count_a_step("deep", 16).regions, 48 * 16 + 20);
}

}  // namespace
}  // namespace tapeformer
