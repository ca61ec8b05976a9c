#pragma once

#include <memory>

#include "train/formats/model_source.h"
#include "train/tasks/task.h"

namespace tapeformer {

// Throws an InputError if there is none.
const Tokenizer& tokenizer_of(const ModelSource& source);

// Throws an InputError if it is a published model whose head we lack, such as one for question
// answering. Call it before giving the model's answers. Its hidden states are right all the same.
void check_has_head(const ModelSource& source);

// Applies train.threads and reads the weights. None of them is frozen.
std::unique_ptr<Transformer> load_model(const ModelSource& source);

// Writes `model`, with what `source` says of it, as a checkpoint that no run can resume from.
void save_model(const std::filesystem::path& file, const ModelSource& source,
                const Transformer& model);

// What the commands call MODEL: a run folder (its best.ckpt, else its last.ckpt), a checkpoint, a
// Hugging Face folder, or hf:ORG/NAME, which is downloaded.
// Opening it reads the config and the tokenizer, and notes which file that was. The weights wait
// until they are asked for.
class StoredModel {
 public:
  // The stored train.device, train.threads and train.precision belong to the machine that trained
  // the model, and are dropped. `overrides` may set those three, init_ignore, and how data is read.
  explicit StoredModel(const std::filesystem::path& path,
                       const std::vector<std::string>& overrides = {});

  // The same for a command that wants its answers, and so refuses a head that we lack before any
  // weights are downloaded.
  static StoredModel for_answers(const std::filesystem::path& path,
                                 const std::vector<std::string>& overrides = {});
  // The model of `config.init_from`, opened under its `init_ignore`. A head that we lack is
  // dropped.
  static StoredModel to_fine_tune(const Config& config);

  // Whether `path` is one, as opposed to a config.
  static bool is_at(const std::filesystem::path& path);

  const ModelSource& source() const { return source_; }
  const Config& config() const { return source_.config; }
  uint32_t data_fingerprint() const { return source_.data_fingerprint; }
  // Of the files that a command is given: UTF-8 unless overridden, whatever the training text was.
  std::string input_encoding() const {
    return config().origins.contains("data.encoding") ? config().data.encoding
                                                      : DataConfig().encoding;
  }
  bool has_tokenizer() const { return source_.tokenizer.has_value(); }
  // These throw an InputError if the model has none.
  const Tokenizer& tokenizer() const { return tokenizer_of(source_); }
  std::shared_ptr<const Task> task() const { return make_task(config(), tokenizer()); }

  // model.context is all that it can read. It may have been fine-tuned on shorter windows.
  int64_t training_context() const {
    return source_.training_context > 0 ? source_.training_context : config().model.context;
  }

  std::unique_ptr<Transformer> load() const { return load_model(source_); }

 private:
  explicit StoredModel(ModelSource&& source) : source_(std::move(source)) {}

  ModelSource source_;
};

}  // namespace tapeformer
