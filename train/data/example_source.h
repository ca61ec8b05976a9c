#pragma once

// Examples that a program has made itself.

#include "train/data/corpus.h"
#include "train/data/dataset.h"

namespace tapeformer {

// Why the model cannot read an example, or nothing if it can.
std::string fault_of(const Example& example, const ModelConfig& model, int64_t vocabulary);

class ExampleSource : public Source {
 public:
  ExampleSource(std::vector<Example> examples, int64_t least_vocabulary);

  Tokenizer learn_bpe(int64_t end, int64_t size, BpePattern pattern) const override;
  // Throws an InputError that names the first example which the model cannot read.
  std::unique_ptr<Dataset> dataset(const std::string& name, const ModelConfig& model) const;

 private:
  std::vector<Example> examples_;
};

Corpus corpus_of(const std::vector<Example>& training, const std::vector<Example>& validation,
                 int64_t least_vocabulary);

}  // namespace tapeformer
