#pragma once

#include "train/data/data_file.h"
#include "train/data/tokens.h"

namespace tapeformer {

// The ids of a token file: bare, as nanoGPT writes them, or after llm.c's header. Where the format
// does not give their width, this finds it. The file's format and remark then say what it is.
PackedIds open_id_file(DataFile& file, bool keep_open);

}  // namespace tapeformer
