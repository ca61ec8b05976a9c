#pragma once

// An objective: which examples a model trains on, their loss, and how the model is scored. Derive
// from Task, override what differs from a built-in base, and call register_task.
// docs/extending.md has examples.

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "nn/own_keys.h"
#include "train/data/dataset.h"
#include "train/tasks/loss.h"
#include "train/tasks/prompting.h"

namespace tapeformer {

// These are the library's own. An objective of yours only passes them on.
struct Config;
struct Corpus;
struct DataConfig;
struct Request;
struct SpecialTokens;
struct Split;  // the training data, the validation data, or a file to score
struct TaskKind;
struct TaskSetup;
class Predicting;
class Source;
class Tokenizer;

// One update, before it is cut into ranks and micro-batches.
struct Step {
  int64_t number = 0;  // from 1. It is 0 for a batch of an evaluation
  std::vector<Example> examples;
  bool is_split = false;  // whether they take several micro-batches or ranks
  // Calls a function on each micro-batch, on the rank that will train on it, and joins the results:
  // from f32 [rows of the micro-batch, ...] to [all the rows, ...]. Every rank must call it.
  std::function<Tensor(const std::function<Tensor(const Batch&)>&)> gather;
  std::map<std::string, Tensor> values;  // what Task::prepare_step leaves for Task::loss

  // It depends on the seed and the step alone, so a run resumes exactly. Fork it for each purpose.
  // Every evaluation has the same one.
  Random random{0};
  Means metrics;  // what prepare_step adds is logged with the metrics of the loss
  // What to log as the loss, where the one that the step descends has only the right gradient, as
  // in a policy gradient. That one is then logged as surrogate_loss.
  std::optional<double> logged_loss;

  // Shares `count` items of work among the ranks, each of which must call it, and so only
  // prepare_step may. work(first, end) gives `each` numbers for each of some items, and the result
  // has those of all.
  using Work = std::function<std::vector<float>(int64_t first, int64_t end)>;
  std::vector<float> share(int64_t count, int64_t each, const Work& work) const;

  // The trainer sets these.
  int rank = 0, ranks = 1;
  std::function<void(std::span<float>)> sum_over_ranks;
  bool can_be_cut_short = false;  // by Ctrl-C, which one of several ranks may not act on alone
};

struct AnswerOptions {
  int64_t count = 1;  // for each prompt
  int64_t max_tokens = 256;
  SamplingOptions sampling;
};

// What the run's model wrote after a prompt.
struct Answer {
  Example example;     // the prompt and the answer, with only the answer scored
  Ids ids;             // with the end token, if it has one
  std::string text;    // without special tokens
  bool ended = false;  // by an end token, and not at a limit
};

// The metric that a log and a report lead with, if there is one of this name.
constexpr const char* kRewardMetric = "reward";

// What a model gave for one example, where its task judges more than a mean.
struct RowResult {
  float wanted = 0, given = 0;  // two scores, or the indices of two labels
  float loss = 0;
};

// The result of an evaluation, or of one of its batches.
struct Score {
  RunningMean loss;                 // val_loss. For tokens, plain cross-entropy in nats
  double bytes = 0;                 // of the text that the targets stand for
  Means metrics;                    // such as "accuracy", which is logged as val_accuracy
  std::vector<RowResult> outcomes;  // for each example, or none
  // The metric, if any, whose highest value chooses best.ckpt. Otherwise the lowest loss does.
  std::string main_metric;
  // The objective that defines `loss`, if that is another. Only losses of one objective compare.
  std::string loss_of;
  int64_t examples = 0;  // how many were scored, which the evaluation fills in
};

// For the other metrics, higher is better.
inline bool is_error_rate(const std::string& metric) { return metric == "wer"; }

// Each method does by default what the base's does. A task is made for each use of a model, even
// only to write with it, so a constructor should leave slow work until it is needed.
class Task : public std::enable_shared_from_this<Task> {
 public:
  explicit Task(const TaskSetup& setup);
  virtual ~Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;

  // ---- Examples

  // Those of examples_of, unless the program has brought its own.
  std::unique_ptr<Dataset> dataset(const Split& split, Need need = Need::kFullWindow) const;
  // An example as text, for `preview`, with what is scored between the marks ⟦ and ⟧.
  virtual std::string show(const Example& example) const;

  // ---- The loss. A step descends the sum of its micro-batches' losses, over the divisor.

  // Sees the whole step first, with no tape. It may change the examples, or leave values for
  // `loss`.
  virtual void prepare_step(const Transformer& model, Step& step) const;
  // For tokens it is the count of targets. A loss for each row needs the count of rows.
  virtual double divisor(std::span<const Example> examples) const;
  // The summed loss of one micro-batch.
  virtual Loss loss(const Transformer& model, const Batch& batch) const;

  // ---- Metrics

  // Scores one batch, with no tape. By default it is the base's score, and if you have changed the
  // loss, yours is added as the metric "objective", with its own metrics.
  virtual Score score(const Transformer& model, const Batch& batch) const;
  // Once the batches are added up: sets the main metric, and any that takes all the outcomes.
  virtual void finalize_metrics(Score& score) const;
  // The loss of a model that has learnt nothing, on the validation examples that gave `score`. A
  // run is judged against it. The base's serves only where `score` has the base's loss.
  virtual std::optional<double> baseline_loss(const Dataset& training, const Dataset& validation,
                                              const Score& score) const;

  // ---- Using a trained model

  virtual const Prompting& prompting() const { return base().prompting(); }
  virtual const Predicting& predicting() const { return base().predicting(); }

  // ---- What it was made from

  const ModelConfig& model_config() const;
  const std::string& base_name() const;
  // The most tokens in an example. It is model.context, unless the model was fine-tuned on fewer.
  int64_t example_length() const;
  // The value of objective.NAME, which is one of your keys or a built-in one, such as "z_loss". T
  // is as for OwnKeys::get. A key that is set, and that nothing reads, is refused.
  template <typename T>
  const T& key(const std::string& name) const {
    return keys_with(name).get<T>(name);
  }
  // The value of a text key, which is refused unless it is one of these.
  const std::string& choice(const std::string& name, const std::vector<std::string>& choices) const;
  // Refuses objective.NAME, and says where it was set, unless it is valid. `rule` follows its name,
  // as in "must be above 0".
  void require(const std::string& name, bool is_valid, const std::string& rule) const;
  // objective.label_smoothing and objective.z_loss.
  LossOptions loss_options() const;
  // With no start or end token.
  Ids encode(const std::string& text) const;
  // A whole text, as the first stack reads it: with any start and end tokens.
  Ids framed(const Ids& text) const;
  // A prompt, which may be a list of messages, and its answer. They are laid out as the base `chat`
  // or `pairs` does, with only the answer and its end token scored.
  Example answer(const Field& prompt, const Field& text) const;
  // The same after the whole prompt of a row; see TaskKind::prompt. If the row has none, `text`
  // must be a conversation, whose last answer is scored.
  Example answer(const RowFields& row, const Field& text) const;
  // Only that prompt, for `sample`, with no target. It keeps the row in Example::fields.
  Example question(const RowFields& row) const;

  // ---- During a step

  // Has the model answer each prompt options.count times, with no tape, dropout or hooks. Those of
  // one prompt are neighbours in the result. A prompt is a `question`, or an example whose last
  // answer is to be written anew. Its random numbers depend only on its tokens and on step.random.
  // The ranks share the work, so in `loss`, give it a Step of your own that has only `random`.
  std::vector<Answer> sample(const Transformer& model, const Step& step,
                             std::span<const Example> prompts, const AnswerOptions& options) const;
  // Ends the run after this step, once it has been called in so many steps in a row. The run is
  // scored and saved, and gives the reason. If every step called it, the run counts as abandoned.
  // An evaluation's calls do nothing.
  void stop_run(const std::string& reason, int64_t steps_in_a_row = 1) const;
  // Whether the task is a run's, and does not only score or use a trained model.
  bool is_in_a_run() const;

  const TaskSetup& setup() const { return *setup_; }
  const Tokenizer& tokenizer() const;
  const SpecialTokens& special() const;

 protected:
  const Task& base() const;

  // Makes a split's examples, usually with one of the next two.
  virtual std::unique_ptr<Dataset> examples_of(const Split& split, Need need) const;
  // From running text.
  std::unique_ptr<Dataset> windows_of(const Split& split, Need need, Windows windows) const;
  // From rows with TaskKind::columns. `example` may skip one by returning nothing. A row with a
  // sequence that passes model.context is left out.
  std::unique_ptr<Dataset> rows_of(
      const Split& split,
      const std::function<std::optional<Example>(const RowFields&)>& example) const;

  // For `score`: plain cross-entropy and accuracy, and from the same logits `own`, if given.
  Score score_tokens(const Transformer& model, const Batch& batch, const TokenLoss& own = {}) const;
  // For `score`: this task's own loss and its metrics, as if the batch were a step.
  Score score_own_loss(const Transformer& model, const Batch& batch) const;

 private:
  const OwnKeys& keys_with(const std::string& name) const;

  std::shared_ptr<const TaskSetup> setup_;
  std::shared_ptr<const Task> base_;
};

// What is known of an objective before there is a tokenizer.
struct TaskKind {
  // As in objective.kind: lower-case letters, digits and _.
  std::string name;
  // A built-in objective, which gives the head, the special tokens, the prompts and all that is not
  // overridden. A program that lacks your objective uses your models as the base's.
  std::string base;
  std::vector<OwnKey> keys;          // each becomes objective.NAME
  std::vector<std::string> columns;  // with these, the data is rows that have them
  std::function<std::shared_ptr<const Task>(const TaskSetup&)> make;  // such as construct<Mine>
  // Change it when the code changes. A run or a sweep then refuses to go on with the other version.
  std::string version;
  // Called each time that a run or an evaluation is about to read its data.
  std::function<void(const Config&)> before_reading;
  // Whether rows also have a prompt, in any columns that `chat` reads one from, with its system
  // message and tools. Task::answer and Task::question lay it out. Rows with one prompt are never
  // on both sides of the validation split.
  enum PromptColumns { kNoPrompt, kOptionalPrompt, kPrompt } prompt = kNoPrompt;
  bool keeps_other_columns = false;  // whether a row has all the rest too, where they have values
  bool takes_chats = false;          // whether the base is `chat` instead, if the data holds chats
  // One of `keys`, which names a model. A new model takes that one's tokenizer.
  std::string tokenizer_key;

  // The rest comes from the base, so only an objective that has none sets it.
  std::vector<Family> families;  // whose attention masks suit it
  // The special tokens that it needs, in the order that they are added.
  std::function<std::vector<std::string>(const Config&)> tokens;
  // Reads the data. By default it is running text.
  std::function<std::shared_ptr<Source>(const std::vector<std::filesystem::path>& paths,
                                        const std::vector<std::filesystem::path>& files,
                                        const DataConfig& config)>
      open;
  HeadMaker head = standard_head;
  int64_t shortest_context = 4;
  bool span_positions = false;  // what model.span_positions must be
  // Fills in what the data decides: data.roles, and the keys of the head, such as model.labels. By
  // default the head is the vocabulary's.
  void (*choose_head)(Request&, const Corpus&) = nullptr;
  bool draws_in_epochs = false;        // even where train.epochs is not set
  InputKind input = InputKind::kText;  // what its model must read
  int64_t scored_together = 0;  // the size of an evaluation's batches, if that changes its score

  bool has_columns() const { return !columns.empty() || prompt != kNoPrompt; }
};

template <typename Derived>
std::shared_ptr<const Task> construct(const TaskSetup& setup) {
  return std::make_shared<Derived>(setup);
}

// Lets objective.kind choose it, in every command of this program:
//   register_task({.name = "mine", .base = "chat", .make = construct<Mine>});
// Registering a name again replaces it. Of the built-in ones, those with a base can be replaced.
void register_task(TaskKind kind);

}  // namespace tapeformer
