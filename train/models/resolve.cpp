#include "train/models/resolve.h"

#include <fmt/ranges.h>

#include <cmath>

#include "core/check.h"
#include "train/config/config_paths.h"
#include "train/config/own_key_table.h"
#include "train/data/row_source.h"
#include "train/formats/hugging_face.h"
#include "train/io/progress.h"
#include "train/models/fine_tuning.h"
#include "train/models/pooling_block.h"
#include "train/models/sizing.h"
#include "train/models/speed.h"
#include "train/tasks/fitted_context.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// The files that lie beside a tokenizer.json which data.tokenizer names.
ModelMetadata tokenizer_metadata(const Config& config) {
  const fs::path path = config.data.tokenizer;
  if (!path.is_absolute()) return {};
  if (fs::is_directory(path)) return read_metadata(path, tokenizer_files());
  return path == tokenizer_file_in(path.parent_path())
             ? read_metadata(path.parent_path(), tokenizer_files())
             : ModelMetadata();
}

void adopt_tokenizer_keys(const Config& source, Request& request) {
  request.data.tokenizer = source.data.tokenizer;
  request.data.vocab_size = source.data.vocab_size;
  request.data.bpe_pattern = source.data.bpe_pattern;
}

// The model whose tokenizer a new one takes, with only that tokenizer's files as its metadata; see
// TaskKind::tokenizer_key.
std::optional<StoredModel> lender_of_tokenizer(const Request& request) {
  const TaskKind& kind = task_kind(request);
  if (kind.tokenizer_key.empty() || !request.init_from.empty()) return std::nullopt;
  const Silence as_the_run_loads_it_again(true);
  const OwnKeys keys = objective_keys(request, kind);
  StoredModel lender =
      open_model_of_key(request, kind.tokenizer_key, keys.get<fs::path>(kind.tokenizer_key));
  lender.metadata = {.files = std::move(lender.metadata.files)};
  std::erase_if(lender.metadata.files, [](const auto& file) {
    return std::ranges::count(tokenizer_files(), file.first) == 0;
  });
  return lender;
}

// A new model of rows gets a context that fits them.
void fit_to_rows(Request& request, const Corpus& corpus, const Tokenizer& tokenizer) {
  if (!has_rows(corpus) || !request.init_from.empty()) return;
  if (request.model.input() == InputKind::kAudio) fit_audio_window(request, corpus);
  if (!request.sets("model.context")) fit_context(request, corpus, tokenizer);
}

// With no corpus, text is taken as plentiful.
void fit_to_budget(Request& request, const Corpus* corpus, int ranks) {
  const std::optional<double> minutes = request.train.minutes;
  if (minutes && !request.sets("schedule.decay")) request.schedule.decay = Decay::kWsd;
  if (!has_open_sizes(request)) return;
  const double bytes = corpus != nullptr ? bytes_of_text(corpus->training) : INFINITY;
  const double flops =
      minutes ? 60 * *minutes * ranks * training_speed(request) : flops_of_length(bytes, request);
  choose_sizes({flops, bytes}, request);
  note("the sizes for this text and length of run:" + describe_sizes(request));
}

// A resumed run keeps its sizes. A new budget stretches its steps in proportion.
void continue_budget(const Config& before, Request& request) {
  keep_sizes(before, request);
  if (!request.train.minutes) return;
  if (!before.train.minutes) {
    request.refuse_keys(
        {"train.minutes"},
        fmt::format("this run has a length in steps, so it cannot resume with train.minutes. Set "
                    "train.steps={} or more",
                    before.train.steps));
  }
  if (request.train.minutes == before.train.minutes)
    request.train.revisions = before.train.revisions;
  request.train.steps =
      std::llround(std::min(1e9, static_cast<double>(before.train.steps) * *request.train.minutes /
                                     *before.train.minutes));
}

// A published encoder with no head also takes the mean, but only for want of anything else.
bool has_learnt_its_mean(const StoredModel& source) {
  return source.config.model.pooling == Pooling::kMean &&
         (source.metadata.files.contains("modules.json") || !source.config.data.path.empty());
}

// Only a new head on a trained model is fitted. An adapter has no place for another block.
void plan_new_head(Request& request, const std::optional<StoredModel>& source,
                   const Corpus& corpus) {
  const int64_t rows = corpus.training.end - corpus.training.begin;
  const bool is_new = source && has_new_head(source->config.model, request.model);
  const bool fits = is_new && rows < request.train.fit_head_below;
  if (!fits) request.train.fit_head_below = 0;
  if (!fits || rows >= request.few_rows.below) request.few_rows.below = 0;
  const bool keeps_the_mean = is_new && request.train.keep_mean_pooling &&
                              has_learnt_its_mean(*source) && !request.sets("model.pooling");
  if ((fits || keeps_the_mean) && request.lora.rank == 0 &&
      needs_pooling_block(source->config.model, request.model))
    ++request.model.layers;
}

Resolved completed(Request request, const Corpus& corpus, const Tokenizer& tokenizer) {
  if (request.model.vocab_size.value_or(tokenizer.size()) != tokenizer.size())
    note(fmt::format("model.vocab_size becomes {}, the size of the tokenizer", tokenizer.size()));
  request.model.vocab_size = tokenizer.size();
  DataConfig& data = request.data;
  data.learnt =
      has_rows(corpus) ? RowSource::learnt_with(corpus.training, data) : data.learnt_before;
  if (const FewRowsConfig& few = request.few_rows; few.below > 0) {
    request.optimizer.lr = few.lr.value_or(request.optimizer.lr);
    if (few.head_lr) request.optimizer.head_lr = few.head_lr;
    request.objective.label_smoothing =
        few.label_smoothing.value_or(request.objective.label_smoothing);
  }
  const Config& config = request;
  return {config, corpus, tokenizer, config.train.epochs && !request.sets("train.eval_every")};
}

}  // namespace

Resolved resolve(Request request, const Corpus* corpus, int ranks) {
  std::optional<StoredModel> source;
  if (!request.init_from.empty()) {
    source = open_to_fine_tune(request);
    adopt_architecture(source->config, request);
  }
  const std::optional<StoredModel> lender = lender_of_tokenizer(request);
  if (corpus == nullptr) choose_base(request);
  if (corpus == nullptr) choose_validation_share(request);
  const Corpus data = corpus != nullptr ? *corpus : read_corpus(request);
  fit_to_budget(request, &data, ranks);
  task_kind(request).choose_head(request, data);
  plan_new_head(request, source, data);
  if (lender) adopt_tokenizer_keys(lender->config, request);
  const ModelMetadata beside = source   ? ModelMetadata()
                               : lender ? lender->metadata
                                        : tokenizer_metadata(request);
  Tokenizer tokenizer = with_tokens_for(
      request,
      source ? source->text_tokenizer()
             : with_declared_roles(
                   lender ? lender->text_tokenizer() : plain_tokenizer(request, data), beside));
  if (source && request.model.has_pooler() && request.model.pooling == Pooling::kFirst &&
      !source->config.model.has_pooler() && !request.sets("model.pooling"))
    request.model.pooling = declared_pooling(source->metadata).value_or(request.model.pooling);
  const bool joins_two_texts = request.data.roles.contains("pair") && !request.model.labels.empty();
  if (joins_two_texts && !source && tokenizer.framed({}, {}).ids.empty()) {
    tokenizer = tokenizer.with_special_tokens({SpecialTokens::kSeparator});
    tokenizer = tokenizer.closed_with(*tokenizer.find_added(SpecialTokens::kSeparator));
  }
  fit_to_rows(request, data, tokenizer);
  if (lender && !request.sets("model.context"))
    request.model.context = std::min(request.model.context, lender->config.model.context);
  Resolved resolved = completed(std::move(request), data, tokenizer);
  resolved.source = std::move(source);
  resolved.metadata = beside;
  return resolved;
}

Resolved resolve_to_resume(Request request, const CheckpointHeader& saved,
                           const std::function<Corpus(const Config&)>& read) {
  const Config& before = saved.config;
  follow_moves(request, before);  // for the config.yaml of a run that has moved alone
  if (!request.init_from.empty()) adopt_architecture(before, request);
  continue_budget(before, request);
  request.data.format_1_tokens = before.data.format_1_tokens;
  request.data.learnt_before = before.data.learnt_before;
  request.data.holds_out_end = before.data.holds_out_end;
  if (std::exchange(request.data.bpe_pattern, before.data.bpe_pattern) != before.data.bpe_pattern &&
      before.data.tokenizer == "bpe")
    note("this run's BPE is trained already, so it keeps its own data.bpe_pattern");
  if (!request.sets("data.deduplicate")) request.data.deduplicate = before.data.deduplicate;
  request.data.enough_validation_rows = before.data.enough_validation_rows;
  request.train.keep_mean_pooling = before.train.keep_mean_pooling;
  request.train.fit_head_below = before.train.fit_head_below;
  request.few_rows.below = before.few_rows.below;
  request.objective.initial_checksum = before.objective.initial_checksum;
  request.objective.model_checksums = before.objective.model_checksums;
  const bool was_lent = !task_kind(request).tokenizer_key.empty() && request.init_from.empty();
  if (was_lent) adopt_tokenizer_keys(before, request);
  choose_base(request);
  const Corpus corpus = read(request);
  // What was fitted to the rows stays.
  if ((has_rows(corpus) || was_lent) && !request.sets("model.context"))
    request.model.context = before.model.context;
  if (request.model.input() == InputKind::kAudio && !request.model.encoder_context)
    request.model.encoder_context = before.model.encoder_context;
  task_kind(request).choose_head(request, corpus);
  return completed(std::move(request), corpus, *saved.tokenizer);
}

Config resolve_shape(Request request) {
  if (!request.init_from.empty()) adopt_architecture(open_to_fine_tune(request).config, request);
  if (const auto lender = request.model.vocab_size ? std::nullopt : lender_of_tokenizer(request))
    request.model.vocab_size = lender->text_tokenizer().size();
  const TaskKind& kind = task_kind(request);
  const bool needs_labels = kind.choose_head != use_vocabulary_head && !request.data.path.empty();
  if (request.model.vocab_size && !needs_labels) {
    fit_to_budget(request, nullptr, 1);
    return request;
  }
  if (request.data.path.empty()) refuse("set data.path, or model.vocab_size");
  choose_validation_share(request);
  const Corpus corpus = read_corpus(request);
  fit_to_budget(request, &corpus, 1);
  kind.choose_head(request, corpus);
  if (request.model.vocab_size) return request;
  const Tokenizer tokenizer = make_tokenizer(request, corpus);
  request.model.vocab_size = tokenizer.size();
  fit_to_rows(request, corpus, tokenizer);
  return request;
}

void adopt_architecture(const Config& source, Request& request) {
  const Request asked = request;
  request.model = source.model;
  request.model.dropout = asked.model.dropout;
  request.model.induction_init = false;  // the weights are there already
  if (asked.sets("model.block") && asked.model.block != source.model.block) {
    request.model.block = asked.model.block;
    request.model.keys = asked.model.keys;
  }
  if (asked.sets("model.labels")) request.model.labels = asked.model.labels;
  if (asked.sets("model.pooling")) request.model.pooling = asked.model.pooling;
  if (asked.sets("model.normalize")) request.model.normalize = asked.model.normalize;
  adopt_tokenizer_keys(source, request);
  request.data.learnt_before = source.data.learnt;
  if (!asked.sets("objective.language")) request.objective.language = source.objective.language;
  const bool lacks_objective = !source.objective.base.empty() && task_kind(source).base.empty();
  if (!request.objective.kind && lacks_objective) {
    request.refuse_keys({"init_from"},
                        fmt::format("the model of init_from was trained with objective.kind: {}, "
                                    "which is not registered. Register it, or set objective.kind, "
                                    "such as to {}",
                                    source.objective.kind.value_or(""), source.objective.base));
  }
  if (!request.objective.kind) {
    request.objective.kind = source.objective.kind;
    request.objective.keys = source.objective.keys;
  }
  bind_own_keys(request);
  if (request.objective.kind == source.objective.kind) {
    request.data.roles = source.data.roles;
    if (!request.data.pair_field && source.data.pair_field == "none")
      request.data.pair_field = "none";
  }
  request.model.context =
      asked.sets("model.context") ? asked.model.context : source.example_length();
  if (request.model.context > source.model.context) {
    asked.refuse_keys({"model.context"},
                      fmt::format("model.context can be at most {}, as in the model of init_from",
                                  source.model.context));
  }
  std::vector<std::string> overruled;
  for (const Difference& difference : differences(asked, request)) {
    if (!owners_of(difference.key).empty()) continue;  // a block's or an objective's own key holds
    request.origins.erase(difference.key);
    if (request.given.erase(difference.key) > 0) overruled.push_back(difference.key);
  }
  if (!overruled.empty()) {
    note(fmt::format("init_from overrules {}", fmt::join(overruled, ", ")));
  }
  request.validate();
}

}  // namespace tapeformer
