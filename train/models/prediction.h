#pragma once

// A trained model's result for each row of a file. Rows stream through a few thousand at a time,
// and result n always answers row n.

#include "train/models/loading.h"
#include "train/models/model.h"

namespace tapeformer {

enum class Use {
  kPredict,    // Predicting::predict
  kEmbed,      // "embedding": an embedder's own vector, or the mean of the last hidden states
  kTranslate,  // "answer", by beam search
};

class Predictor {
 public:
  struct Options {
    Use use = Use::kPredict;
    int64_t tokens = 256;  // the most in an answer of `predict`
    int64_t beams = 4;     // for `translate`
    // Columns of the input that each result starts with. One that has the name of a field of the
    // result, such as "label", becomes "input_label".
    Names keep;
  };
  // Gets an object for each row. It has "truncated" if the row or its answer did not fit.
  using Write = std::function<void(const OrderedJson& result)>;

  Predictor(const Model& model, Options options);

  // A file or a folder, which is read by the roles that the model was trained with.
  void run(const std::filesystem::path& input, const DataConfig& reading, const Write& write) const;
  // An array of records, each an object or a text.
  void run(OrderedJson records, const Write& write) const;

 private:
  Columns columns(const DataConfig& data) const;
  void run(const RowStream& rows, const Write& write) const;
  std::vector<OrderedJson> results_of(std::span<const Row> rows) const;
  OrderedJson with_kept(const Row& row, const OrderedJson& result) const;
  OrderedJson mean_hidden_state(const Ids& ids) const;

  const Model& model_;
  Options options_;
};

}  // namespace tapeformer
