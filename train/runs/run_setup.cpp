#include "train/runs/run_setup.h"

#include <algorithm>

#include "core/backend.h"
#include "core/check.h"
#include "train/data/epoch_order.h"
#include "train/engine/cost.h"
#include "train/engine/ignored_keys.h"
#include "train/io/progress.h"
#include "train/models/compute.h"
#include "train/models/factory.h"
#include "train/models/fine_tuning.h"
#include "train/runs/block_checks.h"

namespace tapeformer {
namespace {

// Rows are often far shorter than the context.
void check_memory_for_rows(Config config, const Dataset& data, DType precision) {
  config.model.context = task_kind(config).shortest_context;
  for (int64_t i = 0; i < data.size(); ++i)
    config.model.context = std::max(config.model.context, data.length(i));
  // A loss of your own makes a pass over each of a row's examples, and the tape holds them all.
  const int64_t passes = task_kind(config).has_columns() ? 1 + std::ssize(data.at(0).others) : 1;
  config.train.micro_batch_size = passes * config.train.micro_batch();
  config.train.batch_size *= passes;
  check_memory(config, *make_model(config), precision);
}

}  // namespace

CheckpointHeader RunSetup::header() const {
  CheckpointHeader header{config, task->tokenizer(), state, metadata};
  header.config.objective.initial_checksum = task->setup().shared->initial_checksum;
  header.config.objective.model_checksums = task->setup().shared->model_checksums;
  return header;
}

RunSetup declare_run(const Resolved& resolved, const RunState& state) {
  const Corpus& corpus = resolved.corpus;
  Config config = resolved.config;
  std::unique_ptr<Transformer> model = make_model(config);
  const DType precision = choose_compute(config).precision;
  const bool of_rows = has_rows(corpus);
  if (!of_rows) check_memory(config, *model, precision);
  const std::shared_ptr<const Task> task = make_task(config, resolved.tokenizer);
  task->setup().shared->is_in_a_run = true;
  task->setup().shared->is_scored_often = true;
  std::unique_ptr<Dataset> training = task->dataset(corpus.training);
  if (!config.data.weights.empty() && corpus.training.parts.empty())
    config.refuse_keys({"data.weights"}, "data.weights mixes files, and not a program's examples");
  const bool may_be_short = of_rows || !corpus.validation.parts.empty();
  std::unique_ptr<Dataset> validation =
      task->dataset(corpus.validation, may_be_short ? Need::kAnyTarget : Need::kFullWindow);
  if (of_rows) check_memory_for_rows(config, *training, precision);
  TrainConfig& train = config.train;
  if (task_kind(config).draws_in_epochs || train.epochs) training = in_epochs(std::move(training));
  if (EpochOrder* order = training->epoch_order()) {
    order->continue_after(config.seed, state.earlier_batch_sizes);
    if (train.epochs) train.steps = order->last_step_of(*train.epochs, train.batch_size);
    if (resolved.evaluates_each_epoch) train.eval_every = order->steps_per_epoch(train.batch_size);
  }
  if (train.warmup_limit < 1 && !train.minutes) {
    config.schedule.warmup_steps =
        std::min<int64_t>(config.schedule.warmup_steps,
                          std::llround(train.warmup_limit * static_cast<double>(train.steps)));
  }
  RunSetup run{config,          task, state, {}, std::move(training), std::move(validation),
               std::move(model)};
  run.state.data_fingerprint = corpus.fingerprint();
  run.validation_split = corpus.validation;
  return run;
}

RunSetup set_up_run(const Request& request, const Corpus* corpus, int ranks) {
  const Resolved resolved = resolve(request, corpus, ranks);
  RunSetup run = declare_run(resolved);
  run.model->parameters().initialize(run.config.seed);
  run.metadata = resolved.source ? take_weights(*resolved.source, *run.model) : resolved.metadata;
  if (const Ids ends = run.task->prompting().end_tokens();
      !std::ranges::is_permutation(ends, run.task->special().ends))
    run.metadata.declare_ends(ends);
  check_storable(run.metadata);
  if (run.config.train.fit_head_below > 0)
    run.task->predicting().fit_head(*run.model, *run.training);
  check_promises(run);
  check_no_block_key_is_ignored(run.config);
  backend().pool.release_free_blocks();
  run.trainer = std::make_unique<Trainer>(run.config, *run.model, run.task);
  return run;
}

RunSetup share_run(RunSetup run, const Ranks& ranks) {
  if (ranks.count == 1) return run;
  ranks.wait_for_all();
  CheckpointHeader header = run.header();
  header.metadata.unused_tensors = header.metadata.later_positions = {};
  std::string bytes = pack_header(header);
  ranks.broadcast(bytes);
  run.trainer->join(ranks);
  return run;
}

RunSetup join_run(const Ranks& ranks) {
  ranks.wait_for_all();  // the leader may be tokenizing, and needs the cores
  std::string bytes;
  ranks.broadcast(bytes);
  const CheckpointHeader header = unpack_header(bytes, "rank 0's run");
  const UseCompute in_use(choose_compute(header.config).in_f32());
  const Corpus corpus = read_corpus(header.config);
  if (corpus.fingerprint() != header.state.data_fingerprint)
    refuse("the text in data.path on rank {} is not the same as on rank 0", ranks.index);
  RunSetup run = declare_run({header.config, corpus, *header.tokenizer}, header.state);
  run.model->parameters().allocate();
  run.trainer = std::make_unique<Trainer>(run.config, *run.model, run.task);
  run.trainer->join(ranks);
  return run;
}

}  // namespace tapeformer
