#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/random.h"
#include "train/data/batch.h"

namespace tapeformer {

class EpochOrder;
class Tokens;

// One split of the data, as examples.
class Dataset {
 public:
  virtual ~Dataset() = default;

  // Consecutive examples that cover the split once. Their masks are the same in every run.
  virtual int64_t size() const = 0;
  virtual Example at(int64_t index) const = 0;
  // The same with a mask of its own, for an objective that draws one.
  virtual Example drawn(int64_t index, Random /*random*/) const { return at(index); }
  // In tokens. It is 0 for windows of running text, which fill the context.
  virtual int64_t length(int64_t /*index*/) const { return 0; }
  // How many tokens the split has, and how many times over so many drawn examples cover them.
  virtual int64_t tokens() const;
  virtual double passes(double examples) const { return examples / static_cast<double>(size()); }
  // One of up to `most` of them that are spread evenly over the split.
  Example spread(int64_t index, int64_t most) const;

  // The examples of an update. They depend on the arguments alone, so there is no state to save.
  virtual std::vector<Example> draw(uint64_t seed, int64_t step, int64_t batch_size) const = 0;
  // The order in which `draw` passes over them. Null if it draws them at random.
  virtual EpochOrder* epoch_order() { return nullptr; }
};

enum class Need {
  kFullWindow,  // as training does
  kAnyTarget,   // as scoring a short file does
};

// How running text becomes examples.
struct Windows {
  int64_t length = 0;  // the tokens of text in a full window
  int64_t stride = 0;  // how far apart the windows of an evaluation or an epoch start
  std::function<Example(const Ids&, Random)> example;  // from 2 to `length` tokens
  std::function<int64_t(Random&)> draw_length;  // of a window in training, if not always `length`
  // Whether `example` adds the tokens that go around a text. Otherwise each document has them.
  bool are_framed = false;
};

// Running text, with ids below `vocabulary`. Throws an InputError, which starts with `name`, if
// there is too little.
std::unique_ptr<Dataset> text_dataset(const std::string& name, Tokens tokens, int64_t vocabulary,
                                      Windows windows, Need need);

// A list of examples, of which there must be at least one. Training passes over them in epochs.
// They are sorted by length, unless their order matters.
std::unique_ptr<Dataset> list_dataset(std::vector<Example> examples, bool keep_order = false);

// `data`, drawn in epochs: each example comes once in each, so its last batch may be short.
std::unique_ptr<Dataset> in_epochs(std::unique_ptr<Dataset> data);

}  // namespace tapeformer
