#pragma once
// The processes of one job under an MPI launcher. Only ranks.cpp knows MPI.

#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace tapeformer {

// This process's place in its job. The default is a process on its own, for which every call here
// does nothing. All ranks must make the same calls in the same order.
struct Ranks {
  int index = 0, count = 1;

  bool leads() const { return index == 0; }
  // Where rank `index + offset`'s run of `items` starts. Runs differ by at most one item.
  int64_t first_of(int64_t items, int offset = 0) const {
    return (items * (index + offset) + count - 1) / count;
  }

  // Gives every rank the leader's value.
  void broadcast(std::string& bytes) const;
  void broadcast(std::span<float> values) const;
  // Over all ranks.
  double sum(double value) const;
  void sum(std::span<float> values) const;  // in place
  int largest(int value) const;
  bool any(bool fact) const { return largest(fact ? 1 : 0) != 0; }
  // Returns when all ranks have called it, and takes no processor time while it waits.
  void wait_for_all() const;
};

// Sums over the ranks that go on, in place, while the caller computes.
class PendingSums {
 public:
  PendingSums();
  ~PendingSums();
  PendingSums(const PendingSums&) = delete;
  PendingSums& operator=(const PendingSums&) = delete;

  void start(std::span<float> values);
  // MPI moves data only during its own calls, so call this now and then.
  void advance();
  void finish();

 private:
  struct Requests;
  std::unique_ptr<Requests> requests_;
};

// Joins the job of the launcher that started this process, and takes a share of the host's cores.
// Without a launcher, MPI is never initialised. It must come before the first use of the kernels.
class Job {
 public:
  Job();
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  const Ranks& ranks() const { return ranks_; }

  // The MPI library's name and version, or "none".
  static std::string library();

 private:
  Ranks ranks_;
};

}  // namespace tapeformer
