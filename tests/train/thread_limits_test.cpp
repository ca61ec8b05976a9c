// However few threads OpenMP starts, all the work is done.

#include <fmt/format.h>

#include "autograd/ops.h"
#include "core/device.h"
#include "core/random.h"
#include "core/tasks.h"
#include "tests/support.h"
#include "train/runs/run_folder.h"

namespace tapeformer {
namespace {

using ThreadLimits = FolderTest;

// Above eight threads, and for a few rows, the matrix products are oneDNN's.
TEST_F(ThreadLimits, LeaveTheLossAsItIs) {
  write_tiny_config();
  const auto loss = [&](const std::string& environment, const std::string& settings) {
    const Outcome outcome = shell(fmt::format(
        "rm -rf a; {} tapeformer train tiny.yaml --out a model.width=256 train.steps=3 {}",
        environment, settings));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return read_summary(at("a")).value().val_loss.value();
  };
  for (const std::string rows : {"", " model.context=4 train.batch_size=2"}) {
    const double expected = loss("", "train.threads=1" + rows);
    for (const char* limit : {"OMP_THREAD_LIMIT=1", "OMP_THREAD_LIMIT=3", "OMP_DYNAMIC=true",
                              "OMP_MAX_ACTIVE_LEVELS=0"}) {
      EXPECT_NEAR(loss(limit, "train.threads=10" + rows), expected, 1e-3) << limit;
    }
    EXPECT_NEAR(loss("OMP_NUM_THREADS=10 OMP_THREAD_LIMIT=2", rows), expected, 1e-3);
  }
}

TEST_F(ThreadLimits, AProductInsideAParallelRegionIsWhole) {
  set_thread_count(10);
  const Var a(Random(1).normal({96, 256}));
  const Var b(Random(2).normal({256, 512}));
  const Tensor expected = matmul(a, b).value().clone();
  Tensor inside;
  run_tasks(2, [&](int64_t task, int) {
    if (task > 0) return;
    set_thread_count(10);
    inside = matmul(a, b).value();
  });
  EXPECT_LT(largest_difference(inside, expected), 1e-3);
  set_thread_count(0);
}

}  // namespace
}  // namespace tapeformer
