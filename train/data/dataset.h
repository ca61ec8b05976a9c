#pragma once

#include <memory>

#include "train/data/corpus.h"
#include "train/data/objectives.h"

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

// Throws an InputError if there is too little text. Warns of the pairs that it leaves out.
std::unique_ptr<Dataset> make_dataset(const Texts& texts, const Config& config,
                                      const Tokenizer& tokenizer, Need need = Need::kFullWindow);

}  // namespace tapeformer
