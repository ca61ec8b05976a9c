// What a model comes with. tests/interop/test_usage.py checks the exports in their real readers.

#include <cmath>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/io/json.h"
#include "train/models/export.h"
#include "train/runs/run.h"

namespace tapeformer {
namespace {

class Described : public FolderTest {
 protected:
  Described() {
    write_tiny_config();
    Json tokenizer =
        Json::parse(Tokenizer::bytes()
                        .with_special_tokens({"<|endoftext|>", "<go>", "<mid>", "<stop>"})
                        .json());
    tokenizer["post_processor"] = Json::parse(R"({"type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<go>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<go>": {"ids": [257]}}})");
    write("t/tokenizer.json", tokenizer.dump());
    write("t/tokenizer_config.json",
          R"({"eos_token": {"content": "<stop>"}, "chat_template": "mine"})");
    std::string documents;
    for (int i = 0; i < 60; ++i) documents += "{\"text\": \"ab<mid>c\"}\n";
    write("docs.jsonl", documents);
    std::string text;
    for (int i = 0; i < 9; ++i) text += "ab<mid>c<stop><go>";
    write("v.txt", text);
  }

  Request config(Strings settings) const {
    settings.push_back("data.tokenizer=" + at("t").string());
    return load_config(at("tiny.yaml"), settings);
  }
};

TEST_F(Described, TrainingAndSamplingPutTheSameTokensAroundATextAndOnlyItsEndStopsIt) {
  const Request documents =
      config({"data.path=" + at("docs.jsonl").string(), "train.steps=150", "data.deduplicate=false",
              "data.validation_path=" + at("v.txt").string()});
  const RunSetup run = set_up_run(documents);
  const Tokenizer& tokenizer = run.task->tokenizer();
  EXPECT_THAT(tokenizer.decode(run.training->at(0).tokens),
              ::testing::StartsWith("ab<mid>c<stop><go>ab"));
  EXPECT_EQ(tokenizer.decode(run.task->prompting().prompt({'a'}).tokens), "<go>a");
  train(documents, {at("a")});
  EXPECT_EQ(shell("tapeformer sample a --prompt a --temperature 0").out, "ab<mid>c\n");
}

TEST_F(Described, APairsTemplateIsItsPrompt) {
  write("p.jsonl", R"({"source": "q", "target": "a"})");
  const std::string path = at("p.jsonl");
  const std::string held = write("v.jsonl", R"({"source": "a", "target": "q"})");
  const RunSetup run = set_up_run(
      config({"objective.kind=pairs", "data.path=" + path, "data.validation_path=" + held}));
  EXPECT_EQ(run.task->tokenizer().decode(run.training->at(0).tokens), "<go>q<sep>a");
  EXPECT_THAT(run.task->prompting().chat_template(),
              HasSubstr(R"({{ "<go>" }}{{ message['content'] }}{{ "<sep>" }})"));
}

TEST_F(Described, ANewTokensRowStartsAtTheMeanOfTheOthers) {
  train(load_config(at("tiny.yaml"), {"model.tie_embeddings=false"}), {at("a")});
  const std::string path = write("p.jsonl", R"({"source": "a", "target": "e"})");
  const std::string held = write("v.jsonl", R"({"source": "e", "target": "a"})");
  const RunSetup run = set_up_run(
      load_config(at("tiny.yaml"), {"init_from=" + at("a").string(), "objective.kind=pairs",
                                    "data.path=" + path, "data.validation_path=" + held}));
  for (const char* name : {"embedding.weight", "head.weight"}) {
    const Var rows = run.model->parameters().find(name);
    const int64_t old = rows.shape()[0] - 2;
    EXPECT_LT(largest_difference(mean(slice(rows, 0, 0, old), 0).value(),
                                 slice(rows, 0, old + 1, old + 2).value()),
              1e-6);
  }
}

TEST_F(Described, WhatWouldNotLoadIsRefusedByName) {
  const auto refusal = [&](const std::string& settings, const std::string& format) {
    const Outcome outcome = shell(
        "rm -rf a; tapeformer train $CONFIGS/llama-tiny.yaml data.path=text.txt model.context=8 "
        "--stop-after 1 --out a " +
        settings + "; tapeformer export a --out b --format " + format);
    EXPECT_EQ(outcome.status, 2);
    return outcome.err;
  };
  EXPECT_THAT(shell("tapeformer info $CONFIGS/llama-tiny.yaml data.path=text.txt model.context=8 "
                    "model.heads=6 model.head_size=16 model.bias=true")
                  .out,
              HasSubstr("a multiple of model.heads (6)"));
  EXPECT_THAT(refusal("model.layers=513 model.width=8 model.heads=2 model.ffn_width=2", "gguf"),
              HasSubstr("model.layers is 513"));

  train(config({}), {at("nan")});
  const StoredModel stored = open_model(at("nan"));
  const std::unique_ptr<Transformer> model = load_transformer(stored);
  model->parameters().find("decoder.final_norm.bias").var().value().mutable_floats()[1] = NAN;
  save_model(at("nan.ckpt"), stored, *model);
  for (const char* format : {"hf", "gguf", "onnx"}) {
    EXPECT_THAT(message_of([&] { export_model(open_model(at("nan.ckpt")), format, at("b")); }),
                HasSubstr(".bias holds a value that is not finite"));
  }
}

TEST_F(Described, AGgufExportSaysThatLlamaCppExpectsComposedText) {
  Json tokenizer = Json::parse(read("t/tokenizer.json"));
  tokenizer["normalizer"] = {{"type", "NFC"}};
  write("t/tokenizer.json", tokenizer.dump());
  train(config({"train.steps=1", "model.activation=gelu_tanh"}), {at("a")});
  const Outcome outcome = shell("tapeformer export a --format gguf --out a.gguf");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr("NFC"));
}

TEST_F(Described, AnActivationThatWeLackIsRefusedWithThoseThatWeHave) {
  write("m/config.json", R"({"model_type": "marian", "vocab_size": 9, "d_model": 8,
      "decoder_layers": 1, "encoder_layers": 1, "decoder_attention_heads": 2,
      "decoder_ffn_dim": 8, "activation_function": "swish"})");
  EXPECT_THAT(message_of([&] { open_model(at("m")); }),
              HasSubstr("activation_function: \"swish\" is not supported, only relu, gelu, "));
}

// A fine-tune, on windows of 8, of an imported model of context 16 with a tensor that we do not
// use.
TEST_F(Described, AVersion2CheckpointOpensWhole) {
  const StoredModel stored = open_model(fs::path(SOURCE_FOLDER) / "tests/fixtures/version2.ckpt");
  EXPECT_EQ(stored.config.example_length(), 8);
  EXPECT_EQ(stored.config.model.context, 16);
  const Var logits = (*load_transformer(stored))({{Tensor::from_ints({1, 16}, Ids(16, 3))}});
  EXPECT_NEAR(logits.value().floats().back(), 0.06791, 1e-4);  // as transformers gives
  export_model(stored, "hf", at("hf"));
  EXPECT_THAT(read("hf/model.safetensors"), HasSubstr("\"score.weight\""));
  EXPECT_EQ(read("hf/chat_template.jinja"), "{{ messages[0].content }}");
}

}  // namespace
}  // namespace tapeformer
