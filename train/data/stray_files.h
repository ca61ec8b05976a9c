#pragma once

// Real folders hold more than their data: a picture among notes, or a README beside tables.

#include "train/config/config.h"

namespace tapeformer {

// Removes from the files of `folder` those that are not data, and returns them. Throws an
// InputError if most are in formats that are not read, as the user then meant those.
Paths take_stray_files(const std::filesystem::path& folder, Paths& files, const DataConfig& config,
                       bool for_running_text);

}  // namespace tapeformer
