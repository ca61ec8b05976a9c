// Both sides of the platform. The program posix_tests is this file with the POSIX side.

#include "core/platform.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "tests/support.h"

namespace tapeformer::platform {
namespace {

using Platform = FolderTest;

TEST_F(Platform, KnowsTheMachine) {
  const std::vector<int> processors = allowed_processors();
  EXPECT_TRUE(std::ranges::is_sorted(processors));
  EXPECT_GE(physical_cores(processors), 1);
  EXPECT_LE(physical_cores(processors), std::ssize(processors));
  EXPECT_GT(memory_limit_bytes(), peak_resident_bytes());
}

TEST_F(Platform, PeakMemoryIsInBytes) {
  const int64_t bytes = peak_resident_bytes() + (32 << 20);
  void* memory = mmap(nullptr, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  prefer_huge_pages(memory, bytes);
  std::memset(memory, 1, bytes);
  munmap(memory, bytes);
  EXPECT_GT(peak_resident_bytes(), bytes);
  EXPECT_LT(peak_resident_bytes(), 3 * bytes);
}

TEST_F(Platform, KnowsWhenAFileWasWrittenAndChanged) {
  const fs::path file = write("file", "text");
  shell("touch -d 2001-09-09T01:46:40.5Z file");
  struct stat status {};
  ASSERT_EQ(stat(file.c_str(), &status), 0);
  EXPECT_EQ(times_of(status).written.tv_sec, 1'000'000'000);
  EXPECT_EQ(times_of(status).written.tv_nsec, 500'000'000);
  EXPECT_GT(times_of(status).changed.tv_sec, 1'700'000'000);
}

TEST_F(Platform, TheProgramFindsItsConfigsHoweverItIsStarted) {
  const std::string link = "mkdir -p bin; ln -sf '" + std::string(SIDE_PROGRAM) + "' bin/linked; ";
  for (const char* start : {"bin/linked", "PATH=$PWD/bin:$PATH linked", "PATH=bin:$PATH linked"})
    EXPECT_THAT(shell(link + start + " info models/gpt2-small").out, HasSubstr("124,439,808"));
}

TEST_F(Platform, ASweepStartsItsCellsAndTheyEndWithIt) {
  write_tiny_config();
  write("s.yaml",
        "base: tiny.yaml\nset: {train.steps: 1e9, train.checkpoint_every: 0}\ngrid: {seed: [1]}\n");
  const Outcome outcome =
      shell("'" + std::string(SIDE_PROGRAM) +
            "' sweep s.yaml --out s &\n"
            "while kill -0 $! && [ ! -s s/seed=1/metrics.jsonl ]; do sleep 0.02; done; kill -9 $!\n"
            "flock s/seed=1/.tapeformer-lock tapeformer info s/seed=1");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

#if defined(__linux__) && !defined(POSIX_SIDE)

using Linux = FolderTest;

TEST_F(Linux, TheTightestControlGroupDecides) {
  EXPECT_EQ(cpu_quota(at("")), std::nullopt);
  write("proc/self/cgroup", "0::/jobs/mine\n");
  write("sys/fs/cgroup/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/jobs/cpu.max", "350000 100000\n");
  write("sys/fs/cgroup/jobs/mine/cpu.max", "800000 100000\n");
  write("sys/fs/cgroup/jobs/mine/memory.max", "1048576\n");
  EXPECT_EQ(cpu_quota(at("")), 3);
  EXPECT_EQ(memory_limit_bytes(at("")), 1048576);
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cpu_quota(at("")), 1);
}

// Two cores with SMT, and two efficiency cores without.
TEST_F(Linux, ProcessorsThatShareACoreCountOnce) {
  const std::array siblings = {"0-1", "0-1", "2,5", "3", "4", "2,5"};
  for (size_t i = 0; i < siblings.size(); ++i) {
    write("sys/devices/system/cpu/cpu" + std::to_string(i) + "/topology/thread_siblings_list",
          std::string(siblings[i]) + "\n");
  }
  EXPECT_EQ(physical_cores(std::array{0, 1, 2, 3, 4, 5}, at("")), 4);
  EXPECT_EQ(physical_cores(std::array{1, 2, 5}, at("")), 2);
  EXPECT_EQ(physical_cores(std::array{0, 1, 2}, at("nothing")), 3);
}

TEST_F(Linux, NestedGroupsOfVersion1AreObeyed) {
  write("proc/self/cgroup",
        "5:cpuset:/other\n4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7/step_0\n0::/\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes", "2097152\n");
  write("sys/fs/cgroup/memory/slurm/job_8/memory.limit_in_bytes", "4096\n");
  EXPECT_EQ(memory_limit_bytes(at("")), 2097152);
  const auto set_quota = [&](const std::string& group, const std::string& quota) {
    write(group + "/cpu.cfs_quota_us", quota);
    write(group + "/cpu.cfs_period_us", "100000");
    return cpu_quota(at(""));
  };
  EXPECT_EQ(set_quota("sys/fs/cgroup/cpu/other", "100000"), std::nullopt);
  EXPECT_EQ(set_quota("sys/fs/cgroup/cpu,cpuacct/slurm/job_7/step_0", "-1"), std::nullopt);
  EXPECT_EQ(set_quota("sys/fs/cgroup/cpu,cpuacct/slurm/job_7", "600000"), 6);
  EXPECT_EQ(set_quota("sys/fs/cgroup/cpu/slurm/job_7/step_0", "500000"), 5);
  // A tree may be mounted anywhere, and in a container only from the container's group down.
  write("proc/self/mountinfo",
        "37 36 0:33 /slurm /groups/cpu rw shared:9 - cgroup cgroup rw,cpuacct,cpu\n");
  EXPECT_EQ(set_quota("groups/cpu/job_7/step_0", "200000"), 2);
}

#endif

}  // namespace
}  // namespace tapeformer::platform
