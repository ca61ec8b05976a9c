#pragma once

// Opens what the commands call MODEL: a run folder (its best.ckpt, else its last.ckpt), a
// checkpoint, a Hugging Face folder, or hf:ORG/NAME, which is downloaded.

#include <memory>

#include "train/formats/stored_model.h"
#include "train/tasks/kinds.h"

namespace tapeformer {

// Reads the config and the tokenizer. The stored train.device, train.threads and train.precision
// belong to the machine that trained the model, and are dropped. `overrides` may set those three,
// init_ignore, and how data is read.
StoredModel open_model(const std::filesystem::path& path,
                       const std::vector<std::string>& overrides = {});
// The same, but it refuses a head that we lack, before any weights are downloaded.
StoredModel open_for_answers(const std::filesystem::path& path,
                             const std::vector<std::string>& overrides = {});
// The model of `config.init_from`, opened under its `init_ignore`. A head that we lack is dropped.
StoredModel open_to_fine_tune(const Config& config);
// The model at `path`, which is the value of objective.KEY. Its errors name that key.
StoredModel open_model_of_key(const Config& config, const std::string& key,
                              const std::filesystem::path& path);

// Whether `path` is a model, as opposed to a config.
bool is_model(const std::filesystem::path& path);

// Throws an InputError if it is a published model whose head we lack, such as one for question
// answering. Call it before giving the model's answers. Its hidden states are right all the same.
void check_has_head(const StoredModel& source);

// Throws an InputError if the model has no tokenizer.
std::shared_ptr<const Task> task_of(const StoredModel& source);

// Reads the weights onto the device in use. None of them is frozen.
std::unique_ptr<Transformer> load_transformer(const StoredModel& source);

// Writes `model`, with what `source` says of it, as a checkpoint that no run can resume from.
void save_model(const std::filesystem::path& file, const StoredModel& source,
                const Transformer& model);

}  // namespace tapeformer
