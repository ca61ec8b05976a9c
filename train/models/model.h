#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "nn/generation.h"
#include "nn/transformer.h"
#include "train/data/example.h"
#include "train/models/compute.h"

namespace tapeformer {

class Task;
struct Candidate;
struct StoredModel;
struct TranscriberOptions;
struct Utterance;

// A transformer with its weights, its tokenizer and its objective. Copies share them. Without a
// tokenizer it works from ids only.
//
// It holds its own device, threads and precision, and applies them for the length of each call. To
// call its transformer in the same way, keep a `UseCompute in_use(model.compute())` in scope.
class Model {
 public:
  // A new one, which works from ids. `config.vocab_size` must be set.
  explicit Model(const ModelConfig& config, uint64_t seed = 1);
  // From a run folder, a checkpoint or a Hugging Face folder. `settings` are those that the
  // commands take beside a model, such as "train.threads=1".
  static Model load(const std::filesystem::path& path,
                    const std::vector<std::string>& settings = {});
  // Writes a checkpoint, which every command takes as MODEL. It replaces only another checkpoint.
  void save(const std::filesystem::path& file) const;

  Transformer& transformer() const { return *transformer_; }
  const Compute& compute() const { return compute_; }

  // The ids that the model reads for a text, with any start and end tokens; and the way back.
  std::vector<int32_t> encode(const std::string& text) const;
  std::string decode(const std::vector<int32_t>& ids) const;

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
  void sample_ids(const std::vector<int32_t>& prompt, const Sampling& sampling,
                  const std::function<void(int32_t)>& write) const;
  // Both again, for many prompts in batches. `write` also gets the index of the prompt. Up to
  // rounding, each gets what it gets alone with this seed.
  void sample(std::span<const std::string> prompts, const Sampling& sampling,
              const std::function<void(int64_t, const std::string&)>& write) const;
  void sample_ids(std::span<const std::vector<int32_t>> prompts, const Sampling& sampling,
                  const std::function<void(int64_t, int32_t)>& write) const;

  // ---- For the commands and the Python package. The rest uses types of private headers.

  explicit Model(StoredModel stored);
  // A new one, with no tokenizer. model.vocab_size must be set.
  explicit Model(const Config& config);

  // What was stored with it. Its weights cannot be read from there again.
  const StoredModel& stored() const { return *stored_; }
  // The same with its weights as they are now, for saving or exporting it.
  StoredModel snapshot() const;
  const Config& config() const;
  const Task& task() const;  // throws an InputError if there is no tokenizer

  // Like `encode`, but an empty text gives the token that usually comes before one.
  std::vector<int32_t> sequence_of(const std::string& text) const;
  // One sequence as the model's input. A second stack reads `decoder_ids`, or else its start token.
  Example example(const std::vector<int32_t>& ids,
                  const std::optional<std::vector<int32_t>>& decoder_ids = {}) const;

  // For each [MASK]: the likeliest `count` tokens or, from a model of spans, the greedy span.
  std::vector<std::vector<Candidate>> fill(const std::string& prompt, int64_t count) const;
  // Gives `write` each utterance of a recording in turn.
  void transcribe(const std::filesystem::path& file, const TranscriberOptions& options,
                  const std::function<void(const Utterance&)>& write) const;

 private:
  void check_ids(const std::vector<int32_t>& ids) const;

  Compute compute_;
  std::shared_ptr<const StoredModel> stored_;
  std::shared_ptr<const Task> task_;
  std::shared_ptr<Transformer> transformer_;
};

}  // namespace tapeformer
