#pragma once

// Which rows are held out for validation.

#include <cstdint>
#include <span>
#include <vector>

namespace tapeformer {

// What the split knows of a row.
struct RowKind {
  size_t stratum;          // a hash of, say, its class. Each has its share of the validation rows
  size_t identity;         // a hash that its copies share
  uint32_t checksum = 0;   // a shorter one, which is the same in every build, to be stored
  bool is_learnt = false;  // already, by the model that the run starts from
};

// The indices of the rows, shuffled the same way every time, with each stratum spread evenly.
std::vector<size_t> stratified_order(std::span<const RowKind> rows);

// For each row, whether it is among about `wanted` that are held out. They are the last of each
// stratum in `order`, each with all its copies. None is if the rows repeat too much for that,
// or are all learnt already.
std::vector<bool> hold_out_rows(std::span<const RowKind> rows, std::span<const size_t> order,
                                int64_t wanted);

}  // namespace tapeformer
