#pragma once

#include <memory>

#include "train/data/tokens.h"
#include "train/tasks/objectives.h"

namespace tapeformer {

// One split of the data, as examples.
class Dataset {
 public:
  virtual ~Dataset() = default;

  // Consecutive examples that cover the split once. Their masks are the same in every run.
  virtual int64_t size() const = 0;
  virtual Example at(int64_t index) const = 0;

  // The examples of an update. They depend on the arguments alone, so there is no state to save.
  virtual std::vector<Example> draw(uint64_t seed, int64_t step, int64_t batch_size) const = 0;
};

enum class Need {
  kFullWindow,  // as training does
  kAnyTarget,   // as scoring a short file does
};

// Running text. Throws an InputError, which starts with `name`, if there is too little.
std::unique_ptr<Dataset> text_dataset(const std::string& name, Tokens tokens,
                                      const Objective& objective, Need need);

// Sources and targets, in turn. Warns of the pairs that it leaves out.
std::unique_ptr<Dataset> pair_dataset(const std::string& name, const std::vector<Ids>& sides,
                                      const Objective& objective);

}  // namespace tapeformer
