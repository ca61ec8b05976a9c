// What must hold for every valid config, tried on random ones.

#include <fmt/ranges.h>

#include "autograd/gradient_check.h"
#include "autograd/tape.h"
#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/models/loading.h"
#include "train/runs/run.h"
#include "train/runs/run_setup.h"

namespace tapeformer {
namespace {

Strings random_settings(Random random) {
  const std::vector<std::pair<std::string, Strings>> choices = {
      {"model.layers", {"1", "2", "3"}},
      {"model.heads", {"1", "2", "4"}},
      {"model.kv_heads", {"null", "1", "2"}},
      {"model.head_size", {"null", "6", "9"}},
      {"model.width", {"12", "20"}},
      {"model.ffn_width", {"null", "19"}},
      {"model.context", {"19", "35"}},
      {"model.norm_placement",
       {"pre", "post", "deepnorm", "sandwich", "output", "scaled", "mix", "hybrid", "keel"}},
      {"model.norm", {"layernorm", "layernorm", "rmsnorm", "rmsnorm", "dyt"}},
      {"model.final_norm", {"null", "true", "false"}},
      {"model.residual", {"add", "add", "none", "mhc", "attention", "hc"}},
      {"model.residual_streams", {"2", "3"}},
      {"model.residual_block_size", {"null", "2"}},
      {"model.experts", {"1", "1", "3"}},
      {"model.active_experts", {"null", "1"}},
      {"model.activation",
       {"relu", "gelu", "gelu_tanh", "relu2", "swiglu", "geglu", "geglu_exact"}},
      {"model.positions", {"learned", "sinusoidal", "rope", "relative", "none"}},
      {"model.window", {"0", "[3, 0]"}},
      {"model.rope_base", {"10000", "[50, 900]"}},
      {"model.qk_norm", {"none", "head", "full"}},
      {"model.attention_scale", {"null", "0.7"}},
      {"model.embedding_scale", {"1", "2"}},
      {"model.embedding_norm", {"true", "false"}},
      {"model.token_types", {"0", "2"}},
      {"model.tie_embeddings", {"true", "false"}},
      {"model.init", {"gpt2", "normal", "xavier", "fan_in"}},
      {"model.bias", {"true", "false"}},
      {"model.dropout", {"0", "0.1"}},
      {"data.tokenizer", {"char", "byte", "bpe"}},
      {"objective.label_smoothing", {"0", "0.1"}},
      {"objective.z_loss", {"0", "1e-3"}},
      {"optimizer.name", {"adam", "adamw", "muon", "sgd"}},
      {"train.micro_batch_size", {"null", "3"}},
      {"train.recompute", {"true", "false"}},
      {"model.block", {"standard", "standard", "speedrun"}},
      {"model.layer_scale", {"null", "null", "0.5"}},
      {"model.attention_gate", {"none", "none", "head", "element"}},
      {"model.attention_cap", {"0", "1.5"}},
      {"model.logit_cap", {"0", "4"}},
      {"model.rope_fraction", {"1", "0.7"}},
      {"model.relative_bias", {"false", "false", "true"}},
      {"model.parallel_residual", {"false", "false", "true"}},
      {"model.first_norm", {"true", "true", "false"}}};
  Strings settings;
  for (const auto& [key, values] : choices)
    settings.push_back(key + "=" + values[random.below(std::ssize(values))]);
  return settings;
}

class RandomConfig : public FolderTest, public ::testing::WithParamInterface<int> {
 protected:
  // Every family and objective in turn. The rest is drawn until the whole is valid.
  RandomConfig() {
    const std::vector<Strings> tasks = {
        {"model.family=decoder"},
        {"model.family=prefix"},
        {"model.family=encoder"},
        {"model.family=encoder_decoder"},
        {"model.family=prefix", "model.span_positions=true"},
        {"model.family=decoder", "objective.kind=pairs"},
        {"model.family=prefix", "objective.kind=pairs"},
        {"model.family=encoder_decoder", "model.encoder_layers=2", "objective.kind=pairs"}};
    Strings task = tasks[GetParam() % tasks.size()];
    if (task.back() == "objective.kind=pairs") {
      std::string words = sample_text(40);
      std::ranges::replace(words, ' ', '\n');
      task.push_back(fmt::format("data.path=[{0}, {0}]", write("words.txt", words).string()));
    }
    task.insert(task.end(), {"train.steps=4", "data.validation_fraction=0.2"});
    const fs::path file = write_tiny_config();
    write("text.txt", sample_text(60));
    for (uint64_t attempt = 0;; ++attempt) {
      settings = random_settings(Random(GetParam()).fork(attempt));
      settings.insert(settings.end(), task.begin(), task.end());
      if (message_of([&] { task_kind(config = load_config(file, settings)); }) ==
          "nothing was thrown")
        break;
    }
  }

  void TearDown() override {
    if (HasFailure()) ADD_FAILURE() << fmt::format("{}", fmt::join(settings, " "));
  }

  Strings settings;
  Request config;
};

Tensor columns_of(const Tensor& ids, int64_t begin, int64_t end) {
  return ids ? ids.view(begin, {1, end - begin}) : ids;
}

void expect_cache_changes_nothing(const Transformer& model, const Example& example) {
  const ModelInput whole = collate({&example, 1}).input;
  const Var expected = model(whole);
  KvCache cache(model.config().context);
  for (int64_t end = std::max(1, example.prefix); end <= std::ssize(example.tokens); ++end) {
    const int64_t begin = cache.length();
    ModelInput part = whole;
    part.tokens.lengths = {};
    for (Tensor* ids : {&part.tokens.ids, &part.tokens.positions, &part.tokens.span_positions}) {
      *ids = columns_of(*ids, begin, end);
    }
    EXPECT_LT(
        largest_difference(model(part, &cache).value(), slice(expected, 1, begin, end).value()),
        2e-4);
  }
}

TEST_P(RandomConfig, GradientCacheAndPadding) {
  const RunSetup run = set_up_run(config);
  const Transformer& model = *run.model;
  shake(model.parameters(), 1);
  // The last example of a split is of another length than the first.
  const std::vector<Example> examples = {run.training->at(0),
                                         run.training->at(run.training->size() - 1)};
  Batch batch = collate(examples);
  const Var together = model(batch.input);
  for (int64_t i = 0; i < 2; ++i) {
    const Var alone = model(collate({&examples[i], 1}).input);
    const Var padded = slice(slice(together, 0, i, i + 1), 1, 0, alone.shape()[1]);
    EXPECT_LT(largest_difference(alone.value(), padded.value()), 2e-4);
    if (config.model.family != Family::kEncoder) expect_cache_changes_nothing(model, examples[i]);
  }

  batch.input.dropout_keys = Tensor::from_ints({2, 2}, {1, 2, 3, 4});
  const auto backpropagate = [&] {
    Tape tape;
    run.task->loss(model, batch).backward(tape);
  };
  backpropagate();
  const Tensor kept = model.parameters().gradients().clone();
  model.parameters().clear_gradients();
  batch.input.recompute = true;
  backpropagate();
  const Var change = Var(kept) - Var(model.parameters().gradients());
  EXPECT_LT(sum(change * change).value().item(), 1e-10 * sum(Var(kept) * Var(kept)).value().item());

  batch.input.recompute = config.train.recompute;
  const Tensor targets = Tensor::from_ints({std::ssize(batch.targets)}, batch.targets);
  const std::vector<Var> leaves(model.parameters().all().begin(), model.parameters().all().end());
  // Differences that straddle ReLU's corner are off by more than rounding.
  const double tolerance = config.model.activation == Activation::kRelu ? 5e-2 : 1e-2;
  EXPECT_LT(gradient_error([&] { return cross_entropy(model(batch.input), targets); }, leaves,
                           {.step = 1e-3F, .samples = 2}),
            tolerance);
}

TEST_P(RandomConfig, SavesLoadsAndResumes) {
  setenv("TAPEFORMER_EMULATE_BF16", "1", 1);
  if (GetParam() % 3 == 0) config.train.precision = PrecisionChoice::kBF16;
  const RunSetup in_memory = set_up_run(config);
  for (int step = 1; step <= 4; ++step)
    in_memory.trainer->step(in_memory.training->draw(1, step, 4));
  train(config, {.folder = at("a"), .stop_after = 2});
  EXPECT_EQ(train(config, {.folder = at("a"), .resume = true}).summary.status,
            RunStatus::kCompleted);
  EXPECT_EQ(
      largest_difference(load_transformer(open_model(at("a/last.ckpt")))->parameters().values(),
                         in_memory.model->parameters().values()),
      0);
  unsetenv("TAPEFORMER_EMULATE_BF16");
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomConfig, ::testing::Range(0, 32));

}  // namespace
}  // namespace tapeformer
