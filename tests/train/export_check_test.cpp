// What an export refuses to write, and to replace.

#include "train/models/export_check.h"
#include "autograd/onnx_builder.h"
#include "autograd/tape.h"
#include "nn/block.h"
#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/io/json.h"
#include "train/models/export.h"
#include "train/models/exporters.h"
#include "train/runs/run.h"

namespace tapeformer {
namespace {

class CheckedExport : public FolderTest {
 protected:
  CheckedExport() {
    train(load_config(write_tiny_config(), {"train.steps=2", "data.tokenizer=byte"}), {at("run")});
    export_model(open_model(at("run")), "hf", at("hf"));
  }

  std::string refusal(const StoredModel& source, const char* format, const char* out) const {
    return message_of([&] { export_model(source, format, at(out)); });
  }
};

TEST_F(CheckedExport, AFolderThatAnswersOtherwiseFailsItsCheck) {
  StoredModel source = open_model(at("run"));
  Tensor expected = probe_outputs(*load_transformer(source));
  const auto verdict = [&](NumberFormat format) {
    return message_of([&] { check_read_back(at("hf"), source, expected, format); });
  };
  EXPECT_EQ(verdict(NumberFormat::kF32), "nothing was thrown");
  for (float& logit : expected.mutable_floats()) logit *= 1.005F;
  EXPECT_THAT(verdict(NumberFormat::kF32), HasSubstr("its outputs are off by 0.5%"));
  EXPECT_EQ(verdict(NumberFormat::kF16), "nothing was thrown");
  source.tokenizer = source.tokenizer->closed_with(0);
  EXPECT_THAT(verdict(NumberFormat::kF16), HasSubstr("its tokenizer gives other ids"));
}

TEST_F(CheckedExport, AnExportThatFailsItsCheckReplacesNothing) {
  const std::string before = read("hf/tokenizer_config.json");
  StoredModel source = open_model(at("run"));
  source.metadata.files["tokenizer_config.json"] = R"({"added_tokens_decoder": {"x": 1}})";
  EXPECT_THAT(refusal(source, "hf", "hf"), HasSubstr("read back"));
  EXPECT_EQ(read("hf/tokenizer_config.json"), before);
}

TEST_F(CheckedExport, ItsOwnSourceIsKeptThroughAnyLink) {
  fs::create_directory_symlink("hf", at("link"));
  fs::create_directory(at("view"));
  for (const fs::path& file : fs::directory_iterator(at("hf")))
    fs::create_symlink(file, at("view") / file.filename());
  const std::string before = read("hf/model.safetensors");
  for (const char* words :
       {"hf --out hf", "hf --out link/", "link --out run/../hf", "view --out hf"}) {
    const Outcome outcome =
        shell(std::string("tapeformer export --format hf --dtype f16 ") + words);
    EXPECT_THAT(outcome.err, HasSubstr("which this model is read from")) << words;
  }
  EXPECT_TRUE(read("hf/model.safetensors") == before);
}

TEST_F(CheckedExport, NoFormatReplacesAFileOrAFolderOfTheUsers) {
  write("notes.txt", "mine");
  for (const Exporter& exporter : exporters()) {
    for (const std::filesystem::path& out : {at("notes.txt"), at("run")})
      EXPECT_THROW(exporter.check_is_earlier_export(out), InputError) << exporter.name;
    EXPECT_NO_THROW(exporter.check_is_earlier_export(at("new"))) << exporter.name;
  }
}

TEST_F(CheckedExport, ARefusalNamesWhatWouldWork) {
  const StoredModel source = open_model(at("run"));
  EXPECT_THAT(refusal(source, "peft", "new"), HasSubstr("lora.rank. It can be exported as hf or"));
  EXPECT_THAT(message_of([&] { export_model(source, "onnx", at("new"), "q8_0"); }),
              HasSubstr("--format onnx has no --dtype q8_0. Use f32 or f16 or bf16"));
}

// A block of one custom op, which has the name of a built-in one.
template <bool kHasForm>
struct CopyingBlock : Module {
  CopyingBlock(const Module& parent, std::string_view name, const ModelConfig& /*config*/,
               const BlockOptions& /*options*/)
      : Module(parent, name) {}

  Var operator()(const Var& x, const Pass& /*pass*/) const {
    Op op{"gather", {x}};
    if (kHasForm) {
      op.onnx = [](OnnxBuilder& graph, const std::vector<std::string>& inputs) {
        return std::vector{graph.node("LeakyRelu", inputs, {{"alpha", 1.0F}})};
      };
    }
    return apply_op(op, x.value().clone(), [](const Gradients& g) { g.add(0, g.output()); });
  }
};

TEST_F(CheckedExport, ACustomOpIsExportedOnlyWithItsOnnxForm) {
  register_block<CopyingBlock<true>>("with_form");
  register_block<CopyingBlock<false>>("without_form");
  for (const std::string block : {"with_form", "without_form"})
    train(load_config(at("tiny.yaml"), {"train.steps=1", "model.block=" + block}), {at(block)});
  EXPECT_THAT(refusal(open_model(at("without_form")), "onnx", "m.onnx"),
              HasSubstr("the block without_form: the op gather has no ONNX form"));
  EXPECT_FALSE(std::filesystem::exists(at("m.onnx")));
  export_model(open_model(at("with_form")), "onnx", at("m.onnx"));
  EXPECT_NE(read("m.onnx").find("LeakyRelu"), std::string::npos);
}

TEST_F(CheckedExport, TheFilesThatItsRunReadAreKept) {
  ASSERT_EQ(shell("tapeformer export run --format onnx --out m.onnx").status, 0);
  train(load_config(at("tiny.yaml"),
                    {"train.steps=1", "data.tokenizer=" + at("m.tokenizer.json").string()}),
        {at("second")});
  EXPECT_THAT(refusal(open_model(at("second")), "onnx", "m.onnx"),
              HasSubstr("m.tokenizer.json, which this model's run reads"));
}

TEST_F(CheckedExport, ATokenizerThatWeCannotReadLosesItsCroppingOrIsRefused) {
  write("hf/tokenizer.json",
        R"({"model": {"type": "Unigram", "vocab": []}, "truncation": {"max_length": 3}})");
  const StoredModel source = open_model(at("hf"));
  export_model(source, "onnx", at("m.onnx"));
  EXPECT_THAT(read("m.tokenizer.json"), HasSubstr(R"("truncation":null)"));
  EXPECT_THAT(refusal(source, "gguf", "m.gguf"), HasSubstr("Unigram"));
}

TEST_F(CheckedExport, AGgufIsRefusedWhereLlamaCppWouldReadOrStopOtherwise) {
  const StoredModel source = open_model(at("run"));
  const Tokenizer plain = source.tokenizer->with_special_tokens({"<a>", "<b>", "<c>", "<d>"});
  const auto changed = [&](const char* place, const Json& value) {
    Json document = Json::parse(plain.json());
    document[Json::json_pointer(place)] = value;
    return Tokenizer(document.dump(), "the test's");
  };
  const Json lower_case = {{"type", "BertNormalizer"},
                           {"clean_text", false},
                           {"handle_chinese_chars", false},
                           {"lowercase", true}};
  for (const auto& [tokenizer, cause] :
       {std::pair(plain.with_roles({{"eos", {256, 257, 258, 259}}}), "4 end tokens"),
        {changed("/added_tokens/1/rstrip", true), "<b> swallows the spaces"},
        {changed("/normalizer", lower_case), "BertNormalizer"}}) {
    StoredModel other = source;
    other.tokenizer = tokenizer;
    EXPECT_THAT(refusal(other, "gguf", "m.gguf"), HasSubstr(cause));
  }
  EXPECT_FALSE(fs::exists(at("m.gguf")));
}

}  // namespace
}  // namespace tapeformer
