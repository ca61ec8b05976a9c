#pragma once

#include "train/io/json.h"
#include "train/lab/plot/page.h"

namespace tapeformer {

// A classifier's confusion table and worst mistakes, from its review.json.
void add_review(Page& page, const Json& review);

}  // namespace tapeformer
