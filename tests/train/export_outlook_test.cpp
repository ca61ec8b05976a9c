// What is said of a model's exports before it is trained, and what goes beside a GGUF file.

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/io/json.h"
#include "train/models/export.h"
#include "train/runs/info.h"
#include "train/runs/run.h"

namespace tapeformer {
namespace {

class Outlook : public FolderTest {
 protected:
  Request request(std::vector<std::string> settings) {
    settings.insert(settings.begin(), "train.steps=1");
    return load_config(write_tiny_config(), settings);
  }

  const std::vector<std::string> qwen3_with_bpe_ = {
      "model.norm=rmsnorm", "model.activation=swiglu", "model.positions=rope", "model.qk_norm=head",
      "model.bias=false",   "data.tokenizer=bpe",      "data.vocab_size=270"};
};

TEST_F(Outlook, ARunsFirstLinesNameTheSettingThatStandsInTheWay) {
  write_tiny_config();
  const Outcome outcome = shell("tapeformer train tiny.yaml train.steps=1 model.activation=relu");
  EXPECT_THAT(outcome.err, HasSubstr("it will export as hf (mlx-lm cannot run it"));
  EXPECT_THAT(outcome.err, HasSubstr("), onnx. Not as gguf"));
  EXPECT_THAT(outcome.err, HasSubstr("model.activation is relu, where it needs gelu_tanh"));
}

TEST_F(Outlook, InfoOnAConfigForetellsWhichExportsOfItsRunSucceed) {
  int runs = 0;
  for (const std::vector<std::string>& settings :
       {std::vector<std::string>{"data.tokenizer=word"}, {"model.window=4"}, qwen3_with_bpe_}) {
    const OrderedJson before = config_info(request(settings));
    const std::string name = std::to_string(++runs);
    train(request(settings), {at(name)});
    const OrderedJson after = model_info(open_model(at(name)));
    for (const char* key : {"export_formats", "export_obstacles", "export_caveats"})
      EXPECT_EQ(after[key], before[key]);
    for (const std::string format : {"hf", "gguf", "onnx"}) {
      const std::string outcome =
          message_of([&] { export_model(open_model(at(name)), format, at(name + format)); });
      EXPECT_THAT(outcome,
                  HasSubstr(before["export_obstacles"].value(format, "nothing was thrown")));
    }
  }
}

TEST_F(Outlook, NoStockTypeTakesAnOptionThatItLacks) {
  for (const std::string setting :
       {"norm_placement=mix", "norm_placement=hybrid", "norm_placement=keel", "norm=dyt",
        "residual=hc", "attention_gate=head", "logit_cap=30", "attention_cap=50"}) {
    std::vector<std::string> settings = qwen3_with_bpe_;
    settings.push_back("model." + setting);
    const OrderedJson info = config_info(request(settings));
    const std::string key = "model." + setting.substr(0, setting.find('=')) + " is ";
    EXPECT_THAT(info["export_obstacles"].value("gguf", ""), HasSubstr(key));
    EXPECT_THAT(info["export_obstacles"].value("hf", info["export_caveats"].value("hf", "")),
                HasSubstr(key));
  }
}

TEST_F(Outlook, EachShortWayToATypeIsNamed) {
  const auto gguf_obstacles = [&](const std::vector<std::string>& more) {
    std::vector<std::string> settings = qwen3_with_bpe_;
    settings.insert(settings.end(), more.begin(), more.end());
    return config_info(request(settings))["export_obstacles"].value("gguf", "");
  };
  EXPECT_THAT(gguf_obstacles({"model.experts=4", "model.active_experts=1"}),
              HasSubstr("qwen3_moe, but model.active_experts is 1, where it needs 2 or more"));
  EXPECT_EQ(gguf_obstacles({"model.experts=4", "model.active_experts=2"}), "");
  EXPECT_THAT(gguf_obstacles({"model.bias=true"}),
              HasSubstr("qwen3, but model.bias is true, where it needs false"));
  EXPECT_EQ(gguf_obstacles({"model.block=speedrun", "model.tie_embeddings=false"}),
            "The nearest type is qwen3, but model.block is speedrun, where it needs standard");
}

TEST_F(Outlook, AReaderThatWouldBeWrongIsNamedBeforeTrainingAndAtExport) {
  std::vector<std::string> settings = qwen3_with_bpe_;
  EXPECT_FALSE(config_info(request(settings))["export_caveats"].contains("hf"));
  settings.emplace_back("model.activation=geglu");
  const std::string caveat = config_info(request(settings))["export_caveats"].value("hf", "");
  EXPECT_THAT(caveat,
              HasSubstr("mlx-lm would give wrong results, as it needs model.activation=swiglu"));
  train(request(settings), {at("run")});
  EXPECT_THAT(shell("tapeformer export run --format hf --out hf").err, HasSubstr(caveat));
}

TEST_F(Outlook, ThereIsNoModelfileWhereOllamaWouldReadOtherTokens) {
  train(request({}), {at("plain")});
  export_model(open_model(at("plain")), "gguf", at("m.gguf"));
  EXPECT_THAT(read("m.Modelfile"), HasSubstr("FROM \"./m.gguf\""));

  EXPECT_THAT(config_info(request(qwen3_with_bpe_))["export_caveats"].value("gguf", ""),
              HasSubstr("data.bpe_pattern=qwen2"));
  train(request(qwen3_with_bpe_), {at("qwen")});
  EXPECT_THAT(shell("tapeformer export qwen --format gguf --out m.gguf").err,
              HasSubstr("no Modelfile for Ollama"));
  EXPECT_FALSE(std::filesystem::exists(at("m.Modelfile")));
}

TEST_F(Outlook, AModelfileOfTheUsersOwnIsKept) {
  train(request({}), {at("run")});
  write("m.Modelfile", "FROM ./m.gguf\n");
  EXPECT_EQ(shell("tapeformer export run --format gguf --out m.gguf").status, 2);
  EXPECT_EQ(read("m.Modelfile"), "FROM ./m.gguf\n");
}

TEST_F(Outlook, AnExportReplacesItsModelfileOrModellingFileOnlyIfUnedited) {
  train(request({}), {at("stock")});
  train(request({"model.logit_cap=30"}), {at("own")});
  for (const auto& [run, format, out, file] : {std::tuple("stock", "gguf", "m.gguf", "m.Modelfile"),
                                               {"own", "hf", "hf", "hf/modeling_tapeformer.py"}}) {
    const auto export_run = [this, format = format, out = out](const char* name) {
      export_model(open_model(at(name)), format, at(out));
    };
    export_run(run);
    export_run(run);
    const std::string edited = read(file) + "# mine\n";
    write(file, edited);
    for (const char* next : {run, "stock"})  // a stock type would delete a modelling file
      EXPECT_THAT(message_of([&] { export_run(next); }), HasSubstr("has been edited"));
    EXPECT_EQ(read(file), edited);
    std::filesystem::remove(at(file));
    export_run(run);
    EXPECT_TRUE(std::filesystem::exists(at(file)));
  }
}

}  // namespace
}  // namespace tapeformer
