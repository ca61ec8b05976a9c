#pragma once

#include "train/engine/trainer.h"
#include "train/formats/checkpoint.h"
#include "train/runs/run_folder.h"

namespace tapeformer {

// All that a run needs for its next step.
struct RunSetup {
  Config config;  // with the vocabulary and an adopted architecture filled in
  std::shared_ptr<const Task> task;
  RunState state;
  Description description;
  std::unique_ptr<Dataset> training, validation;
  std::unique_ptr<Transformer> model;
  std::unique_ptr<Trainer> trainer;
  Split validation_split;
};

// A run at step 0, with new weights or those of init_from. It writes nothing.
// `corpus`, if given, takes the place of data.path.
RunSetup set_up_run(const Config& config, const Corpus* corpus = nullptr);

// The run in `folder`, from its newest checkpoint that is whole, or from step 0 if it has none.
// Each difference between `config` and the saved one is reported and applied, or refused.
RunSetup resume_run(const Config& config, const RunFolder& folder, const Corpus* corpus = nullptr);

// Gives every rank the leader's run; the others pass an empty one. They read the data themselves.
void share_run(RunSetup& run, const Ranks& ranks);

}  // namespace tapeformer
