// The program, as a person or a script runs it.

#include <cmath>

#include "core/machine.h"
#include "tests/support.h"
#include "train/io/json.h"
#include "train/io/text.h"

namespace tapeformer {
namespace {

class Program : public FolderTest {
 protected:
  Program() { write_tiny_config(); }

  // The standard output of a line that must succeed.
  std::string output(const std::string& line) const {
    const Outcome outcome = shell(line);
    EXPECT_EQ(outcome.status, 0) << line << "\n" << outcome.err;
    return outcome.out;
  }
  // The message of a line that must be refused as bad input.
  std::string refusal(const std::string& line) const {
    const Outcome outcome = shell(line);
    EXPECT_EQ(outcome.status, 2) << line << "\n" << outcome.err;
    return outcome.err;
  }
};

TEST_F(Program, EveryCommandHasHelpWithAnExample) {
  const Strings names = split_lines(
      output("tapeformer --help | sed -n '/^subcommands:/I,/^$/p' | grep -oP '^  \\K[a-z]+'"));
  for (const std::string& name : names) {
    EXPECT_THAT(output("tapeformer " + name + " --help"),
                ::testing::ContainsRegex("Example:\n *tapeformer " + name));
  }
  EXPECT_GT(names.size(), 10U);
  EXPECT_THAT(refusal("tapeformer trian"), HasSubstr("trian"));
}

TEST_F(Program, CudaWithoutItsPluginIsRefusedBeforeAnythingIsWritten) {
  EXPECT_THAT(refusal("export TAPEFORMER_CUDA_PLUGIN=./absent.so; "
                      "tapeformer train tiny.yaml train.device=cuda --out run"),
              AllOf(HasSubstr("cuda"), HasSubstr("absent.so")));
  EXPECT_FALSE(fs::exists(at("run")));
}

TEST_F(Program, TrainsThenScoresSamplesAndTokenizes) {
  const Outcome first = shell("tapeformer train tiny.yaml");
  EXPECT_EQ(first.out, "runs/tiny-1\n");
  EXPECT_THAT(first.err, AllOf(HasSubstr("tokens/s"), HasSubstr("left"), Not(HasSubstr("\r"))));
  EXPECT_EQ(output("tapeformer train tiny.yaml --stop-after 3"), "runs/tiny-2\n");
  EXPECT_EQ(output("tapeformer train tiny.yaml --resume"), "runs/tiny-2\n");

  const Json summary = Json::parse(read("runs/tiny-2/summary.json"));
  const Json score =
      Json::parse(output("tapeformer eval runs/tiny-1/last.ckpt train.precision=f32 --json"));
  EXPECT_EQ(summary["status"], "completed");
  EXPECT_NEAR(score["loss"], summary["val_loss"], 1e-6);
  EXPECT_NEAR(score["bits_per_byte"], std::log2(score["perplexity"].get<double>()), 1e-9);
  EXPECT_EQ(Json::parse(output("tapeformer info runs/tiny-1 --json"))["parameters"]["total"],
            summary["parameters"]);

  const std::string sample = "tapeformer sample runs/tiny-1 --prompt 'The ' --tokens 40 ";
  EXPECT_EQ(output(sample).size(), 45U);
  EXPECT_NE(output(sample + "--seed 1"), output(sample + "--seed 2"));
  EXPECT_EQ(output(sample + "--temperature 0 --seed 1"), output(sample + "--top-k 1 --seed 2"));
  EXPECT_EQ(output("tapeformer sample runs/tiny-1 --prompt '' --tokens 5").size(), 6U);
  EXPECT_THAT(refusal("tapeformer sample runs/tiny-1 --prompt é"), HasSubstr("'é' (U+00E9)"));
  EXPECT_THAT(refusal(sample + "--top-p 2"), HasSubstr("--top-p: expected a number"));
  EXPECT_THAT(refusal(sample + "model.width=8"), HasSubstr("not model.width"));

  write("line.txt", "\n .A");
  EXPECT_EQ(output("tapeformer tokenize runs/tiny-1 --file line.txt"), "[0, 1, 2, 3]\n");
  EXPECT_EQ(Json::parse(output("tapeformer eval runs/tiny-1 --data line.txt --json"))["tokens"], 3);
  output(
      "tapeformer logits runs/tiny-1 --ids 1,2,3 --out a.npy && tapeformer logits runs/tiny-1 "
      "--prompt ' .A' --out b.npy");
  EXPECT_THAT(read("a.npy"), AllOf(HasSubstr("'shape': (3, "), ::testing::Eq(read("b.npy"))));
  EXPECT_THAT(refusal("tapeformer logits runs/tiny-1 --ids 1,999 --out c.npy"),
              HasSubstr("found '999'"));
}

TEST_F(Program, InfoSplitsGpt2sBlock) {
  const Json info = Json::parse(output("tapeformer info $CONFIGS/models/gpt2-small.yaml --json"));
  EXPECT_EQ(info["parameters"], Json::parse(R"({"total": 124439808, "active": 124439808,
      "trainable": 124439808, "block":
      {"attention": 2362368, "ffn": 4722432, "norms": 3072, "total": 7087872}})"));
  EXPECT_EQ(info["flops_per_token"], 6 * (12 * 12 * 768 * 768 + 50257 * 768 + 12 * 1024 * 768));
}

TEST_F(Program, BadInputLeavesNoFolderAndTooLargeAModelIsRefusedWithItsEstimate) {
  EXPECT_THAT(refusal("tapeformer train tiny.yaml data.path=gone.txt --out a"),
              HasSubstr("there is no file"));
  EXPECT_THAT(refusal("tapeformer train tiny.yaml model.width=262144 --out a"),
              AllOf(HasSubstr("GiB of memory"), HasSubstr("lower model.width")));
  EXPECT_THAT(
      refusal(
          "tapeformer bench $CONFIGS/models/gpt2-small.yaml model.layers=2 model.vocab_size=50304 "
          "train.batch_size=640000 train.micro_batch_size=null"),
      HasSubstr("train.micro_batch_size"));
  EXPECT_FALSE(fs::exists(at("a")));
}

TEST_F(Program, ASlipInOutCostsNoFile) {
  output(
      "tapeformer train tiny.yaml --out a; mkdir mine; cp tiny.yaml text.txt mine; cp tiny.yaml "
      "mine/config.yaml");
  for (const char* line : {"logits a --prompt a --out a/best.ckpt", "report a --out text.txt",
                           "export a --format onnx --out text.txt"}) {
    EXPECT_THAT(refusal(std::string("tapeformer ") + line), HasSubstr("left as it is"));
  }
  EXPECT_THAT(refusal("tapeformer train mine/config.yaml --out mine --resume"),
              HasSubstr("would overwrite"));
  shell("tapeformer train tiny.yaml optimizer.lr=1e30 --out diverged");
  EXPECT_THAT(refusal("tapeformer train tiny.yaml model.width=8 --out diverged --resume"),
              HasSubstr("model.width was 16"));
  output("tapeformer report a --out a.html && tapeformer report a --out a.html");
}

TEST_F(Program, ScoringNamesWhatIsWrongWithItsText) {
  output("tapeformer train tiny.yaml --out a; iconv -t utf-16le text.txt > wide.txt");
  EXPECT_THAT(refusal("tapeformer eval a --data wide.txt"), HasSubstr("data.encoding"));
  EXPECT_EQ(output("tapeformer eval a --data wide.txt data.encoding=utf-16le"),
            output("tapeformer eval a --data text.txt"));
  write("text.txt", "The cat\nThe Zebra\n");
  EXPECT_THAT(refusal("tapeformer eval a"), HasSubstr("has changed or moved"));
  EXPECT_THAT(refusal("tapeformer eval a --data text.txt"),
              HasSubstr("text.txt, line 2: the character 'Z'"));
}

TEST_F(Program, NewStreamsAndExpertsWorkInEveryCommand) {
  for (const std::string set :
       {"model.residual=mhc", "model.residual=attention", "model.experts=4"}) {
    output("rm -rf a; tapeformer train tiny.yaml --out a " + set +
           " && tapeformer sample a && tapeformer inspect a --prompt The --out a.html");
    EXPECT_THAT(output("tapeformer probe tiny.yaml --depths 2 --placements pre --json " + set),
                Not(HasSubstr("null")));
    EXPECT_THAT(shell("tapeformer export a --format hf --out b").err,
                AllOf(HasSubstr(set.substr(0, set.find('='))), HasSubstr("trust_remote_code")));
    EXPECT_THAT(refusal("tapeformer export a --format gguf --out b.gguf"),
                AllOf(HasSubstr(set.substr(0, set.find('='))), HasSubstr("as hf or onnx")));
  }
  EXPECT_NEAR(Json::parse(split_lines(read("a/metrics.jsonl"))[0])["balance_loss"], 2 * 0.01, 1e-3);
  const std::vector<double> load = Json::parse(read("a/diagnostics.jsonl"))["expert_load"][1];
  EXPECT_NEAR(load[0] + load[1] + load[2] + load[3], 1, 1e-9);
  EXPECT_THAT(read("a/report.html"), HasSubstr("share of the tokens"));
  const Json counts = Json::parse(output("tapeformer info a --json"))["parameters"];
  EXPECT_EQ(counts["total"].get<int>() - counts["active"].get<int>(),
            2 * 2 * (2 * 16 * 64 + 64 + 16));
}

TEST_F(Program, DivergenceExitsWith3) {
  EXPECT_EQ(shell("tapeformer train tiny.yaml optimizer.lr=1e30 --out a").status, 3);
  EXPECT_EQ(Json::parse(read("a/summary.json"))["status"], "diverged");
}

TEST_F(Program, ASignalSavesFirst) {
  for (const auto& [name, status] : {std::pair("INT", 130), {"TERM", 143}}) {
    const Outcome outcome = shell(
        fmt::format("tapeformer train tiny.yaml train.steps=1e9 train.eval_every=0 --out {0} &\n"
                    "while kill -0 $! && [ ! -s {0}/metrics.jsonl ]; do sleep 0.02; done; kill "
                    "-{0} $!; wait $!",
                    name));
    EXPECT_EQ(outcome.status, status) << outcome.err;
    const Json summary = Json::parse(read(name + std::string("/summary.json")));
    EXPECT_EQ(summary["status"], "interrupted");
    EXPECT_EQ(Json::parse(output(
                  fmt::format("tapeformer eval {} train.precision=f32 --json", name)))["loss"],
              summary["val_loss"]);
  }
}

TEST_F(Program, AFullDiskLeavesTheLastGoodCheckpoint) {
  output("tapeformer train tiny.yaml --out a --stop-after 7");
  const std::string saved = read("a/last.ckpt");
  const Outcome full = shell("ulimit -f 50; tapeformer train tiny.yaml --out a --resume");
  EXPECT_EQ(full.status, 1);
  EXPECT_THAT(full.err, HasSubstr("cannot write a/last.ckpt"));
  EXPECT_TRUE(read("a/last.ckpt") == saved);
  EXPECT_FALSE(fs::exists(at("a/last.ckpt.partial")));
}

TEST_F(Program, AReadOnlyFolderLeavesTheLastGoodCheckpoint) {
  output("tapeformer train tiny.yaml --out a --stop-after 7");
  const std::string saved = read("a/last.ckpt");
  const Outcome outcome = shell(  // root may write anywhere, unless it gives that right up
      "chmod -R a-w a; [ $UID = 0 ] && as='setpriv --bounding-set -dac_override'\n"
      "$as tapeformer train tiny.yaml --out a --resume; status=$?; chmod -R u+w a; exit $status");
  EXPECT_NE(outcome.status, 0);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("error: cannot"), HasSubstr("Permission denied")));
  EXPECT_TRUE(read("a/last.ckpt") == saved);
}

TEST_F(Program, AShippedConfigIsFoundByNameUnlessAFileHasThatName) {
  const std::string shipped = output("tapeformer info $CONFIGS/bench/tiny.yaml");
  EXPECT_EQ(output("tapeformer info bench/tiny"), shipped);
  write("mine.yaml", "extends: bench/tiny.yaml");
  EXPECT_EQ(output("tapeformer info mine.yaml"), shipped);
  write("bench/tiny.yaml", "model: {vocab_size: 7}");
  EXPECT_NE(output("tapeformer info mine.yaml"), shipped);
  EXPECT_THAT(refusal("tapeformer info bench/huge"), HasSubstr("bench/huge"));
}

TEST_F(Program, ThreadsAndPrecisionFollowTheMachine) {
  const std::string bench = "tapeformer bench tiny.yaml --seconds 0 --json ";
  const std::string one_core =
      "taskset -c $(grep -oP 'Cpus_allowed_list:\\s*\\K\\d+' /proc/self/status) ";
  EXPECT_EQ(Json::parse(output("unset OMP_NUM_THREADS; " + one_core + bench))["threads"], 1);
  const std::string avx2 = "unset TAPEFORMER_EMULATE_BF16; ONEDNN_MAX_CPU_ISA=AVX2 " + bench;
  EXPECT_EQ(Json::parse(output(avx2 + "train.precision=auto"))["precision"],
            has_int16_products() ? "int16" : "f32");
  EXPECT_THAT(refusal(avx2 + "train.precision=bf16"), HasSubstr("bf16 needs AVX-512 BF16"));
}

TEST_F(Program, AProfileCountsEachKernelsCalls) {
  std::map<std::string, int> calls;
  const Json result =
      Json::parse(output("tapeformer bench tiny.yaml --seconds 0 --profile --json"));
  for (const Json& row : result["profile"]) calls[row["op"]] = row["calls"];
  EXPECT_EQ(calls["linear backward"], 2 * 4 + 1);
  EXPECT_EQ(calls["attention backward"], 2);
  EXPECT_EQ(calls["adam"], 1);
}

TEST_F(Program, EachFamilyFillsABlankThatTheTextDecides) {
  std::string text;
  for (int i = 0; i < 100; ++i) text += "one two three four five six ";
  write("text.txt", text);
  for (const std::string family :
       {"encoder", "encoder_decoder", "prefix model.span_positions=true"}) {
    output(
        "rm -rf a; tapeformer train tiny.yaml data.tokenizer=bpe train.steps=600 "
        "train.eval_every=0 "
        "train.batch_size=8 model.layers=1 model.width=32 model.context=12 model.init=xavier "
        "objective.mean_span=1 --out a model.family=" +
        family);
    const std::string fill = "tapeformer fill a --top 1 --prompt ";
    EXPECT_THAT(output(fill + "' two three four five six [MASK]'"), HasSubstr("\" one")) << family;
    EXPECT_THAT(output(fill + "' one [MASK] three [MASK]'"), HasSubstr("[MASK] 2\n")) << family;
    EXPECT_THAT(refusal(fill + "one"), HasSubstr("no [MASK]"));
    if (family == "encoder") {
      EXPECT_THAT(refusal("tapeformer sample a"), HasSubstr("tapeformer fill"));
    } else {
      EXPECT_THAT(
          output("tapeformer sample a --prompt ' two three four five' --tokens 9 --temperature 0"),
          ::testing::StartsWith(" two three four five "));
    }
    write("lines.txt", " one two\n\n six");
    output("tapeformer embed a --input lines.txt --out e.npy");
    EXPECT_THAT(read("e.npy"), HasSubstr("'shape': (3, 32, )"));
  }
}

TEST_F(Program, TranslationKeepsEachLineInItsPlace) {
  write("a.en", "one\ntwo\nthree\n");
  write("a.de", "eins\nzwei\ndrei\n");
  write("v.en", "one \n");
  write("v.de", "eins\n");
  write("in.txt", "three\r\n\r\none\r\n" + std::string(40, 'e') + "\r\ntwo");
  for (const std::string family : {"encoder_decoder", "decoder", "prefix"}) {
    output(
        "rm -rf a; tapeformer train tiny.yaml objective.kind=pairs 'data.path=[a.en, a.de]' "
        "'data.validation_path=[v.en, v.de]' train.steps=200 train.eval_every=0 model.init=xavier "
        "--out a model.family=" +
        family);
    const Outcome outcome = shell("tapeformer translate a --input in.txt");
    EXPECT_THAT(split_lines(outcome.out), ElementsAre("drei", "", "eins", ::testing::_, "zwei"))
        << family;
    EXPECT_EQ(output("tapeformer sample a --prompt two --temperature 0"), "two\nzwei\n");
  }
}

}  // namespace
}  // namespace tapeformer
