#pragma once

// An objective. It alone knows which tokens go around a text, what is predicted, and how that is
// scored. Training, evaluation, sampling, inspection and export all ask it.

#include <map>
#include <memory>

#include "nn/generation.h"
#include "train/data/corpus.h"
#include "train/data/dataset.h"
#include "train/data/rows.h"
#include "train/tokenizers/special_tokens.h"

namespace tapeformer {

// A mean that is gathered over batches and ranks.
struct RunningMean {
  double total = 0, count = 0;

  double value() const { return total / std::max(1.0, count); }
  void operator+=(const RunningMean& more) {
    total += more.total;
    count += more.count;
  }
};

// What a model gave for one example, where its task judges more than a mean.
struct RowResult {
  float wanted = 0, given = 0;  // two scores, or the indices of two labels
  float loss = 0;
};

struct Score {
  RunningMean loss;                            // plain cross-entropy in nats, over the targets
  double bytes = 0;                            // of the text that those targets stand for
  std::map<std::string, RunningMean> metrics;  // such as "accuracy"
  std::vector<RowResult> outcomes;             // for each example, or none
};

// For the other metrics, higher is better.
inline bool is_error_rate(const std::string& metric) { return metric == "wer"; }

// One way to fill a blank.
struct Candidate {
  std::string text;
  double probability;
};

// The defaults are those of a model that predicts tokens and continues a text.
class Task : public std::enable_shared_from_this<Task> {
 public:
  using Choose = std::function<int32_t(std::span<const float> logits)>;
  using OnToken = std::function<void(int32_t token)>;

  Task(const Config& config, const Tokenizer& tokenizer);
  virtual ~Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;

  const Tokenizer& tokenizer() const { return tokenizer_; }
  const SpecialTokens& special() const { return special_; }

  // ---- Training and evaluation

  std::unique_ptr<Dataset> dataset(const Split& split, Need need = Need::kFullWindow) const;
  // The sum of the batch's training losses. The caller runs backward from it with a gradient of
  // `batch.weight`, so a task may do part of that backward pass early, to save memory.
  virtual Var loss(const Transformer& model, const Batch& batch) const;
  // For a loss that ties all the rows of a step together: what the others need to know of these,
  // as [rows, ...]. Where a step is cut into batches, each then gets the whole in `batch.joint`.
  virtual Tensor joint_part(const Transformer& /*model*/, const Batch& /*batch*/) const {
    return {};
  }

  // With no examples, the metrics' names and zeros.
  virtual Score score(const Transformer& model, std::span<const Example> examples,
                      const Hooks* hooks = nullptr) const;
  // How many examples `score` must be given at once, or 0 if that changes nothing.
  virtual int64_t scored_together() const { return 0; }
  // Adds the metrics that take all the outcomes, such as a rank correlation.
  virtual void finalize_metrics(Score& /*score*/) const {}
  // The metric, if any, that says how good a model is, and so chooses best.ckpt.
  virtual std::string main_metric(const Score& /*score*/) const { return ""; }
  // What went wrong on the validation data, for the report. Null if there is nothing to show.
  virtual Json error_report(const Score& /*score*/, const Dataset& /*data*/,
                            const Split& /*split*/) const {
    return {};
  }
  // The loss of a model that has learnt nothing from its input, on up to `most` examples.
  virtual double baseline_loss(const Dataset& training, const Dataset& validation,
                               int64_t most = INT64_MAX) const;

  // An example as text, with what is scored between the marks ⟦ and ⟧.
  virtual std::string show(const Example& example) const;

  // ---- Using a trained model

  // A whole text, as the first stack reads it.
  Ids framed(const Ids& text) const;
  // What the model reads in order to continue or answer `text`.
  virtual Prompt prompt(const Ids& text) const;
  // Whether what it writes is an answer that stands apart from the prompt.
  virtual bool answers() const { return false; }

  // If a single stack answers: the Jinja template with which other tools lay out its prompts.
  virtual std::string chat_template() const;
  // The tokens that end what it writes.
  virtual Ids end_tokens() const { return special_.ends; }

  // What `predict` needs of each row, and its result for each. It writes up to `tokens` for one.
  virtual Columns input_columns(const DataConfig& data) const;
  virtual RowStream open_input(const DataFile& file, const DataConfig& data) const;
  virtual std::vector<OrderedJson> predict(const Transformer& model, std::span<const Row> rows,
                                           int64_t tokens) const;

  // What the model reads for one prediction about `text`, and the place where it makes it.
  struct PredictionInput {
    Example example;
    int64_t place = 0;
  };
  virtual PredictionInput prediction_input(const std::string& text) const;

  // Writes up to `count` tokens after `text`.
  virtual void generate(const Transformer& model, const Ids& text, int64_t count,
                        const Choose& choose, const OnToken& on_token,
                        const Hooks* hooks = nullptr) const;
  // Up to `count` candidates for each [MASK] in `text`.
  virtual std::vector<std::vector<Candidate>> fill(const Transformer& model,
                                                   const std::string& text, int64_t count) const;

 protected:
  bool has_two_stacks() const { return config_.model.family == Family::kEncoderDecoder; }
  // Whether each run of targets is a text that starts at its first and ends in an end token.
  virtual bool targets_are_answers() const { return answers() || has_two_stacks(); }
  // The prediction at the last token of a prompt.
  static PredictionInput at_end_of(const Prompt& prompt);

  const Config config_;
  const Tokenizer tokenizer_;
  const SpecialTokens special_;

 private:
  virtual std::unique_ptr<Dataset> examples_of(const Split& split, Need need) const = 0;
};

// Adds "truncated" to a result of `predict`, if its row or its answer did not fit.
inline void mark_if_truncated(OrderedJson& result, bool truncated) {
  if (truncated) result["truncated"] = true;
}

void use_vocabulary_head(Config& config, const Corpus& corpus);

// What is known of an objective before there is a tokenizer.
struct TaskKind {
  std::string name;              // as in objective.kind
  std::vector<Family> families;  // whose attention masks suit it
  std::shared_ptr<const Task> (*make)(const Config&, const Tokenizer&) = nullptr;
  // The special tokens that it needs, in the order that they are added.
  std::function<std::vector<std::string>(const Config&)> tokens;
  OpenSource open = open_running_text;
  HeadMaker head = standard_head;
  int64_t shortest_context = 4;
  bool span_positions = false;  // what model.span_positions must be
  // Fills in what the data decides: data.roles, and the keys of the head, such as model.labels. By
  // default the head is the vocabulary's.
  void (*choose_head)(Config&, const Corpus&) = use_vocabulary_head;
  bool draws_in_epochs = false;  // even where train.epochs is not set
  bool reads_audio = false;      // whether model.mel_bins must be set
};

template <typename Derived>
std::shared_ptr<const Task> construct(const Config& config, const Tokenizer& tokenizer) {
  return std::make_shared<Derived>(config, tokenizer);
}

// That of objective.kind, or else the family's first. Throws an InputError if it does not suit the
// model.
const TaskKind& task_kind(const Config& config);

std::shared_ptr<const Task> make_task(const Config& config, const Tokenizer& tokenizer);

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
