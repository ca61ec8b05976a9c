#pragma once

#include "train/models/loading.h"
#include "train/models/model.h"

namespace tapeformer {

// What a trained model is scored with: its objective, and that objective's examples of `files` or,
// with none, of the validation split of its run.
struct ScoringData {
  std::shared_ptr<const Task> task;
  std::unique_ptr<Dataset> examples;
};
ScoringData scoring_data(const Model& model, const Paths& files);

// What `tapeformer eval` prints: the scores of a trained model on all of `files`, or with none, on
// the validation split of its run. For pairs, the files may be the sources and then their targets.
// It computes as the model does for any other use: in f32, unless train.precision says otherwise.
OrderedJson evaluate_model(const Model& model, const Paths& files = {});

}  // namespace tapeformer
