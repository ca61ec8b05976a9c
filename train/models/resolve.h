#pragma once

// From what a user asks for to the settings of a run. What they left open is decided here, once: by
// the model of init_from, by the data, by the time budget, or by the checkpoint that the run
// resumes from.

#include "train/formats/checkpoint.h"
#include "train/models/loading.h"

namespace tapeformer {

struct Resolved {
  // With the architecture, the columns' roles, the labels, the context and the vocabulary's size.
  // Only the steps of train.epochs or train.minutes are still to be counted.
  const Config config;
  Corpus corpus;
  Tokenizer tokenizer;
  bool evaluates_each_epoch = false;  // in place of train.eval_every
  std::optional<StoredModel> source;  // that of init_from
  ModelMetadata metadata;             // without one, of the tokenizer's own files
};

// For a new run. `corpus`, if given, takes the place of data.path. `ranks` will share its steps.
Resolved resolve(Request request, const Corpus* corpus = nullptr, int ranks = 1);

// For a run that goes on from `saved`. `read` gives the data of a config.
Resolved resolve_to_resume(Request request, const CheckpointHeader& saved,
                           const std::function<Corpus(const Config&)>& read);

// Only as much as sizing a model needs. With model.vocab_size, that may take no data.
Config resolve_shape(Request request);

// The first part of all three: gives `request` the architecture of `source`, the model that it
// starts from. It keeps its own dropout, and any block, head or shorter context that it sets. Notes
// the keys that this overrules.
void adopt_architecture(const Config& source, Request& request);

}  // namespace tapeformer
