#pragma once

#include <span>

#include "train/data/dataset.h"

namespace tapeformer {

// The sources of data.weights as one dataset. Its examples are those of each source in turn, and
// `draw` gives each source its share of the rows.
class Mixture : public Dataset {
 public:
  struct Part {
    std::string name;
    double share = 0;  // they add up to 1
    std::unique_ptr<Dataset> data;
  };

  explicit Mixture(std::vector<Part> parts);

  // None unless `data` is a Mixture.
  static std::span<const Part> parts_of(const Dataset& data);

  int64_t size() const override { return starts_.back(); }
  Example at(int64_t index) const override;
  int64_t tokens() const override;
  std::vector<Example> draw(uint64_t seed, int64_t step, int64_t batch_size) const override;

 private:
  std::vector<Part> parts_;
  std::vector<int64_t> starts_ = {0};  // each part's first example, and then the end
  std::vector<double> shares_so_far_;  // with each part's own
};

}  // namespace tapeformer
