#pragma once

// Which examples go into which step, where training passes over each of them once in an epoch.

#include <functional>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "core/random.h"

namespace tapeformer {

class EpochOrder {
 public:
  using Indices = std::vector<int64_t>;
  // Shuffles examples into batches, of which there must be as few as can hold them.
  using Deal = std::function<std::vector<Indices>(Indices examples, Random, int64_t batch_size)>;

  EpochOrder(int64_t examples, Deal deal);

  // For a run whose batch size has changed. `earlier_sizes` gives each size that it has had, by the
  // last step that had it. The epoch then goes on with just the examples that it has not seen.
  void continue_after(uint64_t seed, const std::map<int64_t, int64_t>& earlier_sizes);

  // The examples of a step, counted from 1.
  const Indices& batch(uint64_t seed, int64_t step, int64_t batch_size);
  // The random numbers of that step's epoch.
  Random random(uint64_t seed, int64_t step, int64_t batch_size) const;
  int64_t steps_per_epoch(int64_t batch_size) const;
  // The step at which so many epochs are over.
  int64_t last_step_of(double epochs, int64_t batch_size) const;

 private:
  struct Place {
    int64_t epoch, batch;
  };
  Place place_of(int64_t step, int64_t batch_size) const;
  Indices examples_of(int64_t epoch) const;

  int64_t examples_;
  Deal deal_;
  // The present batch size begins after `first_step_`, in `first_epoch_`, with these examples left.
  int64_t first_step_ = 0, first_epoch_ = 0;
  Indices left_;
  // The epoch that was last drawn from, and its seed, number and batch size.
  std::vector<Indices> batches_;
  std::optional<std::tuple<uint64_t, int64_t, int64_t>> dealt_;
};

}  // namespace tapeformer
