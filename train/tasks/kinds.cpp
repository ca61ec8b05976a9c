#include "train/tasks/kinds.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <list>

#include "nn/inputs.h"
#include "train/config/own_key_table.h"
#include "train/data/row_source.h"
#include "train/io/progress.h"
#include "train/tasks/label_sets.h"
#include "train/tasks/own_rows.h"

namespace tapeformer {

// Each is in the file of its name. A family's default is the first that suits it.
// clang-format off
TaskKind next_token_task(), prefix_task(), blank_infilling_task(), masked_task(),
    span_corruption_task(), pairs_task(), chat_task(), classify_task(), tag_task(),
    contrastive_task(), transcribe_task(), dpo_task(), distill_task(), grpo_task();
// clang-format on

namespace {

struct TaskRegistry {
  std::recursive_mutex mutex;
  bool has_built_ins = false;
  std::list<TaskKind> all;  // one that is replaced stays, since tasks point to it
  std::vector<const TaskKind*> current;
};

// All that can be chosen. The registry is never destroyed, as it may hold objects of Python's.
TaskRegistry& task_registry() {
  static auto* const registry = new TaskRegistry;
  const std::lock_guard lock(registry->mutex);
  if (std::exchange(registry->has_built_ins, true)) return *registry;
  for (const auto kind :
       {next_token_task, prefix_task, blank_infilling_task, masked_task, span_corruption_task,
        pairs_task, chat_task, classify_task, tag_task, contrastive_task, transcribe_task})
    register_task(kind());
  for (const auto kind : {dpo_task, distill_task, grpo_task}) register_task(kind());
  return *registry;
}

// A config can have the keys of a built-in objective before anything has asked for a task.
[[maybe_unused]] const TaskRegistry& registry_at_start = task_registry();  // NOLINT(cert-err58-cpp)

std::vector<const TaskKind*> task_kinds() {
  const std::lock_guard lock(task_registry().mutex);
  return task_registry().current;
}

// `own`, with what its base gives.
TaskKind with_base(const TaskKind& own) {
  const TaskKind* base = find_task_kind(own.base);
  if (base == nullptr || !base->base.empty()) {
    std::vector<std::string> names;
    for (const TaskKind* kind : task_kinds()) {
      if (kind->base.empty()) names.push_back(kind->name);
    }
    refuse("the base of the objective '{}' must be one of {}, and not '{}'.{}", own.name,
           fmt::join(names, ", "), own.base, suggestion(own.base, names));
  }
  TaskKind kind = *base;
  std::tie(kind.name, kind.base, kind.keys, kind.columns, kind.make, kind.version,
           kind.before_reading) = std::tie(own.name, own.base, own.keys, own.columns, own.make,
                                           own.version, own.before_reading);
  std::tie(kind.prompt, kind.keeps_other_columns, kind.takes_chats, kind.tokenizer_key) =
      std::tie(own.prompt, own.keeps_other_columns, own.takes_chats, own.tokenizer_key);
  if (!own.has_columns()) return kind;
  if (base->choose_head != use_vocabulary_head || base->input != InputKind::kText) {
    refuse("the objective '{}' cannot have columns, since its base {} reads its own", own.name,
           own.base);
  }
  kind.draws_in_epochs = true;
  kind.open = own_row_reader(own);
  return kind;
}

bool suits(const TaskKind& kind, const ModelConfig& model) {
  return std::ranges::count(kind.families, model.family) > 0;
}

const TaskKind& named_kind(const Config& config) {
  std::vector<std::string> names;
  for (const TaskKind* listed : task_kinds()) {
    const TaskKind& kind = *listed;
    const bool is_default = suits(kind, config.model) &&
                            kind.span_positions == config.model.span_positions &&
                            kind.input == config.model.input();
    const bool is_named = kind.name == config.objective.kind &&
                          (config.objective.base.empty() || config.objective.base == kind.base);
    if (config.objective.kind ? is_named : is_default) return kind;
    if (std::ranges::count(names, kind.name) == 0) names.push_back(kind.name);
  }
  if (const TaskKind* base = find_task_kind(config.objective.base)) return *base;
  const std::string asked = config.objective.kind.value_or("");
  config.refuse_keys({"objective.kind"},
                     fmt::format("objective.kind: expected one of {}, but found '{}'.{}",
                                 fmt::join(names, ", "), asked, suggestion(asked, names)));
}

}  // namespace

const TaskKind* find_task_kind(const std::string& name) {
  for (const TaskKind* kind : task_kinds()) {
    if (kind->name == name) return kind;
  }
  return nullptr;
}

void register_task(TaskKind kind) {
  TaskRegistry& registry = task_registry();
  const std::lock_guard lock(registry.mutex);
  // objective.kind is put in lower case as it is read, so no other name could be chosen.
  if (!is_own_key_name(kind.name) || kind.name == "null") {
    refuse(
        "an objective cannot be called '{}'. Name it in lower case, with digits and _ if you like",
        kind.name);
  }
  const TaskKind* earlier = find_task_kind(kind.name);
  if (earlier != nullptr && earlier->base.empty())
    refuse("the objective '{}' is built in. Give yours another name", kind.name);
  check(static_cast<bool>(kind.make), "the objective '{}' needs a function that makes it",
        kind.name);
  if (!kind.base.empty() || kind.families.empty()) kind = with_base(kind);
  if (!kind.open) kind.open = open_running_text;
  if (kind.choose_head == nullptr) kind.choose_head = use_vocabulary_head;
  check_own_key_names(KeyOwner::kObjective, kind.name, kind.keys);
  declare_keys(KeyOwner::kObjective, kind.name, kind.keys);
  declare_version(KeyOwner::kObjective, kind.name, kind.version);
  std::erase_if(registry.current, [&](const TaskKind* other) { return other->name == kind.name; });
  registry.current.push_back(&registry.all.emplace_back(kind));
  if (!kind.takes_chats) return;
  kind.base = "chat";  // objective.base tells the two apart
  kind = with_base(kind);
  registry.current.push_back(&registry.all.emplace_back(std::move(kind)));
}

void use_vocabulary_head(Request& config, const Corpus& corpus) {
  config.data.roles = corpus.training.source->roles();
  config.model.labels.clear();
  config.model.pooling = Pooling::kNone;
  config.model.normalize = false;
}

const TaskKind& task_kind(const Config& config) {
  config.validate();
  const TaskKind& kind = named_kind(config);
  if (!suits(kind, config.model)) {
    std::vector<std::string> names;
    for (const TaskKind* other : task_kinds()) {
      if (suits(*other, config.model) && std::ranges::count(names, other->name) == 0)
        names.push_back(other->name);
    }
    config.refuse_keys(
        {"objective.kind", "model.family"},
        fmt::format("objective.kind: {} does not suit the mask of model.family: {}, which "
                    "trains with {}",
                    kind.name, value_of(config, "model.family"), fmt::join(names, " or ")));
  }
  if (config.model.span_positions != kind.span_positions) {
    config.refuse_keys({"objective.kind", "model.span_positions"},
                       fmt::format("objective.kind: {} needs model.span_positions: {}", kind.name,
                                   kind.span_positions));
  }
  if (kind.input != config.model.input()) {
    config.refuse_keys(
        {"objective.kind", "model.mel_bins"},
        fmt::format("objective.kind: {} needs a model that reads {}, and model.mel_bins is {}",
                    kind.name, name_of(kind.input), config.model.mel_bins));
  }
  if (config.model.context < kind.shortest_context) {
    config.refuse_keys({"model.context"},
                       fmt::format("objective.kind: {} needs a model.context of at least {}",
                                   kind.name, kind.shortest_context));
  }
  return kind;
}

void choose_base(Config& config) {
  if (!task_kind(config).takes_chats) return;
  const Silence as_the_run_reads_it_again(true);
  config.objective.base =
      holds_chats(config.data) ? "chat" : find_task_kind(task_kind(config).name)->base;
}

OwnKeys objective_keys(const Config& config, const TaskKind& kind) {
  const ObjectiveConfig& objective = config.objective;
  OwnKeys keys = {{"mask_rate", objective.mask_rate},
                  {"mean_span", objective.mean_span},
                  {"label_smoothing", objective.label_smoothing},
                  {"z_loss", objective.z_loss},
                  {"loss", value_of(config, "objective.loss")},
                  {"similarity_scale", objective.similarity_scale},
                  {"language", objective.language}};
  keys.merge(with_defaults(objective.keys, KeyOwner::kObjective, kind.name));
  return keys;
}

std::shared_ptr<const Task> make_task(const Config& config, const Tokenizer& tokenizer) {
  const TaskKind& kind = task_kind(config);
  const auto shared = std::make_shared<TaskSetup::Shared>();
  shared->keys = objective_keys(config, kind);
  shared->initial_checksum = config.objective.initial_checksum;
  shared->model_checksums = config.objective.model_checksums;
  return kind.make({&kind, config, tokenizer, SpecialTokens(tokenizer), shared});
}

std::string built_in_name(const Config& config) {
  const TaskKind& kind = task_kind(config);
  return kind.base.empty() ? kind.name : kind.base;
}

std::vector<std::string> unread_keys(const Task& task) {
  const TaskSetup& setup = task.setup();
  if (setup.kind->base.empty()) return {};
  OwnKeys defaults = objective_keys(Config(), TaskKind());
  for (const OwnKey& key : setup.kind->keys) {
    if (!key.required) defaults[key.name] = key.default_value;
  }
  std::vector<std::string> unread;
  const std::lock_guard lock(setup.shared->mutex);
  for (const auto& [name, value] : setup.shared->keys) {
    const bool is_default = defaults.contains(name) && defaults.at(name) == value;
    if (!is_default && !setup.shared->keys_read.contains(name))
      unread.push_back("objective." + name);
  }
  return unread;
}

Split open_data(const Paths& paths, const Config& config) {
  const TaskKind& kind = task_kind(config);
  if (kind.before_reading) kind.before_reading(config);
  Config own = config;
  own.data.has_label_sets = config.objective.loss == LabelLoss::kMultiLabel;
  return open_data(paths, own, kind.open);
}

// The training files decide the roles. Those that a model has already are only preferred.
Corpus read_corpus(const Config& config) {
  Config fresh = config;
  fresh.data.preferred_roles = std::exchange(fresh.data.roles, {});
  fresh.data.has_label_sets = asks_for_label_sets(config);
  const TaskKind& kind = task_kind(config);
  if (kind.before_reading) kind.before_reading(config);
  return read_corpus(fresh, kind.open);
}

bool has_rows(const Corpus& corpus) {
  return dynamic_cast<const RowSource*>(corpus.training.source.get()) != nullptr;
}

Tokenizer with_tokens_for(const Config& config, const Tokenizer& tokenizer) {
  const bool two_stacks = config.model.family == Family::kEncoderDecoder;
  const bool trained_here = config.data.tokenizer == "bpe" && config.init_from.empty();
  Tokenizer extended = tokenizer;
  if (two_stacks || trained_here) extended = with_tokens(extended, {SpecialTokens::kEnd});
  if (two_stacks) extended = with_tokens(extended, {SpecialTokens::kStart});
  if (const auto& tokens = task_kind(config).tokens)
    extended = with_tokens(extended, tokens(config));
  // An encoder's source ends in the end token, and outside tools learn that from the tokenizer.
  return two_stacks ? extended.closed_with(SpecialTokens(extended).end) : extended;
}

Tokenizer plain_tokenizer(const Config& config, const Corpus& corpus) {
  return plain_tokenizer(config, corpus, with_tokens_for(config, Tokenizer::bytes()).size() - 256);
}

Tokenizer make_tokenizer(const Config& config, const Corpus& corpus) {
  return with_tokens_for(config, plain_tokenizer(config, corpus));
}

}  // namespace tapeformer
