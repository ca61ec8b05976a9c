#pragma once

#include "autograd/tape.h"
#include "nn/generation.h"
#include "train/models/stored_model.h"
#include "train/tokenizers/special_tokens.h"

namespace tapeformer {

// A trained model, used from text. It lays each prompt out as its objective laid out its examples.
// What the objective did not teach is refused, with the command to use instead.
class TextModel {
 public:
  explicit TextModel(const StoredModel& stored);

  // Writes the prompt and up to `tokens` more, in pieces of whole characters.
  void sample(const std::string& prompt, int64_t tokens, const SamplingOptions& options,
              Random random, const std::function<void(const std::string&)>& write) const;

  struct Candidate {
    std::string text;
    double probability;
  };
  // For each [MASK]: the likeliest `count` tokens or, from a model of spans, the greedy span.
  std::vector<std::vector<Candidate>> fill(const std::string& prompt, int64_t count) const;

  // One line for each line. Notes those that had to be cropped.
  std::vector<std::string> translate(const std::vector<std::string>& lines, int64_t beams) const;

  // [lines, width]: the mean of each line's last hidden states; zeros for an empty line.
  Tensor embed(const std::vector<std::string>& lines) const;

 private:
  struct Span {
    Ids ids;
    double probability = 1;
  };
  using Choose = std::function<int32_t(std::span<const float>)>;

  Ids encode_line(const std::vector<std::string>& lines, size_t index, int64_t room) const;
  Prompt pair_prompt(Ids source) const;
  // Continues `prompt` for up to `most` tokens, or until a special token that ends it.
  Span write_span(Prompt prompt, int64_t least, int64_t most, const Choose& choose,
                  const std::function<void(int32_t)>& on_token = {}) const;
  // The prompt for the next blank of `text`, given the spans of the blanks before it.
  Prompt blank_prompt(const std::vector<Ids>& pieces, const std::vector<Ids>& spans) const;

  Config config_;
  ObjectiveKind kind_;
  Tokenizer tokenizer_;
  SpecialTokens special_;
  std::unique_ptr<Transformer> model_;
  Precision precision_;
};

// What a model reads for `text` as one sequence. Where the text is empty, a token that starts one.
Ids prompt_ids(const Tokenizer& tokenizer, const std::string& text);
// The same for an encoder, with its mask token for each [MASK].
Ids masked_prompt_ids(const Tokenizer& tokenizer, const std::string& text);

}  // namespace tapeformer
