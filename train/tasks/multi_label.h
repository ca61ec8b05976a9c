#pragma once

// The form of `classify` in which a row has any number of labels. Each has its own sigmoid.

#include "train/tasks/kinds.h"

namespace tapeformer {

std::shared_ptr<const Task> make_multi_label(const TaskSetup& setup);

// Sets objective.loss and model.labels, for rows that read_label_sets has prepared.
void choose_several_labels(Request& config, const Corpus& corpus, bool has_such_a_head);

}  // namespace tapeformer
