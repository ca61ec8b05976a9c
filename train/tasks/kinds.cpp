// The list of objectives, and the choice among them.

#include <fmt/ranges.h>

#include <algorithm>

#include "train/config/config_keys.h"
#include "train/data/row_source.h"
#include "train/tasks/task.h"

namespace tapeformer {

// Each line names a file of this folder, which defines `TaskKind <name>_task()`. A family's default
// is the first that suits it.
const std::vector<TaskKind>& task_kinds() {
  static const std::vector<TaskKind> all = [] {
    std::vector<TaskKind> kinds;
#define TAPEFORMER_TASK(name)    \
  extern TaskKind name##_task(); \
  kinds.push_back(name##_task())
    TAPEFORMER_TASK(next_token);
    TAPEFORMER_TASK(prefix);
    TAPEFORMER_TASK(blank_infilling);
    TAPEFORMER_TASK(masked);
    TAPEFORMER_TASK(span_corruption);
    TAPEFORMER_TASK(pairs);
    TAPEFORMER_TASK(chat);
    TAPEFORMER_TASK(classify);
    TAPEFORMER_TASK(tag);
    TAPEFORMER_TASK(contrastive);
    TAPEFORMER_TASK(transcribe);
#undef TAPEFORMER_TASK
    return kinds;
  }();
  return all;
}

namespace {

bool suits(const TaskKind& kind, const ModelConfig& model) {
  return std::ranges::count(kind.families, model.family) > 0;
}

const TaskKind& named_kind(const Config& config) {
  std::vector<std::string> names;
  for (const TaskKind& kind : task_kinds()) {
    const bool is_default = suits(kind, config.model) &&
                            kind.span_positions == config.model.span_positions &&
                            kind.reads_audio == (config.model.mel_bins > 0);
    if (config.objective.kind ? kind.name == config.objective.kind : is_default) return kind;
    names.push_back(kind.name);
  }
  const std::string asked = config.objective.kind.value_or("");
  config.refuse_keys({"objective.kind"},
                     fmt::format("objective.kind: expected one of {}, but found '{}'.{}",
                                 fmt::join(names, ", "), asked, suggestion(asked, names)));
}

}  // namespace

const TaskKind& task_kind(const Config& config) {
  config.validate();
  const TaskKind& kind = named_kind(config);
  if (!suits(kind, config.model)) {
    std::vector<std::string> names;
    for (const TaskKind& other : task_kinds()) {
      if (suits(other, config.model)) names.push_back(other.name);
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
  if (kind.reads_audio != (config.model.mel_bins > 0)) {
    config.refuse_keys(
        {"objective.kind", "model.mel_bins"},
        fmt::format("objective.kind: {} needs a model that reads {}, and model.mel_bins is {}",
                    kind.name, kind.reads_audio ? "audio" : "text", config.model.mel_bins));
  }
  if (config.model.context < kind.shortest_context) {
    config.refuse_keys({"model.context"},
                       fmt::format("objective.kind: {} needs a model.context of at least {}",
                                   kind.name, kind.shortest_context));
  }
  return kind;
}

std::shared_ptr<const Task> make_task(const Config& config, const Tokenizer& tokenizer) {
  return task_kind(config).make(config, tokenizer);
}

Split open_data(const Paths& paths, const Config& config) {
  return open_data(paths, config, task_kind(config).open);
}

// The training files decide the roles. Those that a model has already are only preferred.
Corpus read_corpus(const Config& config) {
  Config fresh = config;
  fresh.data.preferred_roles = std::exchange(fresh.data.roles, {});
  return read_corpus(fresh, task_kind(config).open);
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
