#pragma once

#include "train/runs/run_folder.h"
#include "train/runs/run_setup.h"

namespace tapeformer {

// Writes a run's checkpoints, and reads its weights back from them. Under MPI every rank makes the
// same calls, but only the leader has a folder.
class Saver {
 public:
  Saver(RunSetup& run, const RunFolder* folder, const Ranks& ranks)
      : run_(run), folder_(folder), ranks_(ranks), saved_step_(run.state.step) {}

  // ---- last.ckpt, from which a run resumes

  bool is_saved() const { return saved_step_ == run_.state.step; }
  bool is_due() const;
  // Saves nothing and returns false if a weight or a moment is not finite. An update can overflow
  // though its gradient was finite, and that must not replace a good checkpoint.
  bool save_last();
  void load_last() const { load(&RunFolder::last); }

  // step-N.ckpt, as train.keep_every asks.
  void keep_if_due() const;

  // ---- best.ckpt. A score is an Evaluation's selection_score, so lower is better.

  bool beats_best(double score) const;
  void save_best(double score);
  // Step 0 waits in a file of its own, so that a run which is stopped before its first evaluation
  // stands for its last step, and not for its start.
  void save_start(double score);
  // After an evaluation that was no better: step 0, if it is waiting, becomes best.ckpt.
  void keep_earlier_best() const;
  bool has_best() const;
  // Whether this process has saved the weights of the present step as best.ckpt.
  bool is_best_saved_now() const { return step_saved_as_best_ == run_.state.step; }
  // Puts the present weights into best.ckpt, which keeps its step and its score.
  void revise_best() const;
  void load_best() const { load(&RunFolder::best); }

 private:
  using File = std::filesystem::path (RunFolder::*)() const;

  void save_scored(double score, File file);
  void load(File file) const;

  RunSetup& run_;
  const RunFolder* folder_;
  const Ranks& ranks_;
  int64_t saved_step_;
  std::optional<int64_t> step_saved_as_best_;
};

}  // namespace tapeformer
