// Launchers that start processes which MPI does not join into one job.

#include "tests/support.h"
#include "train/engine/ranks.h"

namespace tapeformer {
namespace {

using ForeignLauncher = FolderTest;

TEST_F(ForeignLauncher, IsRefusedWithItsVariable) {
  write_tiny_config();
  for (const std::string name :
       {"PMI_SIZE", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"}) {
    if (name == "PMI_SIZE" && Job::library() == "none") continue;  // which has its own message
    const Outcome outcome =
        shell("ASAN_OPTIONS=detect_leaks=0 " + name + "=2 tapeformer train tiny.yaml --out a");
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, AllOf(HasSubstr(name + "=2 says"), HasSubstr("put " + name + "=1")));
    EXPECT_FALSE(fs::exists(at("a")));
  }
}

TEST_F(ForeignLauncher, OneProcessInALargerAllocationRuns) {
  write_tiny_config();
  write("sweep.yaml", "base: tiny.yaml\ngrid: {model.heads: [1, 2]}\n");
  const Outcome outcome = shell(
      "set -e; export SLURM_NTASKS=2 SLURM_NPROCS=2\n"
      "SLURM_NTASKS=1 tapeformer train tiny.yaml --out a\n"
      "SLURM_STEP_NUM_TASKS=1 tapeformer sweep sweep.yaml --out b\n"
      "tapeformer eval a");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

}  // namespace
}  // namespace tapeformer
