#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace tapeformer {

struct Clip;

using Ids = std::vector<int32_t>;

// One value of a row of data.
struct Field {
  std::string text;      // for a cell of CSV or TSV, just as it was typed
  bool is_json = false;  // whether the text is the JSON of a number, a bool, a list or an object
  // Of a number or a bool (1 or 0). A cell has it if its whole column holds numbers, or bools.
  std::optional<double> number;
};
using RowFields = std::map<std::string, Field>;  // by column

// One sequence for the model, and what it should predict. To predict the next token of "a b c",
// `tokens` are the ids of "a b" and `targets` those of "b c".
struct Example {  // NOLINT(misc-no-recursion): it holds other examples
  Ids tokens;
  Ids targets;                    // one for each token; kNoTarget where nothing is scored
  Ids source;                     // what an encoder-decoder's encoder reads
  int32_t prefix = 0;             // in a prefix LM, how many leading tokens all see each other
  Ids positions, span_positions;  // GLM's two position ids for each token, or empty
  Ids types;                      // BERT's segment id for each token, or empty
  // Whatever else its objective needs, by name, as in {"reward", {0.5}}.
  std::map<std::string, std::vector<double>> values;
  // The other sequences of its row, such as a rejected answer. A row stays whole: they share its
  // micro-batch and its rank.
  std::vector<Example> others;
  bool truncated = false;                   // some of its row's text did not fit the context
  int64_t row = -1;                         // of the data, if it was made from one
  std::shared_ptr<Clip> clip;               // what an encoder of speech reads, in place of `source`
  std::shared_ptr<const RowFields> fields;  // its row, if its objective has kept that

  // The first of the values of this name.
  double value(const std::string& name) const { return values.at(name).at(0); }
};

}  // namespace tapeformer
