#include "train/engine/initial_model.h"

#include <algorithm>

#include "core/backend.h"
#include "core/check.h"
#include "train/io/progress.h"
#include "train/models/factory.h"
#include "train/models/fine_tuning.h"
#include "train/models/loading.h"

namespace tapeformer {
namespace {

bool only_adapters_learn(const Transformer& model) {
  return std::ranges::all_of(model.parameters().all(), [](const Parameter& parameter) {
    return parameter.frozen() || is_adapter(parameter.spec().name);
  });
}

void check_room_for_a_copy(const Transformer& model) {
  constexpr double kGibibyte = 1 << 30;
  const auto bytes = static_cast<double>(4 * model.parameters().count());
  const auto limit = static_cast<double>(backend().memory_bytes());
  // Beside the weights of both, a step has the gradients, and two moments for each.
  const double needed = 2 * bytes + 12 * static_cast<double>(model.parameters().count_trainable());
  if (needed <= limit) return;
  refuse(
      "the objective reads the model as it was before training, and with that second copy the "
      "weights and the optimizer need {:.1f} GiB of the {:.1f} that there are. Set lora.rank, "
      "which "
      "needs no copy",
      needed / kGibibyte, limit / kGibibyte);
}

std::unique_ptr<Transformer> make_initial(Config config) {
  const Silence as_the_run_has_said_it(true);
  config.lora = {};
  config.train.freeze.clear();
  std::unique_ptr<Transformer> model = make_model(config);
  model->parameters().initialize(config.seed);
  if (!config.init_from.empty()) take_weights(open_to_fine_tune(config), *model);
  return model;
}

// Tables may be padded to different sizes, so it is the tokens that are compared.
void check_reads_alike(const StoredModel& other, const Task& task) {
  check_has_head(other);
  const ModelConfig& model = other.config.model;
  if (model.family != task.model_config().family || !model.predicts_tokens() || !model.reads_text())
    refuse("this model must predict tokens, and be of the run's model.family");
  if (const std::string difference = token_difference(task.tokenizer(), other.text_tokenizer());
      !difference.empty()) {
    const bool chats_may_be_why = task.setup().kind->base == "chat" &&
                                  task.tokenizer().size() > other.text_tokenizer().size();
    refuse(
        "{}. Both need the same tokenizer, with the same special tokens{}", difference,
        chats_may_be_why
            ? ". Chats add special tokens that a base model lacks. If this is one, first tune it "
              "on chats, with tasks/chat and init_from, and use that run. Or train on running text"
            : "");
  }
  if (model.context < task.example_length()) {
    refuse(
        "this model reads {0} tokens, and the run's examples have up to {1}. Set model.context={0}",
        model.context, task.example_length());
  }
}

ConstantModel model_of_key(const Task& task, const std::string& key) {
  TaskSetup::Shared& shared = *task.setup().shared;
  if (shared.models.contains(key)) return {shared.models.at(key).get()};
  const Config& config = task.setup().config;
  const StoredModel stored = open_model_of_key(config, key, task.key<std::filesystem::path>(key));
  try {
    check_reads_alike(stored, task);
    std::unique_ptr<Transformer> model = load_transformer(stored);
    // Merging adapters may round otherwise on another machine, so there the stored weights count.
    const auto unmerged = stored.load_with_adapters ? stored.load_with_adapters() : nullptr;
    const uint32_t sum =
        checksum(bytes_of((unmerged ? unmerged : model)->parameters().values().floats()));
    if (shared.model_checksums.try_emplace(key, sum).first->second != sum)
      refuse("this model has changed since the run began. Restore it, or start a new run");
    return {(shared.models[key] = std::move(model)).get()};
  } catch (const InputError& error) {
    config.refuse_keys({"objective." + key}, fmt::format("objective.{}: {}", key, error.what()));
  }
}

}  // namespace

std::string token_difference(const Tokenizer& own, const Tokenizer& other) {
  if (own.size() != other.size())
    return fmt::format("the other model has {} tokens, and the run {}", other.size(), own.size());
  for (int32_t id = 0; id < own.size(); ++id) {
    if (own.bytes_of(id) != other.bytes_of(id))
      return fmt::format("the id {} is another token in the other model than in the run", id);
  }
  return "";
}

ConstantModel initial_model(const Task& task, const Transformer& model) {
  if (only_adapters_learn(model)) return {&model, true};
  TaskSetup::Shared& shared = *task.setup().shared;
  if (shared.initial) return {shared.initial.get()};
  check_room_for_a_copy(model);
  const Config& config = task.setup().config;
  std::unique_ptr<Transformer> initial = make_initial(config);
  // Weights that are drawn from the seed may round otherwise on another machine.
  if (!config.init_from.empty()) {
    const uint32_t sum = checksum(bytes_of(initial->parameters().values().floats()));
    if (shared.initial_checksum.value_or(sum) != sum) {
      refuse(
          "objective.kind: {} compares with the model of init_from, but {} has changed since the "
          "run began. Restore it, or start a new run",
          task.setup().kind->name, config.init_from.front().string());
    }
    shared.initial_checksum = sum;
  }
  shared.initial = std::move(initial);
  return {shared.initial.get()};
}

Batch batch_for(const Task& task, const Transformer& model, std::span<const Example> examples,
                const Hooks* hooks) {
  Batch batch = collate(examples);
  batch.input.hooks = hooks;
  batch.initial = [&task, &model] { return initial_model(task, model); };
  batch.model_of = [&task](const std::string& key) { return model_of_key(task, key); };
  return batch;
}

}  // namespace tapeformer
