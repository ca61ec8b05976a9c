#include "train/runs/run_setup.h"

#include <algorithm>

#include "core/backend.h"
#include "core/check.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/data/row_source.h"
#include "train/engine/cost.h"
#include "train/engine/ignored_keys.h"
#include "train/io/progress.h"
#include "train/models/compute.h"
#include "train/models/factory.h"
#include "train/models/fine_tuning.h"
#include "train/runs/block_checks.h"
#include "train/runs/step_count.h"
#include "train/tasks/fitted_context.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// Rows are often far shorter than the context.
void check_memory_for_rows(Config config, const Dataset& data, DType precision) {
  config.model.context = task_kind(config).shortest_context;
  for (int64_t i = 0; i < data.size(); ++i)
    config.model.context = std::max(config.model.context, data.length(i));
  check_memory(config, *make_model(config), precision);
}

// The files that lie beside a tokenizer.json which data.tokenizer names.
ModelMetadata tokenizer_metadata(const Config& config) {
  const fs::path path = config.data.tokenizer;
  if (!path.is_absolute()) return {};
  if (fs::is_directory(path)) return read_metadata(path, tokenizer_files());
  return path == tokenizer_file_in(path.parent_path())
             ? read_metadata(path.parent_path(), tokenizer_files())
             : ModelMetadata();
}

}  // namespace

CheckpointHeader RunSetup::header() const {
  CheckpointHeader header{config, task->tokenizer(), state, metadata};
  header.config.objective.initial_checksum = task->setup().shared->initial_checksum;
  return header;
}

RunSetup declare_run(const Config& config, const Corpus& corpus, const Tokenizer& tokenizer,
                     const RunState& state) {
  RunSetup run{config, nullptr, state};
  run.state.data_fingerprint = corpus.fingerprint();
  if (config.model.vocab_size.value_or(tokenizer.size()) != tokenizer.size()) {
    note(fmt::format("model.vocab_size becomes {}, the size of the tokenizer", tokenizer.size()));
  }
  run.config.model.vocab_size = tokenizer.size();
  run.model = make_model(run.config);
  const DType precision = choose_compute(config).precision;
  const bool of_rows = has_rows(corpus);
  if (!of_rows) check_memory(run.config, *run.model, precision);
  run.task = make_task(run.config, tokenizer);
  run.training = run.task->dataset(corpus.training);
  run.validation =
      run.task->dataset(corpus.validation, of_rows ? Need::kAnyTarget : Need::kFullWindow);
  run.validation_split = corpus.validation;
  run.config.data.learnt =
      of_rows ? RowSource::learnt_with(corpus.training, config.data) : config.data.learnt_before;
  if (of_rows) check_memory_for_rows(run.config, *run.training, precision);
  if (task_kind(config).draws_in_epochs || config.train.epochs) train_in_epochs(run);
  return run;
}

RunPlan plan_run(const Config& config, const Corpus* corpus) {
  Config own = config;
  std::optional<StoredModel> source;
  if (!config.init_from.empty()) {
    source.emplace(open_to_fine_tune(config));
    adopt_architecture(*source, own);
  }
  const Corpus data = corpus != nullptr ? *corpus : read_corpus(own);
  task_kind(own).choose_head(own, data);
  const ModelMetadata beside = source ? ModelMetadata() : tokenizer_metadata(own);
  const Tokenizer plain =
      source ? source->text_tokenizer() : with_declared_roles(plain_tokenizer(own, data), beside);
  Tokenizer tokenizer = with_tokens_for(own, plain);
  const bool joins_two_texts = own.data.roles.contains("pair") && !own.model.labels.empty();
  if (joins_two_texts && !source && tokenizer.framed({}, {}).ids.empty()) {
    tokenizer = tokenizer.with_special_tokens({SpecialTokens::kSeparator});
    tokenizer = tokenizer.closed_with(*tokenizer.find_added(SpecialTokens::kSeparator));
  }
  fit_context(own, data, tokenizer);
  return {own, data, tokenizer, std::move(source), beside};
}

RunSetup set_up_run(const Config& config, const Corpus* corpus) {
  const RunPlan plan = plan_run(config, corpus);
  RunSetup run = declare_run(plan.config, plan.corpus, plan.tokenizer);
  run.model->parameters().initialize(config.seed);
  run.metadata = plan.source ? take_weights(*plan.source, *run.model) : plan.metadata;
  if (const Ids ends = run.task->prompting().end_tokens();
      !std::ranges::is_permutation(ends, run.task->special().ends))
    run.metadata.declare_ends(ends);
  check_storable(run.metadata);
  check_promises(run);
  check_no_block_key_is_ignored(run.config);
  backend().pool.release_free_blocks();
  run.trainer = std::make_unique<Trainer>(run.config, *run.model, run.task);
  return run;
}

void share_run(RunSetup& run, const Ranks& ranks) {
  if (ranks.count == 1) return;
  ranks.wait_for_all();  // the leader may be tokenizing, and needs the cores
  std::array<std::string, 9> parts;
  if (ranks.leads()) {
    parts = {to_yaml(run.config),
             run.task->tokenizer().json(),
             bytes_of_number(run.state.data_fingerprint),
             Json(run.task->tokenizer().roles()).dump(),
             run.task->tokenizer().chat_template(),
             Json(run.state.earlier_batch_sizes).dump(),
             run.task->tokenizer().default_prompt(),
             Json(run.config.data.roles).dump(),
             Json(run.config.data.learnt_before).dump()};
  }
  for (std::string& part : parts) ranks.broadcast(part);
  const bool format_1_tokens = ranks.largest(run.config.data.format_1_tokens ? 1 : 0) != 0;
  const bool holds_out_end = ranks.largest(run.config.data.holds_out_end ? 1 : 0) != 0;
  if (!ranks.leads()) {
    Config config;
    apply_settings(parse_settings(parts[0], "rank 0's config", {}), config);
    config.data.format_1_tokens = format_1_tokens;
    config.data.holds_out_end = holds_out_end;
    Json::parse(parts[7]).get_to(config.data.roles);
    Json::parse(parts[8]).get_to(config.data.learnt_before);
    const Corpus corpus = read_corpus(config);
    if (bytes_of_number(corpus.fingerprint()) != parts[2]) {
      refuse("the text in data.path on rank {} is not the same as on rank 0", ranks.index);
    }
    run = declare_run(
        config, corpus,
        Tokenizer(parts[1], "rank 0's tokenizer", format_1_tokens)
            .with_roles(Json::parse(parts[3]), parts[4])
            .with_default_prompt(parts[6]),
        {.earlier_batch_sizes = Json::parse(parts[5]).get<std::map<int64_t, int64_t>>()});
    run.model->parameters().allocate();
    run.trainer = std::make_unique<Trainer>(run.config, *run.model, run.task);
  }
  run.trainer->join(ranks);
  run.state.step = run.trainer->optimizer().steps();
  run.state.best_step = ranks.largest(static_cast<int>(run.state.best_step));
  run.state.evaluation_due = ranks.largest(run.state.evaluation_due ? 1 : 0) != 0;
}

}  // namespace tapeformer
