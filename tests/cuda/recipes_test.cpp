// Whole runs of the shipped recipes, designs and objectives, and what is done with their models.
// Each must give on the GPU all that it gives on the CPU.

#include <fmt/format.h>

#include "autograd/ops.h"
#include "nn/block.h"
#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/engine/zero_shot.h"
#include "train/io/files.h"
#include "train/io/json.h"
#include "train/io/libraries.h"
#include "train/io/text.h"
#include "train/lab/layer_study.h"
#include "train/lab/probe.h"
#include "train/models/loading.h"
#include "train/runs/run.h"

namespace tapeformer {
namespace {

// Numbers must agree to that share of their size, and all else exactly. Times and the like may
// differ.
void expect_same_results(const OrderedJson& gpu, const OrderedJson& cpu, double tolerance) {
  const auto is_of_the_machine =
      ::testing::ContainsRegex("(_s|_ms|_mib|/device|/threads|/gflops)$");
  const Json ours = Json::parse(gpu.dump()).flatten(), theirs = Json::parse(cpu.dump()).flatten();
  EXPECT_EQ(ours.size(), theirs.size());
  for (const auto& [place, expected] : theirs.items()) {
    if (::testing::Value(place, is_of_the_machine)) continue;
    const Json& actual = member(ours, place);
    if (actual.is_number() && expected.is_number()) {
      EXPECT_NEAR(actual.get<double>(), expected.get<double>(),
                  tolerance * (0.1 + std::abs(expected.get<double>())))
          << place;
    } else {
      EXPECT_EQ(actual, expected) << place;
    }
  }
}

// A user's block, for rows that hold a document in every five tokens. Each starts at position 0,
// and sees only itself.
class PackedBlock : public Module {
 public:
  PackedBlock(const Module& parent, std::string_view name, const ModelConfig& config,
              const BlockOptions& options)
      : Module(parent, name),
        norm_(*this, "norm", config),
        qkv_(*this, "qkv", config.width, 3 * config.width),
        ffn_(*this, "ffn", config, options) {}

  Var operator()(const Var& x, const Pass& pass) const {
    const int64_t batch = x.shape()[0], length = x.shape()[1], size = x.shape()[2] / 2;
    Ids positions, documents;
    for (int32_t i = 0; i < batch * length; ++i)
      positions.push_back(static_cast<int32_t>(i % length % 5));
    for (int32_t i = 0; i < length; ++i) documents.push_back(i / 5);
    const Var document(Tensor::from_ints({length}, documents));
    const Var h = norm_(x);
    const Var packed = rope(qkv_(h), {.heads = {2, 2, size},
                                      .positions = Tensor::from_ints({batch, length}, positions)});
    const Var heads = reshape(packed, {batch, length, 6, size});
    const Var mixed =
        attention(slice(heads, 2, 0, 2), slice(heads, 2, 2, 4), slice(heads, 2, 4, 6),
                  {.scale = 0.3F,
                   .range = {.causal = true},
                   .mask = compare(reshape(document, {length, 1}), Comparison::kEqual, document)});
    return x + reshape(mixed, x.shape()) + ffn_(h, pass);
  }

 private:
  LayerNorm norm_;
  Linear qkv_;
  FeedForward ffn_;
};

// In place of the Python package's templates: each message, and after an answer the end token.
class PlainChat : public Libraries {
  std::string render_chat(const std::string& /*chat_template*/, const std::string& messages,
                          const std::string& variables, bool /*asking*/) const override {
    std::string text;
    for (const Json& message : Json::parse(messages)) {
      text += message["content"].get<std::string>();
      text += message["role"] == "assistant" ? Json::parse(variables).value("eos_token", "") : ":";
    }
    return text;
  }
};

struct Recipe {
  const char* name;
  const char* config;  // a shipped one, or "" for the tiny one
  Strings settings;
  const char* rows = "";  // the file, if it is not the text
  // Settings of a tiny model that is first trained on the CPU, and the key that is given its path.
  Strings base;
  const char* base_key = "init_from";
};

void PrintTo(const Recipe& recipe, std::ostream* out) { *out << recipe.name; }  // NOLINT

class GpuRuns : public FolderTest {
 protected:
  GpuRuns() {
    [[maybe_unused]] static const bool registered = (register_block<PackedBlock>("packed"), true);
    static const PlainChat chat;
    supply_libraries(chat);
    std::map<std::string, std::string> files = {{"classes.csv", "text,label\n"},
                                                {"label-sets.csv", "text,labels\n"},
                                                {"judged.csv", "query,passage,label\n"},
                                                {"scored.csv", "text,pair,similarity\n"},
                                                {"pairs.csv", "text,pair\n"},
                                                {"translated.csv", "source,target\n"},
                                                {"preferred.csv", "prompt,chosen,rejected\n"},
                                                {"prompts.csv", "prompt\n"}};
    const Strings words = {"cat", "king", "moon", "a boat"};
    for (int i = 0; i < 12; ++i) {
      const std::string &a = words[i % 4], &b = words[i / 4];
      files["classes.csv"] += fmt::format("{} {},{}\n", a, b, words[i % 3]);
      files["label-sets.csv"] += fmt::format("{} {},{};{}\n", a, b, "xy"[i % 2], "uvw"[i % 3]);
      files["judged.csv"] += fmt::format("{},{},{}\n", a, b, i / 4 % 2);
      files["scored.csv"] += fmt::format("{0} {1},{1}{0},{2}\n", a, b, i / 12.0);
      files["pairs.csv"] += fmt::format("{0} {1},{1}{0}\n", a, b);
      files["translated.csv"] += fmt::format("{0} {1},{1}{0}\n", a, b);
      files["preferred.csv"] += fmt::format("{0} {1},{1},{0}s\n", a, b);
      files["prompts.csv"] += fmt::format("{} {}\n", a, b);
      files["words.conll"] +=
          fmt::format("the O\n{}{} B-{}\n\n", words[i % 3], b + std::string(i / 3 % 2, 's'), i % 2);
    }
    for (const auto& [name, text] : files) write(name, text);
  }

  fs::path train_on_the_cpu(Strings settings) const {
    settings.insert(settings.begin(), {"train.eval_every=0", "data.validation_fraction=0.009"});
    return train(load_config(tiny_, settings), {at("base")}).folder;
  }

  // Calls `use` with the setting of each device.
  static void expect_same(const std::function<OrderedJson(const std::string& device)>& use,
                          double tolerance = 1e-3) {
    const OrderedJson expected = use("train.device=cpu");
    expect_same_results(use("train.device=cuda"), expected, tolerance);
  }

  fs::path tiny_ = write_tiny_config();
};

class GpuRecipes : public GpuRuns, public ::testing::WithParamInterface<Recipe> {};

TEST_P(GpuRecipes, LogWhatTheCpuLogs) {
  const Recipe& recipe = GetParam();
  const bool has_rows = *recipe.rows != 0;
  Strings settings = {"train.steps=3",
                      "train.batch_size=3",
                      "train.log_every=1",
                      "train.precision=f32",
                      "train.eval_every=0",
                      "schedule.warmup_steps=1",
                      "data.path=" + at(has_rows ? recipe.rows : "text.txt").string(),
                      has_rows ? "data.validation_fraction=0.3" : "data.validation_fraction=0.008"};
  if (!recipe.base.empty())
    settings.push_back(
        fmt::format("{}={}", recipe.base_key, train_on_the_cpu(recipe.base).string()));
  settings.insert(settings.end(), recipe.settings.begin(), recipe.settings.end());
  const fs::path config = *recipe.config != 0 ? recipe.config : tiny_;
  const auto run_on = [&](const std::string& device) {
    settings.push_back(device);
    const fs::path folder = train(load_config(config, settings), {at(device)}).folder;
    OrderedJson logged = {{"summary", OrderedJson::parse(read_file(folder / "summary.json"))}};
    for (const fs::path& file : fs::directory_iterator(folder)) {
      if (file.extension() != ".jsonl") continue;
      for (const std::string& line : split_lines(read_file(file)))
        logged[file.stem()].push_back(OrderedJson::parse(line));
    }
    EXPECT_GE(logged["metrics"].size(), 3U);
    double moved = 0;
    for (const OrderedJson& line : logged["metrics"]) moved += line.value("grad_norm", 0.0);
    EXPECT_GT(moved, 0) << "it learns nothing";
    return logged;
  };
  // A head's fit stops within a millionth of its least loss, and so leaves its weights open by the
  // root of that, or more.
  expect_same(run_on, load_config(config, settings).train.fit_head_below > 0 ? 1e-2 : 1e-3);
}

std::vector<Recipe> recipes() {
  // The induction head starts one gain with a gradient of exactly 0, and with its usual eps, Adam
  // would make a whole step of the rounding error.
  const Strings pretrain = {"optimizer.eps=1e-4", "model.layers=2",      "model.heads=2",
                            "model.head_size=16", "model.width=32",      "model.ffn_width=32",
                            "model.context=16",   "data.vocab_size=270", "train.sample_tokens=4"};
  const Strings encoder = {"model.family=encoder", "model.layers=1", "model.context=24",
                           "model.init=fan_in", "train.steps=2"};
  const Strings talker = {"data.tokenizer=byte", "model.layers=1", "model.context=32",
                          "model.positions=rope"};
  return {
      {"pretrain", "pretrain", pretrain},
      {"pretrain_best", "pretrain-best", pretrain},
      {"gpt_neox",
       "",
       {"model.parallel_residual=true", "model.positions=rope", "model.rope_fraction=0.5",
        "model.activation=gelu"}},
      {"modernbert",
       "",
       {"model.family=encoder", "model.first_norm=false", "model.embedding_norm=true",
        "model.activation=geglu_exact", "model.positions=rope", "model.window=[0,3]",
        "model.bias=false"}},
      {"mpnet",
       "",
       {"model.family=encoder", "model.relative_bias=true", "model.norm_placement=post",
        "model.embedding_norm=true"}},
      {"bart",
       "",
       {"model.family=encoder_decoder", "objective.kind=pairs", "model.layers=1",
        "model.embedding_norm=true", "model.norm_placement=post", "model.head_bias=true"},
       "translated.csv"},
      {"ramp",
       "",
       {"schedule.decay=ramp", "schedule.ramp_factor=3", "model.norm_placement=none",
        "model.layer_scale=0", "model.attention_gate=element", "diagnostics.every=2"}},
      {"sharpness",
       "",
       {"diagnostics.sharpness=true", "model.layers=1", "model.context=4", "model.width=8"}},
      {"own_block", "", {"model.block=packed", "train.recompute=true", "train.sample_tokens=4"}},
      {"classify",
       "",
       {"objective.kind=classify", "model.family=encoder", "model.pooler=transform",
        "train.micro_batch_size=2"},
       "classes.csv"},
      {"tag",
       "",
       {"objective.kind=tag", "model.family=encoder", "train.micro_batch_size=2"},
       "words.conll"},
      {"contrastive",
       "",
       {"objective.kind=contrastive", "model.family=encoder", "train.micro_batch_size=2"},
       "pairs.csv"},
      {"pairs",
       "",
       {"objective.kind=pairs", "model.context=28", "train.micro_batch_size=2"},
       "translated.csv"},
      {"fitted_head", "tasks/classify", {}, "classes.csv", encoder},
      {"fitted_tagger", "tasks/tag", {}, "words.conll", encoder},
      {"multi_label", "tasks/classify", {"objective.loss=multi_label"}, "label-sets.csv", encoder},
      {"rerank", "tasks/rerank", {}, "judged.csv", encoder},
      {"scored_pairs", "tasks/embed", {}, "scored.csv", encoder},
      {"embedder_of_classes", "tasks/embed", {}, "classes.csv", encoder},
      {"dpo",
       "tasks/dpo",
       {"lora.rank=2", "optimizer.lr=0.01", "objective.sft_weight=0.1", "train.sample_tokens=3"},
       "preferred.csv",
       talker},
      {"grpo",
       "tasks/grpo",
       {"lora.rank=2", "optimizer.lr=0.01", "objective.reward=pattern", "objective.pattern=^[a-r]",
        "objective.beta=0.1", "objective.group_size=3", "objective.max_tokens=4",
        "train.sample_tokens=0"},
       "prompts.csv",
       talker},
      {"distill",
       "tasks/distill",
       {"model.layers=1", "model.heads=2", "model.width=8", "model.context=16",
        "objective.beta=0.5", "objective.label_weight=0.2", "train.sample_tokens=0"},
       "",
       {"model.layers=1"},
       "objective.teacher"},
  };
}
INSTANTIATE_TEST_SUITE_P(Shipped, GpuRecipes, ::testing::ValuesIn(recipes()),
                         ::testing::PrintToStringParamName());

TEST_F(GpuRuns, PromptsOfManyLengthsShareABatch) {
  const fs::path folder = train_on_the_cpu({"model.positions=rope"});
  expect_same([&](const std::string& device) {
    const Strings prompts = {"The cat sees", "A", "One king "};
    Strings written(prompts.size());
    Model::load(folder, {device})
        .sample(prompts, {8, {.temperature = 0.8}},
                [&](int64_t row, const std::string& piece) { written[row] += piece; });
    EXPECT_THAT(written, ::testing::Each(::testing::SizeIs(8)));
    return OrderedJson(written);
  });
}

TEST_F(GpuRuns, ZeroShotScores) {
  const fs::path folder = train_on_the_cpu({});
  for (
      const char* rows :
      {R"([{"context": "The cat", "continuation": "sees"}, {"context": "A sailor follows the", "continuation": "moon"}])",
       R"([{"context": "A", "choices": ["king", "gnik", "sees a"], "gold": 0}, {"context": "One cat", "choices": ["boat", "sees"], "gold": 1}])"}) {
    expect_same([&](const std::string& device) {
      return evaluate_zero_shot(Model::load(folder, {device}),
                                zero_shot_rows_of(OrderedJson::parse(rows)));
    });
  }
}

TEST_F(GpuRuns, TheLabsLayersAndProbe) {
  const fs::path folder = train_on_the_cpu({"model.layers=3"});
  expect_same([&](const std::string& device) {
    return layers_json(study_layers(Model::load(folder, {device}), {.map_tokens = 16}));
  });
  expect_same([&](const std::string& device) {
    const Config config = load_config(tiny_, {device, "model.vocab_size=11", "train.batch_size=1"});
    return OrderedJson::parse(
        probe_json(probe_each(config, {"2"}, {"scaled", "mix", "hybrid", "keel"}, 1)));
  });
}

}  // namespace
}  // namespace tapeformer
