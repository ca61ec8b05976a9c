#pragma once

#include "train/runs/run_folder.h"
#include "train/runs/run_setup.h"

namespace tapeformer {

// Throws an InputError if train.sample_prompts or train.sample_tokens asks for samples that the
// run's model cannot write.
void check_sample_prompts(const RunSetup& run);

// Has a run's model write a little text at its evaluations, so that a person can watch it learn.
// It only reads the weights, and has random numbers of its own, so it changes no result.
class Sampler {
 public:
  // Without a folder, as on the other ranks, it does nothing.
  Sampler(const RunSetup& run, RunFolder* folder, int ranks);

  // Writes this step's samples, if any are due, and holds them for `log`. Call it before the
  // evaluation: a stop then cuts both short, and a resumed run makes both again.
  void generate();
  // Puts those samples in the run folder, and returns them. A failure in either call only prints a
  // warning, and ends the sampling.
  std::vector<TextSample> log();

 private:
  bool is_due() const;

  const RunSetup& run_;
  RunFolder* folder_;
  int64_t least_steps_;  // of training, for each round of samples
  std::vector<TextSample> samples_;
  std::string failure_;
};

}  // namespace tapeformer
