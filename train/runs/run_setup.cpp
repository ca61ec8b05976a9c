#include "train/runs/run_setup.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/backend.h"
#include "core/check.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/engine/cost.h"
#include "train/io/progress.h"
#include "train/models/factory.h"
#include "train/models/fine_tuning.h"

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

void count_steps(Config& config, const Dataset& training) {
  TrainConfig& train = config.train;
  if (!train.epochs) return;
  const int64_t each = steps_per_epoch(training, train.batch_size);
  train.steps = static_cast<int64_t>(
      std::clamp(std::ceil(*train.epochs * static_cast<double>(each)), 1.0, 1e9));
  if (!config.origins.contains("train.eval_every")) train.eval_every = each;
}

// Everything but the weights and the trainer.
RunSetup declare_run(const Config& config, const Corpus& corpus, const Tokenizer& tokenizer) {
  RunSetup run{config, nullptr, {.data_fingerprint = corpus.fingerprint()}};
  if (config.model.vocab_size.value_or(tokenizer.size()) != tokenizer.size()) {
    note(fmt::format("model.vocab_size becomes {}, the size of the tokenizer", tokenizer.size()));
  }
  run.config.model.vocab_size = tokenizer.size();
  run.model = make_model(run.config);
  const DType precision = prepare_device(config);
  const bool of_rows = task_kind(config).draws_in_epochs;
  if (!of_rows) check_memory(run.config, *run.model, precision);
  run.task = make_task(run.config, tokenizer);
  run.training = run.task->dataset(corpus.training);
  run.validation = run.task->dataset(corpus.validation);
  run.validation_split = corpus.validation;
  if (of_rows) check_memory_for_rows(run.config, *run.training, precision);
  if (of_rows || config.train.epochs) run.training = in_epochs(std::move(run.training));
  count_steps(run.config, *run.training);
  return run;
}

// The files that lie beside a tokenizer.json which data.tokenizer names.
Description tokenizer_description(const Config& config) {
  const fs::path path = config.data.tokenizer;
  if (!path.is_absolute()) return {};
  if (fs::is_directory(path)) return read_description(path, tokenizer_files());
  return path == tokenizer_file_in(path.parent_path())
             ? read_description(path.parent_path(), tokenizer_files())
             : Description();
}

// Refuses what a resumed run cannot change.
void compare_with_saved(Config config, const CheckpointHeader& saved, uint32_t data_fingerprint,
                        const fs::path& file) {
  config.model.vocab_size = saved.config.model.vocab_size;
  std::vector<std::string> obstacles;
  for (const Difference& change : differences(saved.config, config)) {
    if (!change.fixed) continue;
    obstacles.push_back(
        fmt::format("{} was {} and is now {}", change.key, change.before, change.after));
  }
  if (obstacles.empty() && data_fingerprint != saved.state.data_fingerprint) {
    obstacles.emplace_back("the text in data.path or data.validation_path has changed");
  }
  if (!obstacles.empty()) {
    refuse(
        "cannot resume from {}: {}. Restore that, or start a new run, with init_from to keep "
        "the weights",
        file.string(), fmt::join(obstacles, "; "));
  }
}

RunSetup resume_from(Config config, const fs::path& file, const Corpus* given) {
  CheckpointReader reader(file);
  const CheckpointHeader& saved = reader.header();
  if (!saved.tokenizer) refuse("{} has no tokenizer, so it is not of a run", file.string());
  if (!config.init_from.empty())
    adopt_architecture(saved.config, saved.config.model.context, config);
  config.data.as_format_1 = saved.config.data.as_format_1;
  const Corpus corpus = given != nullptr ? *given : read_corpus(config);
  task_kind(config).choose_head(config, corpus);
  compare_with_saved(config, saved, corpus.fingerprint(), file);
  RunSetup run = declare_run(config, corpus, *saved.tokenizer);
  if (run.config.train.steps < saved.state.step) {
    config.refuse_keys({"train.steps"},
                       fmt::format("train.steps is {}, but {} is at step {} already",
                                   run.config.train.steps, file.string(), saved.state.step));
  }
  run.state = saved.state;
  run.description = saved.description;
  run.model->parameters().allocate();
  run.trainer = std::make_unique<Trainer>(run.config, *run.model, run.task);
  reader.read(run.model->parameters(), run.trainer->optimizer().moments());
  run.trainer->optimizer().set_steps(run.state.step);
  note(fmt::format("resuming at step {} from {}", run.state.step, file.string()));
  for (const Difference& change : differences(saved.config, run.config)) {
    note(fmt::format("  {} changes from {} to {}", change.key, change.before, change.after));
  }
  return run;
}

// best.ckpt can be newer than the checkpoint that a run resumes from, so it has the score to beat.
void keep_the_best(const RunFolder& folder, RunState& state) {
  if (!fs::exists(folder.best())) return;
  try {
    const RunState best = CheckpointReader(folder.best()).header().state;
    state.best_score = best.best_score;
    state.best_val_loss = best.best_val_loss;
    state.best_step = best.step;
  } catch (const DamagedCheckpoint& error) {
    note(fmt::format("{}. The next evaluation replaces it", error.what()));
    state.best_score = state.best_val_loss = std::nullopt;
  }
}

}  // namespace

RunSetup set_up_run(const Config& config, const Corpus* corpus) {
  Config own = config;
  std::optional<StoredModel> source;
  if (!config.init_from.empty()) {
    source.emplace(config.init_from.front());
    adopt_architecture(*source, own);
  }
  const Corpus data = corpus != nullptr ? *corpus : read_corpus(own);
  task_kind(own).choose_head(own, data);
  const Description beside = source ? Description() : tokenizer_description(own);
  const Tokenizer plain =
      source ? source->tokenizer() : with_declared_roles(plain_tokenizer(own, data), beside);
  RunSetup run = declare_run(own, data, with_tokens_for(own, plain));
  run.model->parameters().initialize(config.seed);
  run.description = source ? take_weights(*source, *run.model) : beside;
  if (const Ids ends = run.task->end_tokens();
      !std::ranges::is_permutation(ends, run.task->special().ends))
    run.description.declare_ends(ends);
  check_storable(run.description);
  backend().pool.release_free_blocks();
  run.trainer = std::make_unique<Trainer>(run.config, *run.model, run.task);
  return run;
}

RunSetup resume_run(const Config& config, const RunFolder& folder, const Corpus* corpus) {
  std::vector<std::string> damage;
  for (const fs::path& file : {folder.last(), folder.previous()}) {
    if (!fs::exists(file)) continue;
    try {
      RunSetup run = resume_from(config, file, corpus);
      keep_the_best(folder, run.state);
      if (!damage.empty()) {
        // Left in place, it would replace the good checkpoint at the next save.
        fs::rename(folder.last(), folder.last().string() + ".damaged");
        note(fmt::format("  because {}. It is kept as last.ckpt.damaged", damage.front()));
      }
      return run;
    } catch (const DamagedCheckpoint& error) {
      damage.emplace_back(error.what());
    }
  }
  if (!damage.empty()) refuse("cannot resume: {}", fmt::join(damage, "; "));

  RunSetup run = set_up_run(config, corpus);
  if (fs::exists(folder.best())) {
    // The run ended before its first full save. Only that same run may start over in its folder.
    const CheckpointHeader best = CheckpointReader(folder.best()).header();
    compare_with_saved(run.config, best, run.state.data_fingerprint, folder.best());
    keep_the_best(folder, run.state);
  } else if (const fs::path file = folder.path() / "config.yaml"; fs::exists(file)) {
    compare_with_saved(run.config, {load_config(file), {}, run.state}, run.state.data_fingerprint,
                       file);
  }
  note(fmt::format("{} has no checkpoint to resume from, so this starts at step 0",
                   folder.path().string()));
  return run;
}

void share_run(RunSetup& run, const Ranks& ranks) {
  if (ranks.count == 1) return;
  ranks.wait_for_all();  // the leader may be tokenizing, and needs the cores
  std::array<std::string, 5> parts;
  if (ranks.leads()) {
    parts = {to_yaml(run.config), run.task->tokenizer().json(),
             bytes_of_number(run.state.data_fingerprint),
             Json(run.task->tokenizer().roles()).dump(), run.task->tokenizer().chat_template()};
  }
  for (std::string& part : parts) ranks.broadcast(part);
  const bool as_format_1 = ranks.largest(run.config.data.as_format_1 ? 1 : 0) != 0;
  if (!ranks.leads()) {
    Config config;
    apply_settings(parse_settings(parts[0], "rank 0's config", {}), config);
    config.data.as_format_1 = as_format_1;
    const Corpus corpus = read_corpus(config);
    if (bytes_of_number(corpus.fingerprint()) != parts[2]) {
      refuse("the text in data.path on rank {} is not the same as on rank 0", ranks.index);
    }
    run = declare_run(config, corpus,
                      Tokenizer(parts[1], "rank 0's tokenizer", as_format_1)
                          .with_roles(Json::parse(parts[3]), parts[4]));
    run.model->parameters().allocate();
    run.trainer = std::make_unique<Trainer>(run.config, *run.model, run.task);
  }
  run.trainer->join(ranks);
  run.state.step = run.trainer->optimizer().steps();
  run.state.best_step = ranks.largest(static_cast<int>(run.state.best_step));
  run.state.evaluation_due = ranks.largest(run.state.evaluation_due ? 1 : 0) != 0;
}

}  // namespace tapeformer
