// Nothing of the user's is overwritten, and no stop costs a run its best weights.

#include <fmt/format.h>

#include "tests/support.h"
#include "train/formats/checkpoint.h"

namespace tapeformer {
namespace {

class Outputs : public FolderTest {
 protected:
  Outputs() {
    write_tiny_config();
    write("s.yaml", "base: tiny.yaml\ngrid: {seed: [1, 2]}");
    EXPECT_EQ(shell("tapeformer train tiny.yaml --out run").status, 0);
  }
};

TEST_F(Outputs, OnlyOurOwnAreReplaced) {
  using namespace std::string_literals;
  const std::string page = "<!doctype html>\n<html lang=\"en\"><p>Mine";
  const std::vector<std::array<std::string, 3>> cases = {
      {"sweep s.yaml --out o", "o/results.csv", "name,val_loss\nmine,1\n"},
      {"sweep s.yaml --out o", "o/report.html", page},
      {"sweep s.yaml --out o", "o/figures/outcomes.svg",
       "<svg xmlns=\"http://www.w3.org/2000/svg\"/>"},
      {"report run --out o/a.html", "o/a.html", page},
      {"report run --table o/a.csv", "o/a.csv", "name,seeds\nmine,1\n"},
      {"report run --table o/a.md", "o/a.md", "| mine |\n"},
      {"report run --table o/a.tex", "o/a.tex", "\\documentclass{article}\n"},
      {"train tiny.yaml --resume --out o", "o/metrics.jsonl", "{\"step\":1,\"reward\":2}\n"},
      {"export run --format onnx --out o/m.onnx", "o/m.tokenizer.json", "{}"},
      {"export run --format onnx --out o/m.onnx", "o/m.onnx", "\x08\x08\x12\x07pytorch"},
      {"export run --format gguf --out o/m.gguf", "o/m.gguf",
       "GGUF\3\0\0\0"s + std::string(99, 'x')},
      {"export run --format hf --out o", "o/config.json",
       R"({"tapeformer_objective": {}, "transformers_version": "5"})"},
      {"logits run --ids 1 --out o/a.npy", "o/a.npy",
       "\x93NUMPY\1\0v\0{'descr': '<f4', 'shape': (1,), }"s}};
  for (const auto& [command, file, theirs] : cases) {
    write(file, theirs);
    const Outcome refused = shell("tapeformer " + command);
    EXPECT_EQ(refused.status, 2) << command << "\n" << refused.err;
    EXPECT_EQ(read(file), theirs);
    fs::remove(at(file));
    EXPECT_EQ(shell(fmt::format("tapeformer {0} && tapeformer {0}", command)).status, 0) << command;
    fs::remove_all(at("o"));
  }
}

// As after a kill between the two saves, last.ckpt is older than best.ckpt.
TEST_F(Outputs, ResumingFromBeforeTheBestStepNeverMakesItWorse) {
  const std::string train = "tapeformer train tiny.yaml --out a --resume ";
  ASSERT_EQ(shell(train + "--stop-after 6; cp a/last.ckpt old; " + train +
                  "--stop-after 16; cp old a/last.ckpt")
                .status,
            0);
  const std::string best = read("a/best.ckpt");
  ASSERT_EQ(CheckpointReader(at("a/best.ckpt")).header().state.step, 15);
  EXPECT_EQ(shell(train + "optimizer.lr=1e-5").status, 0);
  EXPECT_TRUE(read("a/best.ckpt") == best);
}

TEST_F(Outputs, ACommandSaysWhichFileAndStepItLoaded) {
  EXPECT_THAT(shell("tapeformer eval run").err, HasSubstr("loaded run/best.ckpt, from step 20"));
  EXPECT_THAT(shell("tapeformer sample run/previous.ckpt").err,
              HasSubstr("loaded run/previous.ckpt, from step 15"));
  EXPECT_THAT(shell("tapeformer info run --json").out,
              HasSubstr(R"("memory_for":{"micro_batch_size":4,"context":16,)"));
}

TEST_F(Outputs, UnderNohupAClosedTerminalDoesNotStopTheRun) {
  EXPECT_EQ(shell("nohup tapeformer train tiny.yaml train.steps=300 --out a &\n"
                  "while kill -0 $! && [ ! -s a/metrics.jsonl ]; do sleep 0.01; done; kill -HUP "
                  "$!; wait $!")
                .status,
            0);
  EXPECT_THAT(read("a/summary.json"), HasSubstr("completed"));
}

}  // namespace
}  // namespace tapeformer
