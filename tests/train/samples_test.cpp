// What a run's model writes at its evaluations.

#include <fmt/format.h>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/io/text.h"
#include "train/lab/report.h"
#include "train/models/loading.h"
#include "train/runs/progress_printer.h"

namespace tapeformer {
namespace {

class Samples : public FolderTest {
 protected:
  // Returns what it says, and then any refusal.
  std::string run(const std::string& folder, const Strings& settings,
                  int64_t stop_after = INT64_MAX) const {
    Notes notes;
    ProgressPrinter printer;
    ReportWriter report;
    const std::string error = message_of([&] {
      train(load_config(file_, settings), {.folder = at(folder),
                                           .resume = true,
                                           .stop_after = stop_after,
                                           .observers = {&printer, &report}});
    });
    return notes.text + error;
  }
  std::vector<int64_t> steps(const std::string& folder) const {
    std::vector<int64_t> all;
    for (const TextSample& sample : read_samples(at(folder))) all.push_back(sample.step);
    return all;
  }
  Tensor weights(const std::string& folder) const {
    return load_transformer(open_model(at(folder) / "last.ckpt"))->parameters().values();
  }

 private:
  fs::path file_ = write_tiny_config();
};

TEST_F(Samples, TheyAreWhatSampleWritesAndChangeNoResult) {
  run("off", {"model.dropout=0.1"});
  const std::string said = run("on", {"model.dropout=0.1", "train.sample_prompts=[the, a ]",
                                      "train.sample_tokens=30", "train.eval_at_start=true"});
  EXPECT_EQ(largest_difference(weights("on"), weights("off")), 0);
  EXPECT_EQ(read_summary(at("on"))->val_loss, read_summary(at("off"))->val_loss);
  EXPECT_FALSE(fs::exists(at("off/samples.jsonl")));
  ASSERT_THAT(steps("on"), ElementsAre(0, 0, 5, 5, 10, 10, 15, 15, 20, 20));
  const TextSample last = read_samples(at("on"))[8];
  EXPECT_EQ(shell("tapeformer sample on/last.ckpt --prompt the --tokens 30").out,
            "the" + last.text + "\n");
  EXPECT_THAT(said, HasSubstr("\n  sample: \"the\" → " + printable_in_quotes(last.text) + "\n"));
  const double bits = read_summary(at("on"))->val_metrics.at("bits_per_byte");
  EXPECT_THAT(said, AllOf(HasSubstr(fmt::format("  val_bits_per_byte {:.3f}", bits)),
                          HasSubstr(fmt::format("({:.4f} bits per byte)", bits))));
  EXPECT_THAT(read("on/report.html"), HasSubstr(fmt::format("({:.3f} bits per byte)", bits)));
}

TEST_F(Samples, AResumedRunHasEachOnce) {
  const Strings settings = {"train.sample_prompts=the"};
  run("whole", settings);
  run("cut", settings, 7);
  run("cut", settings, 17);
  fs::remove(at("cut/last.ckpt"));  // so that it goes back to an earlier one
  append_to_file(at("cut/samples.jsonl"), R"({"step":20,"pro)");
  run("cut", settings);
  run("cut", settings);
  EXPECT_EQ(read("cut/samples.jsonl"), read("whole/samples.jsonl"));
  EXPECT_THAT(steps("cut"), ElementsAre(5, 10, 15, 20));
}

// A sample of 4 tokens is earned by 3,200 trained ones, which are 25 steps here.
TEST_F(Samples, UnaskedTheyComeOnlyWhereTheyAreCheapAndAreText) {
  const Strings settings = {"model={context: 4, layers: 1}",
                            "train={batch_size: 32, steps: 55, eval_every: 10}"};
  const auto with = [&](const std::string& more) {
    return Strings{settings[0], settings[1], more};
  };
  run("a", settings);
  EXPECT_THAT(steps("a"), ElementsAre(30, 50, 55));
  run("off", with("train.sample_tokens=0"));
  run("encoder", with("model.family=encoder"));
  const std::string text = sample_text();
  const std::vector<uint16_t> ids(text.begin(), text.end());
  run("ids", with("data.path=" + write("a.bin", std::string(bytes_of(std::span(ids)))).string()));
  for (const std::string folder : {"off", "encoder", "ids"}) {
    EXPECT_EQ(read_summary(at(folder)).value().status, RunStatus::kCompleted);
    EXPECT_FALSE(fs::exists(at(folder) / "samples.jsonl")) << folder;
  }
  EXPECT_FALSE(read_summary(at("ids")).value().val_metrics.contains("bits_per_byte"));
}

TEST_F(Samples, APromptThatCannotServeIsRefusedBeforeTraining) {
  EXPECT_THAT(run("a", {"train.sample_prompts=Ж"}),
              AllOf(HasSubstr("command line: train.sample_prompts: "), HasSubstr("Ж")));
  EXPECT_THAT(run("a", {"train.sample_prompts=the", "model.family=encoder"}),
              HasSubstr("train.sample_prompts: an encoder"));
  EXPECT_FALSE(fs::exists(at("a")));
}

TEST_F(Samples, AFailureCostsNeitherTheRunNorAUsersFile) {
  write("a/samples.jsonl", "{\"text\": \"mine\"}\n");
  EXPECT_THAT(run("a", {"train.sample_prompts=the"}), HasSubstr("goes on without samples"));
  EXPECT_EQ(read_summary(at("a")).value().status, RunStatus::kCompleted);
  EXPECT_EQ(read("a/samples.jsonl"), "{\"text\": \"mine\"}\n");
}

TEST_F(Samples, APairsModelAnswersAsPredictDoes) {
  std::string rows;
  for (int i = 0; i < 40; ++i)
    rows += fmt::format("{{\"source\": \"{0}\", \"target\": \"x{0}\"}}\n", i);
  run("a", {"objective.kind=pairs", "data.path=" + write("a.jsonl", rows).string(),
            "train.sample_prompts=12"});
  write("q.jsonl", R"({"source": "12"})");
  const Json predicted =
      Json::parse(shell("tapeformer predict a/last.ckpt --input q.jsonl --tokens 16").out);
  EXPECT_EQ(read_samples(at("a")).at(3).text, predicted["answer"].get<std::string>());
}

TEST(Printable, NoCharacterCanActAndJsonReadsItBack) {
  EXPECT_EQ(printable_in_quotes("\x1b[2J\r\n\x7f\xC2\x9B\\\"да\xFF"),
            R"("\u001b[2J\u000d\n\u007f\u009b\\\"да)"
            "\uFFFD\"");
  Random random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::string text;
    for (int i = 0; i < 20; ++i) text += to_utf8(random.below(i % 2 == 0 ? 0xB0 : 0x2100));
    const std::string shown = printable_in_quotes(text);
    EXPECT_EQ(Json::parse(shown).get<std::string>(), text);
    EXPECT_TRUE(std::ranges::none_of(shown, [](uint8_t byte) { return byte < 0x20; }));
  }
}

}  // namespace
}  // namespace tapeformer
