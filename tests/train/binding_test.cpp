// Processes that share a host, when the environment tells OpenMP to bind its threads.

#include <fmt/format.h>

#include "tests/support.h"
#include "train/engine/ranks.h"

namespace tapeformer {
namespace {

class Binding : public FolderTest {
 protected:
  // Starts `command`, and waits for `ready`. Every thread of its children must then be free to run
  // on the shell's own cores.
  void expect_free_children(const std::string& command, const std::string& ready) const {
    const std::string own = shell("grep Cpus_allowed_list /proc/$$/status").out;
    const std::string list = own.substr(own.find('\t') + 1, own.find('\n') - own.find('\t') - 1);
    for (const std::string& binding :
         Strings{"OMP_PROC_BIND=true", "OMP_PLACES=cores", "GOMP_CPU_AFFINITY=" + list}) {
      const Outcome outcome = shell(fmt::format(
          "rm -rf a; {} {} --out a >/dev/null &\n"
          "while kill -0 $! && [ ! -s {} ]; do sleep 0.02; done\n"
          "children=$(cat /proc/$!/task/$!/children)\n"
          "for child in $children; do grep -h Cpus_allowed_list /proc/$child/task/*/status; done "
          "| sort -u\n"
          "kill $children $!; wait $!",
          binding, command, ready));
      EXPECT_EQ(outcome.out, own) << binding << "\n" << outcome.err;
    }
  }
};

TEST_F(Binding, ASweepsCellsMayRunOnEveryCore) {
  write_tiny_config();
  write("sweep.yaml", "base: tiny.yaml\nset: {train.steps: 1e9}\ngrid: {model.heads: [2]}\n");
  expect_free_children("tapeformer sweep sweep.yaml", "a/*/metrics.jsonl");
}

TEST_F(Binding, RanksThatShareAHostMayRunOnEveryCore) {
  if (Job::library() == "none") GTEST_SKIP() << "this build has no MPI";
  write_tiny_config();
  expect_free_children(
      "ASAN_OPTIONS=detect_leaks=0 mpirun --allow-run-as-root --oversubscribe --mca pml ob1 "
      "--mca btl self,vader --bind-to none -n 2 tapeformer train tiny.yaml train.steps=1e9 "
      "train.threads=2 model.width=128",
      "a/metrics.jsonl");
}

}  // namespace
}  // namespace tapeformer
