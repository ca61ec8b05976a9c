#pragma once

#include "train/formats/known_keys.h"
#include "train/formats/number_formats.h"
#include "train/formats/stored_model.h"

namespace tapeformer {

struct ArchitectureMatch;

// Reads all but the weights. Rows of the embedding that only pad it past the tokenizer are left
// out. `vouched` is the user's init_ignore.
StoredModel open_hugging_face(const std::filesystem::path& folder, const NamePatterns& vouched = {},
                              const std::filesystem::path& adapter_folder = {});

// What that finds in the JSON files alone. It refuses all that they rule out, so call it before the
// weights are downloaded.
StoredModel preview_hugging_face(const std::filesystem::path& folder, const NamePatterns& vouched,
                                 const std::filesystem::path& adapter_folder = {});

// If `source` is a published model with a head that we cannot compute, and has not been trained
// since: the name of its class, such as "BertForQuestionAnswering". Otherwise nothing.
std::string missing_head(const StoredModel& source);
// Before another head is trained. It says so.
void drop_missing_head(StoredModel& source);

// How a classifier that transformers makes of this published encoder pools. Nothing for any other.
std::optional<Pooling> declared_pooling(const ModelMetadata& metadata);

// `model` has the config `match.native`. The folder exists, and is empty.
void write_hugging_face(const std::filesystem::path& folder, const ArchitectureMatch& match,
                        const Transformer& model, const StoredModel& source,
                        std::optional<NumberFormat> format);

// For a model that is given another head. Fills those of its parameters that the metadata holds
// as unused tensors, such as BERT's pooler, and returns their names. The rest belong to the old
// head, and are dropped.
std::vector<std::string> take_unused_tensors(ModelMetadata& metadata, const Transformer& model);

}  // namespace tapeformer
