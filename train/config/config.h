#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/device.h"
#include "nn/config.h"
#include "optim/optimizer.h"
#include "optim/schedule.h"
#include "train/config/config_value.h"

namespace tapeformer {

enum class BpePattern;

using Paths = std::vector<std::filesystem::path>;

// The columns that fill each role of a row, as in {"text": ["subject", "body"], "label": ["team"]}.
using Roles = std::map<std::string, std::vector<std::string>>;

struct DataConfig {
  Paths path;
  std::vector<std::string> include, exclude;  // patterns for the files in a folder
  std::vector<double> weights;                // one for each path, or none
  bool deduplicate = true;
  std::string format = "auto";
  std::string encoding = "utf-8";
  std::string tokenizer = "char";  // or "byte", "word", "bpe" or a path
  int64_t vocab_size = 1024;
  BpePattern bpe_pattern{};
  double validation_fraction = 0.1;
  std::optional<int64_t> enough_validation_rows;
  Paths validation_path;
  std::vector<std::string> text_field;
  std::string source_field = "source", target_field = "target";
  Paths cache_folder;  // one, or none
  // No key sets this. A model from checkpoint format 1 goes on getting the tokens that it learnt
  // from: none of the tokenizer's are put around a text, and we run its tokenizer's pattern
  // ourselves.
  bool format_1_tokens = false;
  // Nor this. A stored run may have held out the end of its one file of documents, and keeps to
  // that.
  bool holds_out_end = false;
  std::optional<std::string> pair_field, negative_field;
  std::vector<std::string> label_field;
  // No key sets this. A run chooses it from its training files, and stores it with its model.
  Roles roles;
  // Nor these. In further training, the roles of init_from, which stay where a file has their
  // columns.
  Roles preferred_roles;
  // Sorted checksums of the rows that the weights were trained on: before this run, and with it.
  std::vector<uint32_t> learnt_before, learnt;
  // Nor this: whether a row may have several labels, where the objective's keys decide that.
  std::optional<bool> has_label_sets;
  // Nor this: the columns that `predict` copies to its results.
  std::vector<std::string> kept;
};

enum class LabelLoss { kAuto, kCrossEntropy, kSquaredError, kBinary, kMultiLabel };

struct ObjectiveConfig {
  std::optional<std::string> kind;  // the name of a task, which tasks/ checks
  double mask_rate = 0.15;
  double mean_span = 3;
  double label_smoothing = 0;
  double z_loss = 0;
  LabelLoss loss = LabelLoss::kAuto;
  double similarity_scale = 20;
  std::string language = "en";
  bool language_is_declared = false;  // by the files of a published model. No key sets it
  OwnKeys keys;                       // those that the objective declares
  // No key sets these two, which a checkpoint stores. A program that lacks the objective uses its
  // base. The checksum is of the weights of init_from, if the loss reads them.
  std::string base;
  std::optional<uint32_t> initial_checksum;
  std::map<std::string, uint32_t> model_checksums;  // likewise of the models that its keys name
};

struct LoraConfig {
  int64_t rank = 0;
  std::optional<double> alpha;
  std::vector<std::string> targets = {"blocks"};

  double scale() const { return alpha ? *alpha / static_cast<double>(rank) : 2; }
};

enum class PrecisionChoice { kAuto, kF32, kBF16, kInt16 };

struct TrainConfig {
  int64_t steps = 2000;
  int64_t batch_size = 12;
  std::optional<int64_t> micro_batch_size;
  bool recompute = false;
  int64_t eval_every = 250;
  int64_t eval_windows = 256;
  std::optional<int64_t> checkpoint_every;
  int64_t log_every = 10;
  PrecisionChoice precision = PrecisionChoice::kAuto;
  int64_t threads = 0;
  Device device = Device::kCpu;
  std::vector<std::string> freeze;
  std::optional<double> epochs;  // if set, a run works out `steps` from it
  int64_t patience = 0;
  bool eval_at_start = false;
  int64_t keep_every = 0;
  std::optional<int64_t> micro_batch_tokens;
  std::vector<std::string> sample_prompts;
  std::optional<int64_t> sample_tokens;
  std::optional<double> minutes;   // if set, a run chooses `steps` so that it takes this long
  std::vector<int64_t> revisions;  // of `steps` by such a run; see rate_factor
  double qk_clip = 0;              // the key optimizer.qk_clip, which the trainer applies
  std::optional<bool> stop_on_failure;
  std::optional<int64_t> ranked_queries;
  bool keep_mean_pooling = false;
  int64_t fit_head_below = 0;  // in a run, 0 unless its head is fitted
  double warmup_limit = 1;     // the key schedule.warmup_limit, which a run applies as it starts

  int64_t micro_batch() const {
    return std::min(batch_size, micro_batch_size.value_or(batch_size));
  }
};

// In a run, `below` is 0 unless these apply to it.
struct FewRowsConfig {
  int64_t below = 0;
  std::optional<double> lr, head_lr, label_smoothing;
};

struct DiagnosticsConfig {
  int64_t every = 50;
  bool sharpness = false;
};

// All the settings of a run or a model. config_keys.cpp gives each field its key, range and
// meaning.
struct Config {
  int64_t seed = 1;
  Paths init_from;  // one, or none
  std::vector<std::string> init_ignore;
  ModelConfig model;
  DataConfig data;
  ObjectiveConfig objective;
  OptimizerConfig optimizer;
  ScheduleConfig schedule;
  TrainConfig train;
  DiagnosticsConfig diagnostics;
  LoraConfig lora;
  FewRowsConfig few_rows;

  // model.context is the most tokens that the network can read. A trained model may have had
  // shorter examples, and this is their limit. No key sets it, and in a run the two are the same.
  std::optional<int64_t> trained_context;

  // For messages: where each key was set, as "file:line" or "command line".
  std::map<std::string, std::string> origins;
  // Those of a block's or an objective's own keys. They may come before their owner is chosen.
  Settings own_settings;

  bool is_ramp() const { return schedule.decay == Decay::kRamp; }
  bool stops_on_failure() const { return train.stop_on_failure.value_or(is_ramp()); }
  bool lets_objective_stop() const { return train.stop_on_failure.value_or(true); }

  // The longest example, and the longest source of an encoder-decoder's example.
  int64_t example_length() const { return trained_context.value_or(model.context); }
  int64_t source_length() const { return model.encoder_context.value_or(example_length()); }
  // The most tokens of a row that `predict` reads. An embedder crops its texts where it did in
  // training, and a published classifier where its tokenizer says.
  int64_t row_limit() const {
    const bool crops_early = model.is_embedder() || (!model.predicts_tokens() && init_from.empty());
    return crops_early ? example_length() : model.context;
  }

  // Throws an InputError, which names the places, if the model's keys make no sense together.
  void validate() const;
  // Throws an InputError with `message`, after the places where these keys were set.
  [[noreturn]] void refuse_keys(const std::vector<std::string>& keys,
                                const std::string& message) const;
};

// What a user asks for, with the defaults of the keys that they left open. models/resolve.h makes a
// run's Config from it, and nothing after that can tell how a key got its value.
struct Request : Config {
  std::set<std::string> given;

  bool sets(const std::string& key) const { return given.contains(key); }
};

// data.cache_folder, or else the user's own.
std::filesystem::path cache_root(const DataConfig& config);

}  // namespace tapeformer
