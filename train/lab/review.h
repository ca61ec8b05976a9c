#pragma once

#include "train/io/json.h"
#include "train/lab/plot/page.h"
#include "train/runs/run_folder.h"

namespace tapeformer {

// All the validation metrics of a run on rows, and a table of those of its classes.
void add_metrics(Page& page, const Summary& summary);

// A classifier's confusion table and worst mistakes, from its review.json.
void add_review(Page& page, const Json& review);

}  // namespace tapeformer
