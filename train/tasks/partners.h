#pragma once

// The rows of an embedder, which come in three forms: texts that belong together, pairs with a
// score, and texts with a class.

#include "train/data/row_source.h"

namespace tapeformer {

std::shared_ptr<Source> open_partners(const Paths& paths, const Paths& files,
                                      const DataConfig& config);

// What one example is made of.
struct Partners {
  int64_t row = 0;  // in its split
  Names texts;      // the text, its partner, and any hard negatives
  std::optional<double> score;
  std::optional<std::string> class_key;
};

// A row with a list of partners gives one for each. A text with a class is paired with another of
// that class, and is left out if there is none.
std::vector<Partners> partners_in(const Split& split);

// `examples`, each with the value "class". In each epoch of training, every one gets a new partner
// from its class.
std::unique_ptr<Dataset> with_fresh_partners(std::unique_ptr<Dataset> examples);

}  // namespace tapeformer
