#include "train/engine/ranks.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <exception>
#include <vector>

#include "core/binding.h"
#include "core/check.h"
#include "core/machine.h"
#include "core/platform.h"
#include "train/io/progress.h"

#ifdef TAPEFORMER_MPI
#include <mpi.h>
#endif

namespace tapeformer {
namespace {

// Open MPI, Slurm with PMIx, and the launchers that speak PMI each set one of these.
bool has_launcher() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_SIZE"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

// For a process that MPI sees as alone. If a launcher started others, each would train the whole
// job. One launcher can run inside another, as mpirun does in a Slurm allocation, so the variables
// go from the innermost outward, and the first that is set decides.
void refuse_unseen_ranks() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "WORLD_SIZE",
                           "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"}) {
    const char* value = std::getenv(name);
    const int64_t processes = value != nullptr ? std::strtoll(value, nullptr, 10) : 0;
    if (processes == 1) return;
    if (processes < 1) continue;
    refuse(
        "{0}={1} says that this job has {1} processes, but this program's MPI ({2}) sees one rank, "
        "so each process would do all the work. To share the work, start it with that MPI's own "
        "mpirun, or with srun --mpi=pmix. If this process is meant to run alone, as in a batch "
        "script without srun, put {0}=1 before the command",
        name, processes, Job::library());
  }
}

}  // namespace

#ifdef TAPEFORMER_MPI

// MPI's own error handler ends the job on any failure, so no call's result is checked.
namespace {

// MPI counts in 32 bits, and large messages are no faster.
template <typename Send>
void in_messages(std::span<float> values, const Send& send) {
  constexpr size_t kMostValues = 1 << 22;
  for (size_t first = 0; first < values.size(); first += kMostValues) {
    send(values.data() + first, static_cast<int>(std::min(kMostValues, values.size() - first)));
  }
}

// A core that n ranks may run on counts 1/n for each.
void share_the_host() {
  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  Ranks here;
  MPI_Comm_rank(host, &here.index);
  MPI_Comm_size(host, &here.count);
  local_rank() = here.index;
  const std::vector<int> processors = process_cores();
  int highest = processors.back();
  MPI_Allreduce(MPI_IN_PLACE, &highest, 1, MPI_INT, MPI_MAX, host);
  std::vector<int> users(highest + 1);
  for (const int processor : processors) users[processor] = 1;
  MPI_Allreduce(MPI_IN_PLACE, users.data(), highest + 1, MPI_INT, MPI_SUM, host);
  MPI_Comm_free(&host);
  // OpenMP would bind every rank's first thread to the same core.
  if (std::ranges::max(users) > 1) ignore_thread_binding();

  double share = 1e-6;
  const double core_share =
      platform::physical_cores(processors) / static_cast<double>(processors.size());
  for (const int processor : processors) share += core_share / users[processor];
  const int quota = platform::cpu_quota().value_or(INT_MAX);
  limit_available_cores(std::max(1, std::min(static_cast<int>(share), quota / here.count)));

  const auto allowed =
      std::min<int64_t>(std::ssize(platform::allowed_processors(getppid())), quota);
  const auto bound = std::ssize(users) - std::ranges::count(users, 0);
  if (here.leads() && bound < allowed) {
    note(
        fmt::format("warning: the launcher bound this host's ranks to {} of its {} cores. Give "
                    "mpirun --bind-to none to use them all",
                    bound, allowed));
  }
}

}  // namespace

void Ranks::broadcast(std::string& bytes) const {
  if (count == 1) return;
  bytes.resize(largest(leads() ? static_cast<int>(bytes.size()) : 0));
  MPI_Bcast(bytes.data(), static_cast<int>(bytes.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
}

void Ranks::broadcast(std::span<float> values) const {
  if (count == 1) return;
  in_messages(values,
              [](float* data, int size) { MPI_Bcast(data, size, MPI_FLOAT, 0, MPI_COMM_WORLD); });
}

double Ranks::sum(double value) const {
  if (count > 1) MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  return value;
}

int Ranks::largest(int value) const {
  if (count > 1) MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

void Ranks::wait_for_all() const {
  if (count == 1) return;
  MPI_Request barrier = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
  for (int done = 0; done == 0; usleep(2000)) MPI_Test(&barrier, &done, MPI_STATUS_IGNORE);
}

struct PendingSums::Requests : std::vector<MPI_Request> {};

void PendingSums::start(std::span<float> values) {
  in_messages(values, [&](float* data, int size) {
    MPI_Iallreduce(MPI_IN_PLACE, data, size, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD,
                   &requests_->emplace_back());
  });
}

void PendingSums::advance() {
  int done = 0;
  MPI_Testall(static_cast<int>(requests_->size()), requests_->data(), &done, MPI_STATUSES_IGNORE);
}

void PendingSums::finish() {
  MPI_Waitall(static_cast<int>(requests_->size()), requests_->data(), MPI_STATUSES_IGNORE);
  requests_->clear();
}

Job::Job() {
  if (!has_launcher()) {
    refuse_unseen_ranks();
    return;
  }
  // For a sum in place, Open MPI's default sends everything through one rank. This shares it out.
  setenv("OMPI_MCA_coll_libnbc_iallreduce_algorithm", "rabenseifner", 0);
  int provided = 0;
  {
    const UnboundThread for_mpis_own_threads;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  }
  MPI_Comm_rank(MPI_COMM_WORLD, &ranks_.index);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks_.count);
  try {
    if (ranks_.count == 1) refuse_unseen_ranks();
  } catch (const InputError&) {
    MPI_Finalize();
    throw;
  }
  share_the_host();
}

// Finalising waits for the other ranks. One that fails just exits, and the launcher ends the rest.
Job::~Job() {
  if (has_launcher() && std::uncaught_exceptions() == 0) MPI_Finalize();
}

std::string Job::library() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string all = text.data();
  return all.substr(0, all.find_first_of(",\n"));
}

#else  // Every process is on its own.

void Ranks::broadcast(std::string& /*bytes*/) const {}
void Ranks::broadcast(std::span<float> /*values*/) const {}
double Ranks::sum(double value) const { return value; }
int Ranks::largest(int value) const { return value; }
void Ranks::wait_for_all() const {}
struct PendingSums::Requests {};
void PendingSums::start(std::span<float> /*values*/) {}
void PendingSums::advance() {}
void PendingSums::finish() {}

Job::Job() {
  if (has_launcher()) {
    refuse(
        "this program was built without MPI, so each rank would do all the work. Install "
        "libopenmpi-dev and build it again, or run it without a launcher");
  }
  refuse_unseen_ranks();
}

Job::~Job() = default;
std::string Job::library() { return "none"; }

#endif

PendingSums::PendingSums() : requests_(std::make_unique<Requests>()) {}
PendingSums::~PendingSums() = default;

void Ranks::sum(std::span<float> values) const {
  if (count == 1) return;
  PendingSums pending;
  pending.start(values);
  pending.finish();
}

}  // namespace tapeformer
