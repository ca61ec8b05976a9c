// The trainer as another C++ program uses it.

#include <fmt/format.h>

#include <csignal>

#include "core/random.h"
#include "nn/generation.h"
#include "tests/support.h"
#include "train/io/json.h"
#include "train/tapeformer.h"

namespace tapeformer {
namespace {

class Library : public FolderTest {
 protected:
  Library() { write_tiny_config(); }

  // To learn: each token's target is the token before it.
  Training echo_task(const std::string& out) {
    Training training{.config = at("tiny.yaml"),
                      .settings = {"train.steps=200", "train.eval_every=0"},
                      .out = at(out)};
    Random random(1);
    for (int i = 0; i < 220; ++i) {
      Example& example =
          (i < 200 ? training.examples : training.validation_examples).emplace_back();
      for (int place = 0; place < 6; ++place) {
        example.targets.push_back(place == 0 ? kNoTarget : example.tokens.back());
        example.tokens.push_back(static_cast<int32_t>(random.below(5)));
      }
    }
    training.settings.emplace_back("model.init=xavier");
    training.on_message = [this](const std::string& line) { messages += line + "\n"; };
    return training;
  }

  static Tensor logits(const Model& model, const std::vector<int32_t>& ids) {
    return model.transformer()({{Tensor::from_ints({1, std::ssize(ids)}, ids)}}).value();
  }

  std::string messages;
};

TEST_F(Library, AModelKeepsItsThreadsToItself) {
  set_thread_count(2);
  train_model({.config = at("tiny.yaml"), .settings = {"train.threads=1"}, .out = at("run")});
  const Model single = Model::load(at("run"), {"train.threads=1"}), plain = Model::load(at("run"));
  const auto threads_of = [](const Model& model) {
    int count = 0;
    model.sample_ids({1}, {.tokens = 1}, [&](int32_t) { count = thread_count(); });
    return count;
  };
  EXPECT_EQ(threads_of(single), 1);
  EXPECT_EQ(threads_of(plain), 2);
  EXPECT_EQ(thread_count(), 2);
  set_thread_count(0);
}

TEST_F(Library, TrainsOnOwnExamplesQuietlyAndResumesAfterItsCallbackStopsIt) {
  ::testing::internal::CaptureStderr();
  const TrainingResult whole = train_model(echo_task("whole"));
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
  EXPECT_THAT(messages, HasSubstr("completed at step 200"));
  EXPECT_LT(whole.val_loss, 0.3);
  EXPECT_TRUE(fs::exists(at("whole/report.html")));

  Training training = echo_task("a");
  training.on_step = [](int64_t step, double) {
    struct sigaction action {};
    sigaction(SIGTERM, nullptr, &action);
    EXPECT_EQ(action.sa_handler, SIG_DFL);
    return step != 7;
  };
  EXPECT_EQ(train_model(training).steps, 7);
  training.resume = true;
  EXPECT_EQ(train_model(training).status, "completed");
  EXPECT_TRUE(read("a/last.ckpt") == read("whole/last.ckpt"));
  training.examples[3].tokens[0] ^= 1;
  EXPECT_THAT(message_of([&] { train_model(training); }), HasSubstr("has changed"));
}

TEST_F(Library, ABadExampleIsNamed) {
  Training training = echo_task("a");
  training.examples[3].targets.pop_back();
  EXPECT_THAT(message_of([&] { train_model(training); }),
              HasSubstr("examples[3]: it needs tokens, and one target"));
  training.examples[3] = {{-2}, {1}};
  EXPECT_THAT(message_of([&] { train_model(training); }), HasSubstr("outside the vocabulary of 5"));
  training.validation_examples.clear();
  EXPECT_THAT(message_of([&] { train_model(training); }),
              HasSubstr("validation_examples is empty"));
}

TEST_F(Library, HooksActInTrainingAndInEvaluation) {
  Hooks hooks;
  hooks.edit("*.attention.output", [](const Site&, const Var& x) { return 0 * x; });
  Training training = echo_task("a");
  training.hooks = &hooks;
  double late_losses = 0;
  training.on_step = [&](int64_t step, double loss) {
    late_losses += step > 190 ? loss / 10 : 0;
    return true;
  };
  // With no attention it can only guess, at ln 5. With it, the same run gets below 0.3.
  train_model(training);
  EXPECT_GT(late_losses, 1.5);

  // So the hook also spoils the score of a model that has learnt the task, and then stands still.
  train_model(echo_task("learnt"));
  training = echo_task("b");
  training.settings = {"init_from=" + at("learnt").string(), "train.steps=1", "optimizer.lr=1e-9"};
  EXPECT_LT(train_model(training).val_loss, 0.3);
  training.out = at("c");
  training.hooks = &hooks;
  EXPECT_GT(train_model(training).val_loss, 1.5);
}

TEST_F(Library, SavesAndLoadsAModelWithItsTokenizer) {
  const Model fresh({.layers = 1, .heads = 1, .width = 8, .vocab_size = 9});
  fresh.save(at("a.ckpt"));
  EXPECT_EQ(largest_difference(logits(Model::load(at("a.ckpt")), {1, 8}), logits(fresh, {1, 8})),
            0);
  EXPECT_THAT(message_of([&] { fresh.save(at("text.txt")); }), HasSubstr("left as it is"));

  ASSERT_EQ(shell("tapeformer train tiny.yaml train.freeze=embedding --out run").status, 0);
  const Model trained = Model::load(at("run/last.ckpt"));
  shake(trained.transformer().parameters(), 1);
  trained.save(at("a.ckpt"));
  const Model again = Model::load(at("a.ckpt"));
  EXPECT_EQ(again.decode(again.encode("The cat")), "The cat");
  EXPECT_EQ(largest_difference(logits(again, {1, 2}), logits(trained, {1, 2})), 0);
  EXPECT_EQ(shell("tapeformer sample a.ckpt").status, 0);
}

// The standard block, and a new matrix that starts at zero.
class Adapted : public Module {
 public:
  Adapted(const Module& parent, std::string_view name, const ModelConfig& config,
          const BlockOptions& options)
      : Module(parent, name),
        block_(*this, "", config, options),
        adapter_(*this, "adapter", config.width, {{config.width, 0}}, {}) {}

  Stream operator()(Stream x, const Pass& pass) const {
    x = block_(std::move(x), pass);
    return x.plus(adapter_(x.value()));
  }

 private:
  Block block_;
  Linear adapter_;
};

TEST_F(Library, InitFromGivesANewBlockItsNewParameters) {
  register_block<Adapted>("adapted");
  ASSERT_EQ(shell("tapeformer train tiny.yaml --out base").status, 0);
  Training training{
      at("tiny.yaml"),
      {"init_from=" + at("base/last.ckpt").string(), "model.block=adapted",
       "train.freeze=[embedding, '*.positions', '*.final_norm', '*.attention', '*.ffn']"},
      at("a")};
  training.on_message = [&](const std::string& line) { messages += line; };
  const double before = Json::parse(read("base/summary.json"))["val_loss"];
  EXPECT_LT(train_model(training).val_loss, before);
  EXPECT_THAT(messages, AllOf(HasSubstr("start from their init: decoder.blocks.0.adapter.weight"),
                              HasSubstr("training 544 of ")));
}

// Adds to each token the one before it, which no KV cache holds.
struct Shifting : Module {
  Shifting(const Module& parent, std::string_view name, const ModelConfig& /*config*/)
      : Module(parent, name) {}

  Var operator()(const Var& x, const Pass& /*pass*/) const {
    return x + 3 * concat({0 * slice(x, 1, 0, 1), slice(x, 1, 0, x.shape()[1] - 1)}, 1);
  }
};

TEST_F(Library, ABlockThatMixesTokensItselfGeneratesWhatItsForwardPassSays) {
  register_block<Shifting>("shifting");
  const Model model({.layers = 2,
                     .heads = 1,
                     .width = 8,
                     .vocab_size = 9,
                     .tie_embeddings = false,
                     .block = "shifting"});
  std::vector<int32_t> ids = {1, 2};
  Generator generator(model.transformer(), {ids});
  for (int i = 0; i < 6; ++i) {
    const Tensor all = logits(model, ids);
    const std::span<const float> last = all.floats().last(9);
    for (int id = 0; id < 9; ++id) EXPECT_NEAR(generator.logits()[id], last[id], 1e-6);
    generator.append(ids.emplace_back(std::ranges::max_element(last) - last.begin()));
  }
  const std::vector<Prompt> prompts = {{{1, 2}}};
  EXPECT_EQ(generate(model.transformer(), prompts, {.max_tokens = 6})[0].ids,
            std::vector(ids.begin() + 2, ids.end()));
}

TEST_F(Library, ABlockIsHeldToItsKeysAndItsVersion) {
  register_block<Shifting>("versioned", {.keys = {{"unread", 1}}, .version = "1"});
  Training training{at("tiny.yaml"), {"model.block=versioned", "model.unread=2"}, at("a")};
  training.on_message = [](const std::string&) {};
  EXPECT_THAT(message_of([&] { train_model(training); }), HasSubstr("ignores model.unread: 2"));
  register_block<Adapted>("versioned", {.version = "1"});
  training.settings = {"model.block=versioned", "model.norm_placement=post"};
  training.on_step = [](int64_t step, double) { return step != 2; };
  EXPECT_EQ(train_model(training).steps, 2);
  register_block<Adapted>("versioned", {.version = "2"});
  training.resume = true;
  EXPECT_THAT(message_of([&] { train_model(training); }),
              HasSubstr("the code of the block 'versioned' has changed"));
}

TEST_F(Library, ARegisteredBlockGetsEveryCommandAndIsMissedWithoutIt) {
  const auto succeed = [&](const std::string& arguments) {
    const Outcome outcome = shell(fmt::format("{} {}", PARALLEL_PROGRAM, arguments));
    EXPECT_EQ(outcome.status, 0) << arguments << "\n" << outcome.err;
    return outcome.out;
  };
  const std::string train = "train tiny.yaml model.block=parallel train.recompute=true --out ";
  succeed(train + "whole");
  succeed(train + "a --stop-after 7");
  succeed(train + "a --resume");
  EXPECT_TRUE(read("a/last.ckpt") == read("whole/last.ckpt"));
  EXPECT_THAT(read("a/diagnostics.jsonl"), Not(HasSubstr("null")));
  EXPECT_EQ(succeed("sample a --prompt The --tokens 9").size(), 13U);
  EXPECT_THAT(succeed("probe tiny.yaml model.block=parallel --placements pre --json"),
              Not(HasSubstr("null")));
  succeed("inspect a --prompt The --out a.html");
  succeed("export a --format onnx --out a.onnx");
  write("s.yaml", "base: tiny.yaml\ngrid: {model.block: [standard, parallel]}");
  EXPECT_THAT(succeed("sweep s.yaml --out s"), ::testing::ContainsRegex("parallel .* 1 trained"));

  const Outcome without = shell("tapeformer sample a");
  EXPECT_EQ(without.status, 2);
  EXPECT_THAT(
      without.err,
      AllOf(HasSubstr("model.block is 'parallel', but this program has no block of that name"),
            HasSubstr("@tapeformer.block")));
  EXPECT_EQ(shell("tapeformer report a whole --out b.html").status, 0);
}

}  // namespace
}  // namespace tapeformer
