#pragma once

#include "train/engine/trainer.h"
#include "train/formats/checkpoint.h"
#include "train/models/resolve.h"

namespace tapeformer {

// All that a run needs for its next step.
struct RunSetup {
  Config config;  // constant, but for the length of a run with a time budget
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

// Everything but the weights and the trainer.
RunSetup declare_run(const Resolved& resolved, const RunState& state = {});

// A run at step 0, with new weights or those of init_from. It writes nothing.
// The other arguments are those of `resolve`.
RunSetup set_up_run(const Request& request, const Corpus* corpus = nullptr, int ranks = 1);

// Makes the ranks one run. The leader calls the first with its own, and the others call the second.
// They read the data themselves.
RunSetup share_run(RunSetup run, const Ranks& ranks);
RunSetup join_run(const Ranks& ranks);

}  // namespace tapeformer
