#pragma once

#include "train/models/stored_model.h"
#include "train/tasks/task.h"
#include "train/tasks/transcriber.h"

namespace tapeformer {

// A model with its weights, used from text. Its task lays out each prompt as it laid out its
// examples, and refuses what it did not teach. Without a tokenizer, it works from ids only.
class TextModel {
 public:
  explicit TextModel(ModelSource source);
  explicit TextModel(const StoredModel& stored) : TextModel(stored.source()) {}
  // A new one, with no tokenizer. model.vocab_size must be set.
  static TextModel untrained(const Config& config);

  const Config& config() const { return source_.config; }
  Transformer& transformer() const { return *model_; }
  DType precision() const { return precision_; }
  const Task& task() const;  // throws an InputError if there is no tokenizer
  // Throws an InputError if it is a published model whose head we lack.
  void check_has_head() const { tapeformer::check_has_head(source_); }

  // For saving or exporting it, with its weights as they are now.
  ModelSource as_source() const;

  // The ids that the model reads for a text, with any start and end tokens; and the way back.
  Ids encode(const std::string& text) const;
  std::string decode(const Ids& ids) const;
  // Like `encode`, but an empty text gives the token that usually comes before one.
  Ids sequence_of(const std::string& text) const;
  // One sequence as the model's input. A second stack reads `decoder_ids`, or else its start token.
  Example example(const Ids& ids, const std::optional<Ids>& decoder_ids = {}) const;

  struct Sampling {
    int64_t tokens = 0;  // the most to write
    SamplingOptions options;
    uint64_t seed = 1;
    const Hooks* hooks = nullptr;
  };
  // Writes what follows the prompt, in pieces of whole characters.
  void sample(const std::string& prompt, const Sampling& sampling,
              const std::function<void(const std::string&)>& write) const;
  // The same from ids, which are read as they are.
  void sample_ids(const Ids& prompt, const Sampling& sampling, const Task::OnToken& write) const;

  // For each [MASK]: the likeliest `count` tokens or, from a model of spans, the greedy span.
  std::vector<std::vector<Candidate>> fill(const std::string& prompt, int64_t count) const;

  // Gives `write` each utterance of a recording in turn.
  void transcribe(const std::filesystem::path& file, const TranscriberOptions& options,
                  const std::function<void(const Utterance&)>& write) const;

 private:
  void check_ids(const Ids& ids) const;

  ModelSource source_;
  std::shared_ptr<const Task> task_;
  std::shared_ptr<Transformer> model_;
  DType precision_;
};

}  // namespace tapeformer
