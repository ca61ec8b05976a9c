// A study with an axis of learning rates: each setting at its own best rate, and what becomes of
// that rate and its loss as the model's width or depth changes.
#pragma once

#include "train/lab/study.h"

namespace tapeformer {

class BestRates {
 public:
  // One setting of the other axes, at each rate.
  struct Setting {
    std::string name;
    std::vector<const Arm*> rates;  // from the lowest
    // That with the lowest validation loss, of those at which no seed stalled or broke off.
    const Arm* best = nullptr;

    // Whether a rate beyond the grid could be better.
    bool is_at_edge() const;
    // The other rates, of those that could have been best, that the seeds cannot tell from it.
    std::vector<const Arm*> ties() const;
  };
  // Settings that differ only in the model's size.
  struct Family {
    std::string name;
    std::vector<Setting> sizes;
  };

  // It finds nothing in a study without such an axis.
  explicit BestRates(const Study& study);

  bool has_sizes() const { return size_axis_ != SIZE_MAX; }
  std::vector<std::string> findings() const;
  void add_to(Page& page) const;

 private:
  const std::string& rate_of(const Arm* arm) const { return arm->values[rate_axis_]; }
  std::string size_of(const Setting& setting) const;
  std::vector<const Setting*> settings() const;
  // Whether the size axis changes the number of layers at each of its values.
  bool is_by_depth() const;

  void add_rates(std::vector<std::string>& sentences) const;
  void add_transfer(std::vector<std::string>& sentences) const;
  void add_depth(std::vector<std::string>& sentences) const;
  void add_depth_chart(Page& page) const;
  void add_rate_charts(Page& page) const;

  const Study& study_;
  size_t rate_axis_, size_axis_ = SIZE_MAX;
  std::vector<Family> families_;
};

}  // namespace tapeformer
