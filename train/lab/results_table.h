// A study's results as a file for a paper: a row for each arm, with means and deviations over
// seeds.
#pragma once

#include "train/lab/study.h"

namespace tapeformer {

// For programs, each figure has a column of its own, and all its digits.
Table results_table(const Study& study, bool for_programs);

// Throws an InputError unless the file ends in .csv, .md or .tex, and is new or an earlier table.
void check_table_file(const std::filesystem::path& file);

// In the format that the file's name ends in.
void save_table(const Study& study, const std::filesystem::path& file);

}  // namespace tapeformer
