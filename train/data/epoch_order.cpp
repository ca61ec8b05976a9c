#include "train/data/epoch_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tapeformer {
namespace {

int64_t batches_for(int64_t examples, int64_t batch_size) {
  return (examples + batch_size - 1) / batch_size;
}

EpochOrder::Indices indices_below(int64_t end) {
  EpochOrder::Indices indices(end);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

}  // namespace

EpochOrder::EpochOrder(int64_t examples, Deal deal)
    : examples_(examples), deal_(std::move(deal)), left_(indices_below(examples)) {}

void EpochOrder::continue_after(uint64_t seed, const std::map<int64_t, int64_t>& earlier_sizes) {
  *this = EpochOrder(examples_, deal_);
  for (const auto& [last_step, batch_size] : earlier_sizes) {
    const Place next = place_of(last_step + 1, batch_size);
    batch(seed, last_step + 1, batch_size);  // deals that epoch as it was dealt then
    std::vector<bool> seen(examples_);
    for (int64_t done = 0; done < next.batch; ++done) {
      for (const int64_t index : batches_[done]) seen[index] = true;
    }
    left_ = examples_of(next.epoch);
    std::erase_if(left_, [&](int64_t index) { return seen[index]; });
    first_step_ = last_step;
    first_epoch_ = next.epoch;
    dealt_.reset();
  }
}

const EpochOrder::Indices& EpochOrder::batch(uint64_t seed, int64_t step, int64_t batch_size) {
  const Place place = place_of(step, batch_size);
  if (dealt_ != std::tuple(seed, place.epoch, batch_size)) {
    batches_ = deal_(examples_of(place.epoch), random(seed, step, batch_size), batch_size);
    dealt_ = {seed, place.epoch, batch_size};
  }
  return batches_.at(place.batch);
}

Random EpochOrder::random(uint64_t seed, int64_t step, int64_t batch_size) const {
  return Random(seed).fork("epoch").fork(place_of(step, batch_size).epoch);
}

int64_t EpochOrder::steps_per_epoch(int64_t batch_size) const {
  return batches_for(examples_, batch_size);
}

int64_t EpochOrder::last_step_of(double epochs, int64_t batch_size) const {
  const int64_t each = steps_per_epoch(batch_size);
  const int64_t done = first_epoch_ * each + each - batches_for(std::ssize(left_), batch_size);
  const double all = std::clamp(std::ceil(epochs * static_cast<double>(each)), 1.0, 1e9);
  return first_step_ + static_cast<int64_t>(all) - done;
}

EpochOrder::Place EpochOrder::place_of(int64_t step, int64_t batch_size) const {
  const int64_t done = step - 1 - first_step_;
  const int64_t beyond = done - batches_for(std::ssize(left_), batch_size);
  if (beyond < 0) return {first_epoch_, done};
  const int64_t each = steps_per_epoch(batch_size);
  return {first_epoch_ + 1 + beyond / each, beyond % each};
}

EpochOrder::Indices EpochOrder::examples_of(int64_t epoch) const {
  return epoch == first_epoch_ ? left_ : indices_below(examples_);
}

}  // namespace tapeformer
