#pragma once

// Choosing and making the objective of a config.

#include <mutex>
#include <set>

#include "train/data/corpus.h"
#include "train/data/rows.h"
#include "train/tasks/task.h"
#include "train/tokenizers/special_tokens.h"

namespace tapeformer {

// From Task::stop_run.
struct StopRequest {
  std::string reason;
  int64_t steps_in_a_row = 1;
};

// What a task is made from.
struct TaskSetup {
  // What a task shares with its base.
  struct Shared {
    OwnKeys keys;  // all those under `objective`, but for `kind`
    std::mutex mutex;
    std::set<std::string> keys_read;
    bool is_in_a_run = false;
    bool is_scored_often = false;     // then an evaluation leaves out Predicting::add_slow_metrics
    std::optional<StopRequest> stop;  // the trainer clears it before each step
    // See engine/initial_model.h. The others are by their keys.
    std::shared_ptr<const Transformer> initial;
    std::optional<uint32_t> initial_checksum;
    std::map<std::string, std::shared_ptr<const Transformer>> models;
    std::map<std::string, uint32_t> model_checksums;
  };

  const TaskKind* kind;
  Config config;
  Tokenizer tokenizer;
  SpecialTokens special;
  std::shared_ptr<Shared> shared;
};

// How a trained model answers `predict` and `fill`.
class Predicting {
 public:
  virtual ~Predicting() = default;

  // What `predict` needs of each row, and its result for each. It writes up to `tokens` for one.
  virtual Columns input_columns(const DataConfig& data) const = 0;
  virtual RowStream open_input(const DataFile& file, const DataConfig& data) const = 0;
  virtual std::vector<OrderedJson> predict(const Transformer& model, std::span<const Row> rows,
                                           int64_t tokens) const = 0;
  // Up to `count` candidates for each [MASK] in `text`.
  virtual std::vector<std::vector<Candidate>> fill(const Transformer& model,
                                                   const std::string& text,
                                                   int64_t count) const = 0;
  // Its mistakes on the validation data, for the report. Null if there is nothing to show.
  virtual Json error_report(const Score& /*score*/, const Dataset& /*data*/,
                            const Split& /*split*/) const {
    return {};
  }
  // Adds the metrics that need all of `data` at once, such as how each query ranks the passages.
  virtual void score_together(const Transformer& /*model*/, const Dataset& /*data*/,
                              Score& /*score*/) const {}
  // Adds those that cost many passes over `data`. A run asks once, for its summary, and says how
  // many more examples it can afford to read.
  virtual void add_slow_metrics(const Transformer& /*model*/, const Dataset& /*data*/,
                                std::optional<int64_t> /*affordable*/, Means& /*metrics*/) const {}

  // Before step 1: fits a new head to the training data, with the rest of the model as it is.
  virtual void fit_head(const Transformer& /*model*/, const Dataset& /*training*/) const {}
  // After the last step: moves the head's thresholds to where they serve the validation data best.
  // It is called only if `has_thresholds`.
  virtual bool has_thresholds() const { return false; }
  virtual void choose_thresholds(const Transformer& /*model*/,
                                 const Dataset& /*validation*/) const {}
};

// Adds "truncated" to a result of `predict`, if its row or its answer did not fit.
inline void mark_if_truncated(OrderedJson& result, bool truncated) {
  if (truncated) result["truncated"] = true;
}

// The same where the answer has used up the `tokens` of Predicting::predict, and where that is the
// only cause, kOutOfTokens is added. The Predictor takes it out again, to name the right limit.
constexpr const char* kOutOfTokens = "out_of_tokens";
inline void mark_if_truncated(OrderedJson& result, bool by_model, bool by_tokens) {
  mark_if_truncated(result, by_model || by_tokens);
  if (by_tokens && !by_model) result[kOutOfTokens] = true;
}

// What the default chat template puts around the messages, which a new tokenizer must know too.
constexpr const char* kChatLayoutText = "### user assistant system\n";

// The default of TaskKind::choose_head.
void use_vocabulary_head(Request& config, const Corpus& corpus);

// The newest that was registered under this name, or null.
const TaskKind* find_task_kind(const std::string& name);

// That of objective.kind, or else the family's first. A stored model whose objective this program
// lacks gets its base. Throws an InputError if it does not suit the model.
const TaskKind& task_kind(const Config& config);

// Sets objective.base, if the data decides it; see TaskKind::takes_chats.
void choose_base(Config& config);

// The values under `objective`, as Task::key gives them.
OwnKeys objective_keys(const Config& config, const TaskKind& kind);

std::shared_ptr<const Task> make_task(const Config& config, const Tokenizer& tokenizer);

// The name under which a program without the config's objective can use its models: that of the
// objective's base, if it has one.
std::string built_in_name(const Config& config);

// Throws an InputError if a key under `objective` is off its default, and neither the task nor its
// base reads it, even in the loss of `batch`. A task with no base may ignore any, since one config
// can serve several of those.
void refuse_unread_keys(const Task& task, const Transformer& model, const Batch& batch);
// The names of such keys, by what has been read so far.
std::vector<std::string> unread_keys(const Task& task);

// The data, opened as the config's objective reads it.
Split open_data(const Paths& paths, const Config& config);
Corpus read_corpus(const Config& config);
// Whether it is made of rows, as opposed to running text.
bool has_rows(const Corpus& corpus);

// The tokenizer that data.tokenizer names, with room left for the objective's special tokens.
Tokenizer plain_tokenizer(const Config& config, const Corpus& corpus);
// `tokenizer`, or that one, with those tokens.
Tokenizer with_tokens_for(const Config& config, const Tokenizer& tokenizer);
Tokenizer make_tokenizer(const Config& config, const Corpus& corpus);

}  // namespace tapeformer
