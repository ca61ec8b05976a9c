#pragma once

// Generating tokens. Sampling, greedy decoding and beam search are one loop, `generate`:
//
//   const std::vector<Prompt> prompts = {{{5, 9, 2}}, {{7}}};
//   const auto answers = generate(model, prompts, {.max_tokens = 20, .ends = {0}});

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "core/random.h"
#include "nn/transformer.h"

namespace tapeformer {

struct SamplingOptions {
  double temperature = 1;  // 0 is greedy
  int64_t top_k = 0;       // keep the k likeliest tokens; 0 keeps all
  double top_p = 1;        // then keep the likeliest that together reach this probability
};

// Draws a token from logits [vocabulary].
int32_t sample_token(std::span<const float> logits, const SamplingOptions& options, Random& random);

// How a published model asks for its beam search, which then works as transformers' does: a beam
// keeps its width as answers end, and what the rules ban is not shared among the other tokens.
struct BeamRules {
  double length_penalty = 1;  // an answer's log-probability is divided by its length to this power
  // Once as many answers have ended as there are beams, the search stops: at once; when no open
  // one would pass the worst of them at its present length; or when none could at any length.
  enum Stop { kAtOnce, kWhenBehind, kWhenHopeless } stop = kWhenBehind;

  bool operator==(const BeamRules&) const = default;
};

// Changes to the logits before each token is chosen, as a published model's generation_config.json
// asks. They work as transformers' logits processors do. By default they change nothing.
struct DecodingRules {
  double repetition_penalty = 1;  // divides the positive logit of a token that the sequence has
  int64_t no_repeat_ngram = 0;    // no run of this many tokens occurs twice
  std::vector<std::vector<int32_t>> banned;  // runs of tokens that are never completed
  std::vector<int32_t> banned_first;         // tokens that do not start an answer
  std::optional<int32_t> forced_second;      // the token after a lone start token
  // None of `ends` comes until the sequence, and the answer within it, have these lengths.
  int64_t min_length = 0, min_answer = 0;
  std::vector<int32_t> ends;
  std::optional<BeamRules> beams;

  // `tokens` are the prompt and then the `written` tokens of the answer so far.
  void apply(std::span<float> logits, std::span<const int32_t> tokens, int64_t written) const;
  bool operator==(const DecodingRules&) const = default;
};

// What a model continues.
struct Prompt {
  std::vector<int32_t> tokens;  // at least one
  std::vector<int32_t> source;  // for an encoder-decoder
  // For GLM: the index of the [MASK] to fill. The last of `tokens` is then the start-of-span token.
  std::optional<int64_t> blank;
  Tensor memory;  // in place of `source`: the encoder's output, [1, length, width]
};

// A batch of sequences that grow, and the model's logits for the next token of each. The rows may
// differ in length, and up to rounding each gets the logits that it would get alone.
//
// Each token is read once, through a KV cache, if the model's blocks allow that. A prefix model
// sees the prompt as its prefix. Past the context, a row's last `context` tokens are read. Their
// positions then change at each step, so every token costs a full forward pass of the batch.
class Generator {
 public:
  // The model, and any hooks, must outlive the generator.
  Generator(const Transformer& model, std::span<const Prompt> prompts,
            const Hooks* hooks = nullptr);
  Generator(const Transformer& model, const Prompt& prompt, const Hooks* hooks = nullptr)
      : Generator(model, std::span(&prompt, 1), hooks) {}

  const Transformer& model() const { return model_; }
  int64_t rows() const { return std::ssize(rows_); }
  // A row's prompt and what was appended to it; and only the latter.
  std::span<const int32_t> tokens(int64_t row = 0) const { return rows_.at(row).prompt.tokens; }
  std::span<const int32_t> answer(int64_t row = 0) const {
    return tokens(row).subspan(rows_[row].answer_start);
  }
  // Whether the model can read the row: it fits the context, or `slide` is set and it is plain
  // text, with no source and no blank.
  bool can_read(int64_t row, bool slide) const;

  // The logits [vocabulary] of the row's next token, under the model's decoding rules. The first
  // call after a change runs the model on all the rows.
  std::span<const float> logits(int64_t row = 0);
  // For a model with BeamRules: the log-probabilities, to which the rules are applied afterwards.
  std::vector<float> log_probabilities(int64_t row = 0);
  void append(int32_t token, int64_t row = 0);
  // Appends more of the prompt, such as a chat's next turn. A new answer starts after it.
  void extend_prompt(std::span<const int32_t> tokens, int64_t row = 0);
  // Keeps these rows, in this order and with any repeats.
  void select_rows(std::span<const int32_t> rows);

 private:
  struct Row {
    Prompt prompt;
    int64_t prefix, answer_start;
    // Token i is in column i + shift of the batch. That is positive for a row that is padded on
    // the left, and negative for one whose first tokens have left the context.
    int64_t shift = 0;
    int32_t slot = 0;  // its row in `cache_` and `logits_`

    int64_t end() const { return std::ssize(prompt.tokens) + shift; }
  };

  void read();
  bool cache_can_go_on() const;
  void start_over();
  Sequences columns_from(int64_t first) const;
  void add_sources(ModelInput& input) const;

  const Transformer& model_;
  const Hooks* hooks_;
  std::vector<Row> rows_;
  std::optional<KvCache> cache_;
  Tensor logits_;                   // [slots, 1, vocabulary]
  Tensor plain_log_probabilities_;  // likewise, before the rules, if those have BeamRules
  bool has_read_all_ = false;
};

// A sequence while it is generated.
struct Draft {
  int64_t prompt = 0;               // the index of its prompt
  std::span<const int32_t> tokens;  // that prompt, and then the answer so far
  std::span<const int32_t> answer;  // only the latter
};

// Changes the logits [vocabulary] of a draft's next token. A logit of -INFINITY bans its token.
using LogitFilter = std::function<void(std::span<float> logits, const Draft& draft)>;

struct GenerationOptions {
  // An answer stops at this length, at an end token, when `stop` says so, or at a full context.
  int64_t max_tokens = 0;
  std::vector<int32_t> ends;
  std::function<bool(const Draft&)> stop;  // asked after each token
  bool slide = false;  // plain text goes on past the context, which then holds its last tokens

  std::vector<LogitFilter> filters;  // applied in order, after the model's decoding rules
  SamplingOptions sampling = {.temperature = 0};
  // To sample, one for each prompt. An answer draws only from its own, so it does not depend on
  // the other prompts.
  std::span<Random> randoms;
  // Over 1, a beam search for the answer with the best log-probability per token, or by the
  // model's BeamRules.
  int64_t beams = 1;

  std::function<void(const Draft&)> on_token;  // after each token, unless this is a beam search
  std::function<void(int64_t done)> on_batch;  // after each batch, with the prompts done so far
};

struct Continuation {
  std::vector<int32_t> ids;  // without the end token
  bool ended = false;        // by an end token or by `stop`, and not at a limit
};

// An answer to each prompt. There may be any number, of any lengths: they run in batches of bounded
// memory, which a row leaves when it stops. With hooks they run one by one, so that no hook sees
// padding.
std::vector<Continuation> generate(const Transformer& model, std::span<const Prompt> prompts,
                                   const GenerationOptions& options, const Hooks* hooks = nullptr);

// The same for the rows of a generator, whose answers may have begun. With one row and one beam,
// the generator then holds the whole sequence, so a chat can go on from its cache.
std::vector<Continuation> generate(Generator& generator, const GenerationOptions& options);

}  // namespace tapeformer
