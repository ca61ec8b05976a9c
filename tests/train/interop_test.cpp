// What export and import do with bad input. tests/interop checks good output in the real readers.

#include <cmath>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/formats/number_formats.h"
#include "train/io/json.h"
#include "train/models/export.h"
#include "train/runs/run.h"

namespace tapeformer {
namespace {

class Exported : public FolderTest {
 protected:
  Exported() {
    train(load_config(write_tiny_config(), {"train.steps=2"}), {at("run")});
    export_model(open_model(at("run")), "hf", at("hf"), "f32");
  }

  // What importing says while one file holds these bytes.
  std::string refusal_with(const std::string& name, const std::string& bytes) const {
    const std::string good = read("hf/" + name);
    write("hf/" + name, bytes);
    std::string message = message_of([&] { load_transformer(open_model(at("hf"))); });
    write("hf/" + name, good);
    return message;
  }
  std::string refusal_with_key(const std::string& key, const Json& value) const {
    Json config = Json::parse(read("hf/config.json"));
    config[key] = value;
    return refusal_with("config.json", config.dump());
  }
};

TEST_F(Exported, AnUnsupportedSettingIsNamed) {
  EXPECT_THAT(refusal_with_key("model_type", "mamba"),
              HasSubstr("config.json: model_type: \"mamba\" is not supported"));
  EXPECT_THAT(refusal_with_key("activation_function", "mish"),
              HasSubstr("activation_function: \"mish\""));
  EXPECT_THAT(refusal_with_key("scale_attn_by_inverse_layer_idx", true),
              HasSubstr("scale_attn_by_inverse_layer_idx"));
  EXPECT_THAT(refusal_with_key("n_head", 0), HasSubstr("n_head is 0"));
  EXPECT_THAT(refusal_with_key("n_layer", 1'000'000), HasSubstr("from 1 to 10000"));
}

TEST_F(Exported, AMissingOrMisshapenTensorIsNamedBeforeMemoryIsTaken) {
  EXPECT_THAT(refusal_with_key("n_layer", 3), HasSubstr("lacks the tensor transformer.h.2."));
  EXPECT_THAT(refusal_with_key("n_embd", 1 << 20), HasSubstr("wte.weight is [24, 16]"));
}

TEST_F(Exported, ACutOffFileOrAShardOutsideTheFolderIsRefused) {
  const std::string bytes = read("hf/model.safetensors");
  for (const size_t size : {size_t{3}, size_t{100}, bytes.size() - 1}) {
    EXPECT_THAT(refusal_with("model.safetensors", bytes.substr(0, size)),
                AllOf(HasSubstr("model.safetensors"), HasSubstr("cut short")));
  }
  EXPECT_THAT(refusal_with("model.safetensors", "version https://git-lfs"),
              HasSubstr("not a safetensors file"));
  fs::rename(at("hf/model.safetensors"), at("outside"));
  write("hf/model.safetensors.index.json", R"({"weight_map": {"a": "../outside"}})");
  EXPECT_THAT(message_of([&] { open_model(at("hf")); }), HasSubstr("is not a file in this folder"));
}

TEST_F(Exported, WithoutAUsableTokenizerTheModelWorksFromIds) {
  write("hf/tokenizer.json", R"({"model": {"type": "Unigram", "vocab": []}})");
  EXPECT_EQ(shell("tapeformer logits hf --ids 1,2 --out a.npy").status, 0);
  EXPECT_THAT(shell("tapeformer sample hf").err,
              AllOf(HasSubstr("from ids only"), HasSubstr("Unigram")));
}

TEST_F(Exported, AFailedExportLeavesNothingAndOnlyAnExportIsReplaced) {
  for (const std::string format : {"hf", "gguf", "onnx"}) {
    EXPECT_EQ(shell("ulimit -f 9; tapeformer export run --out new/a --format " + format).status, 1);
    EXPECT_TRUE(fs::is_empty(at("new")));
  }
  EXPECT_EQ(shell("tapeformer export run --format hf --out hf/").status, 0);
  EXPECT_EQ(shell("tapeformer export run --format hf --out run").status, 2);
  EXPECT_EQ(shell("tapeformer export run --format gguf --out run/last.ckpt").status, 2);
}

TEST_F(Exported, TheLlamaCommandStaysWithinThePositions) {
  const Outcome outcome = shell("tapeformer export run --format gguf --out \"it's.gguf\"");
  EXPECT_THAT(outcome.out, HasSubstr(R"(-m 'it'\''s.gguf' -p 'The' -n 13 )"));
  EXPECT_THAT(outcome.err, HasSubstr("beside it it's.Modelfile"));
}

TEST(Export, AnyKeyThatAnArchitectureDoesNotKnowRulesItOut) {
  EXPECT_THAT(export_formats({.vocab_size = 9}, nullptr), ElementsAre("hf", "gguf", "onnx"));
  EXPECT_THAT(export_formats({.vocab_size = 9, .activation = Activation::kGelu}, nullptr),
              ElementsAre("hf", "onnx"));
  for (const ModelConfig& model : {ModelConfig{.kv_heads = 2, .vocab_size = 9},
                                   {.vocab_size = 9, .final_norm = false},
                                   {.vocab_size = 9, .residual = ResidualKind::kNone},
                                   {.vocab_size = 9, .window = {8}},
                                   {.vocab_size = 9, .head_bias = true}}) {
    EXPECT_THAT(export_formats(model, nullptr), ElementsAre("hf", "onnx"));
  }
}

TEST(NumberFormats, EveryFiniteF16RoundTripsAndTiesRoundToEven) {
  std::vector<uint16_t> all;
  for (uint16_t bits = 0; bits < 0x7C00; ++bits)
    all.insert(all.end(), {bits, static_cast<uint16_t>(bits | 0x8000)});
  const std::string_view bytes = bytes_of(std::span(all));
  const Tensor wide = decode_numbers(bytes, NumberFormat::kF16, {std::ssize(all)});
  EXPECT_EQ(wide.floats()[2], 0x1p-24F);
  EXPECT_EQ(wide.floats().back(), -65504);
  EXPECT_TRUE(encode_numbers(wide, NumberFormat::kF16, "all") == bytes);
  const std::string ties =
      encode_numbers(Tensor::from_floats({2}, {2049, 2051}), NumberFormat::kF16, "ties");
  EXPECT_THAT(decode_numbers(ties, NumberFormat::kF16, {2}).to_vector(), ElementsAre(2048, 2052));
  EXPECT_THAT(
      message_of([] { encode_numbers(Tensor::full({1}, 7e4F), NumberFormat::kF16, "big"); }),
      HasSubstr("big holds 70000"));
}

}  // namespace
}  // namespace tapeformer
