#pragma once

#include "train/engine/trainer.h"
#include "train/formats/checkpoint.h"
#include "train/models/loading.h"

namespace tapeformer {

// All that a run needs for its next step.
struct RunSetup {
  Config config;  // with the vocabulary and an adopted architecture filled in
  std::shared_ptr<const Task> task;
  RunState state;
  ModelMetadata metadata;
  std::unique_ptr<Dataset> training, validation;
  std::unique_ptr<Transformer> model;
  std::unique_ptr<Trainer> trainer;
  Split validation_split;

  // What its checkpoints hold beside the tensors.
  CheckpointHeader header() const;
};

// What a new run takes from its data and from init_from, before any model is made.
struct RunPlan {
  Config config;  // with the architecture, the roles, the labels and the context
  Corpus corpus;
  Tokenizer tokenizer;
  std::optional<StoredModel> source;  // that of init_from
  ModelMetadata metadata;             // without one, of the tokenizer's own files
};
RunPlan plan_run(const Config& config, const Corpus* corpus = nullptr);

// Everything but the weights and the trainer.
RunSetup declare_run(const Config& config, const Corpus& corpus, const Tokenizer& tokenizer,
                     const RunState& state = {});

// A run at step 0, with new weights or those of init_from. It writes nothing.
// `corpus`, if given, takes the place of data.path.
RunSetup set_up_run(const Config& config, const Corpus* corpus = nullptr);

// Gives every rank the leader's run; the others pass an empty one. They read the data themselves.
void share_run(RunSetup& run, const Ranks& ranks);

}  // namespace tapeformer
