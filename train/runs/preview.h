#pragma once

#include "train/config/config.h"
#include "train/io/json.h"

namespace tapeformer {

// What a run would train on, worked out by the steps that start a run. It reads no weights.
//   columns                 the role of each, or null
//   rows, validation_rows   counts. For running text, those of its windows
//   labels                  the rows of each class, or the words of each tag, in both splits
//   context                 model.context
//   examples                up to `examples` texts as the model reads them, with what is scored
//                           between the marks ⟦ and ⟧
// It also has all the fields of data_size.
OrderedJson preview_run(const Request& request, int64_t examples);

// The same for a person to read.
std::string format_preview(const OrderedJson& preview);

}  // namespace tapeformer
