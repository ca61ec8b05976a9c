// No stop, move or change of settings costs a run its work.

#include <fmt/format.h>

#include <numeric>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/data/epoch_order.h"
#include "train/formats/checkpoint.h"
#include "train/runs/run.h"
#include "train/tapeformer.h"

namespace tapeformer {
namespace {

class KeepingWork : public FolderTest {
 protected:
  Request config(const Strings& overrides = {}) const { return load_config(file_, overrides); }
  // Runs a shell line that must succeed.
  void succeed(const std::string& line) const {
    const Outcome outcome = shell("set -e; " + line);
    ASSERT_EQ(outcome.status, 0) << line << "\n" << outcome.err;
  }
  int64_t saved_step(const std::string& run) const {
    return CheckpointReader(at(run) / "last.ckpt").header().state.step;
  }

 private:
  fs::path file_ = write_tiny_config();
};

struct StepWatcher : RunObserver {
  explicit StepWatcher(std::function<void(int64_t)> action) : act(std::move(action)) {}
  void stepped(const Metrics& metrics) override { act(metrics.step); }
  std::function<void(int64_t)> act;
};

// Steps 5, 10 and 15 evaluate, and each step is two micro-batches.
TEST_F(KeepingWork, AnErrorAnywhereSavesAndTheRunResumesToTheSameBits) {
  const Request settings = config({"train.micro_batch_size=2", "train.threads=1"});
  train(settings, {at("whole")});
  struct Case {
    int64_t after_step, calls, saved;
  };
  // In a step's first micro-batch, in its second, and in the evaluation that follows step 10.
  for (const Case& slip : {Case{7, 1, 7}, Case{7, 2, 7}, Case{9, 3, 10}}) {
    fs::remove_all(at("a"));
    int64_t step = 0, calls = 0;
    StepWatcher watcher([&](int64_t now) { step = now; });
    Hooks hooks;
    hooks.read("decoder.output", [&](const Site&, const Var&) {
      if (step == slip.after_step && ++calls == slip.calls) throw std::runtime_error("my slip");
    });
    EXPECT_EQ(message_of<std::runtime_error>([&] {
                train(settings, {.folder = at("a"), .observers = {&watcher}, .hooks = &hooks});
              }),
              "my slip");
    EXPECT_EQ(saved_step("a"), slip.saved);
    train(settings, {.folder = at("a"), .resume = true});
    EXPECT_TRUE(read("a/last.ckpt") == read("whole/last.ckpt"));
    EXPECT_TRUE(read("a/best.ckpt") == read("whole/best.ckpt"));
  }
}

TEST_F(KeepingWork, DataThatChangesUnderARunStopsItSaved) {
  std::string ids;
  for (int i = 0; i < 2000; ++i) ids += bytes_of_number<uint16_t>(i % 7);
  const fs::path file = write("ids.bin", ids);
  StepWatcher cut([&](int64_t step) {
    if (step == 3) fs::resize_file(file, 100);
  });
  EXPECT_THAT(message_of([&] {
                train(config({"data.path=" + file.string()}),
                      {.folder = at("a"), .observers = {&cut}});
              }),
              HasSubstr("cut short"));
  EXPECT_EQ(saved_step("a"), 3);
}

TEST_F(KeepingWork, ALongEpochSavesAsOftenAsARunOfSteps) {
  bool is_saved = false;
  StepWatcher watcher([&](int64_t step) {
    if (step == 251) is_saved = fs::exists(at("a/last.ckpt")) && saved_step("a") == 250;
  });
  train(config({"train={epochs: 1, batch_size: 1, eval_every: 900}", "model.context=4"}),
        {.folder = at("a"), .stop_after = 251, .observers = {&watcher}});
  EXPECT_TRUE(is_saved);
}

TEST(Epochs, EachExampleComesOnceHoweverTheBatchSizeChanges) {
  std::vector<Example> examples;
  examples.reserve(50);
  for (int32_t i = 0; i < 50; ++i) examples.push_back({Ids(1 + i % 5, i)});
  const std::vector<std::map<int64_t, int64_t>> histories = {
      {}, {{3, 8}}, {{7, 8}}, {{2, 16}, {5, 3}}, {{9, 8}, {10, 1}}};
  for (const auto& earlier : histories) {
    const auto data = in_epochs(list_dataset(examples));
    std::map<int64_t, int64_t> so_far;
    Ids seen;
    int64_t step = 0;
    const auto train_until = [&](int64_t last_step, int64_t batch_size) {
      while (step < last_step) {
        for (const Example& example : data->draw(1, ++step, batch_size))
          seen.push_back(example.tokens[0]);
      }
    };
    for (const auto& [last_step, batch_size] : earlier) {
      train_until(last_step, batch_size);
      so_far[last_step] = batch_size;
      data->epoch_order()->continue_after(1, so_far);
    }
    train_until(data->epoch_order()->last_step_of(3, 6), 6);
    ASSERT_EQ(seen.size(), 150U);
    Ids each(50);
    std::iota(each.begin(), each.end(), 0);
    for (size_t first = 0; first < 150; first += 50)
      EXPECT_TRUE(std::ranges::is_permutation(std::span(seen).subspan(first, 50), each));
  }
}

// Each pair has another length, so the count of tokens tells whether each was read once.
TEST_F(KeepingWork, PairsResumedWithOtherBatchSizesAreEachReadOnce) {
  std::string lines;
  for (size_t i = 1; i <= 24; ++i) lines += std::string(i, 'a') + "\n";
  const std::string pairs = fmt::format("[{0},{0}]", write("lines.txt", lines).string());
  for (const char* length : {"train.epochs=1", "train.steps=6"}) {
    const auto go = [&](const char* folder, int batch_size, int64_t stop_after) {
      return train(config({"objective.kind=pairs", "model.context=64", "data.path=" + pairs,
                           "data.validation_path=" +
                               fmt::format("[{0},{0}]", write("v.txt", "aab\n").string()),
                           length, fmt::format("train.batch_size={}", batch_size)}),
                   {.folder = at(length) / folder, .resume = true, .stop_after = stop_after})
          .summary;
    };
    go("changed", 8, 1);
    go("changed", 2, 3);
    const Summary changed = go("changed", 4, INT64_MAX);
    EXPECT_EQ(changed.steps, 6);
    EXPECT_EQ(changed.tokens, go("same", 4, INT64_MAX).tokens);
  }
}

TEST_F(KeepingWork, AProjectThatIsMovedOrCopiedGoesOn) {
  write("s.yaml", "base: tiny.yaml\nset: {init_from: base}\ngrid: {seed: [1]}");
  succeed(
      "mkdir p; mv text.txt *.yaml p; cd p; tapeformer train tiny.yaml --out first\n"
      "tapeformer export first --format hf --out base\n"
      "tapeformer train tiny.yaml init_from=base lora.rank=2 --out tuned --stop-after 3\n"
      "tapeformer train tiny.yaml data.tokenizer=base/tokenizer.json --out own --stop-after 3\n"
      "tapeformer sweep s.yaml --out s");
  succeed(
      "mkdir deep; cp -r p deep/copy; echo more >> p/text.txt; cd deep/copy\n"
      "tapeformer eval first\n"
      "tapeformer train tiny.yaml init_from=base lora.rank=2 --out tuned --resume --stop-after 6\n"
      "tapeformer sweep s.yaml 'grid.seed=[1, 2]' --out s");
  // The base is not needed again, and then the run moves without its data.
  succeed(
      "rm -r p; mv deep/copy moved; cd moved\n"
      "tapeformer train own/config.yaml --out own --resume; rm -r base\n"
      "tapeformer train tiny.yaml init_from=base lora.rank=2 --out tuned --resume --stop-after 9\n"
      "mv tuned ../deep/alone; cd ../deep; tapeformer eval alone/last.ckpt\n"
      "tapeformer train alone/config.yaml --out alone --resume");
  EXPECT_EQ(saved_step("moved/own"), 20);
  EXPECT_EQ(saved_step("moved/s/seed=2"), 20);
  EXPECT_EQ(saved_step("deep/alone"), 20);
}

TEST_F(KeepingWork, NoCommandDestroysWhatARunNeeds) {
  const std::string lora = "tapeformer train tiny.yaml lora.rank=2 init_from=base --out a";
  succeed("tapeformer train tiny.yaml --out base --stop-after 5; " + lora +
          " train.keep_every=10; mv a kept\n"
          "tapeformer train tiny.yaml --out base --resume\n"
          "tapeformer export base --format hf --out hf; mkdir folder; cp text.txt folder");
  const std::vector<std::array<std::string, 3>> cases = {
      {"rm a/last.ckpt a/previous.ckpt", lora + " --resume", "would erase"},
      {"rm a/*.ckpt", lora + " --resume", "would erase"},
      {"rm a/{last,previous,step-*}.ckpt a/summary.json", lora + " --resume", "needs a/frozen"},
      {"mv a/best.ckpt mine; mv a/frozen.weights .; rm a/*; mv mine frozen.weights a", lora,
       "needs a/frozen"},
      {"mv a/step-10.ckpt .; rm a/*; mv step-10.ckpt a", "tapeformer train tiny.yaml --out a",
       "already holds a run"},
      {"", "tapeformer train tiny.yaml lora.rank=2 init_from=hf --out a --resume", "init_from was"},
      {"rm -r a; cp -r hf a", "tapeformer train tiny.yaml init_from=a --out a", "holds a model"},
      {"rm -r a; cp -r folder a", "tapeformer train tiny.yaml data.path=a --out a", "run's data"}};
  for (const auto& [before, command, cause] : cases) {
    succeed("rm -rf a; cp -r kept a\n" + before + "\ncksum a/* > sums");
    const Outcome outcome = shell(command);
    EXPECT_EQ(outcome.status, 2) << before;
    EXPECT_THAT(outcome.err, HasSubstr(cause)) << before;
    EXPECT_EQ(shell("cksum a/*").out, read("sums")) << before;
  }
}

TEST_F(KeepingWork, ASavedModelReplacesOnlyAnotherSavedModel) {
  train(config({"train.keep_every=10"}), {at("a")});
  const Model model = Model::load(at("a"));
  fs::remove(at("a/best.ckpt"));
  for (const char* name : {"last.ckpt", "previous.ckpt", "step-0.ckpt", "best.ckpt"})
    EXPECT_THAT(message_of([&] { model.save(at("a") / name); }), HasSubstr("belongs to a run"));
  for (int time = 0; time < 2; ++time) EXPECT_NO_THROW(model.save(at("a/mine.ckpt")));
  EXPECT_EQ(saved_step("a"), 20);
}

TEST_F(KeepingWork, TheCellsOfASweepThatIsKilledSave) {
  write("s.yaml",
        "base: tiny.yaml\nset: {train.steps: 1e9, train.checkpoint_every: 0}\ngrid: {seed: [1]}\n");
  shell(
      "tapeformer sweep s.yaml --out s &\n"
      "while kill -0 $! && [ ! -s s/seed=1/metrics.jsonl ]; do sleep 0.02; done; kill -9 $!\n"
      "flock s/seed=1/.tapeformer-lock true");
  EXPECT_GT(saved_step("s/seed=1"), 0);
}

}  // namespace
}  // namespace tapeformer
