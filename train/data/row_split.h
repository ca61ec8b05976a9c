#pragma once

// Which rows are held out for validation.

#include <cstdint>
#include <span>
#include <vector>

namespace tapeformer {

// What the split knows of a row. Both are hashes.
struct RowKind {
  size_t stratum;   // such as its class. Each has its share of the validation rows
  size_t identity;  // which its copies share
};

// The indices of the rows, shuffled the same way every time, with each stratum spread evenly.
std::vector<size_t> stratified_order(std::span<const RowKind> rows);

// For each row, whether it is among about `wanted` that are held out. They are the last of each
// stratum in `order`, each with all its copies. None is if the rows repeat too much for that.
std::vector<bool> hold_out_rows(std::span<const RowKind> rows, std::span<const size_t> order,
                                int64_t wanted);

}  // namespace tapeformer
