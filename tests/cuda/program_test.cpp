// The program under the emulator, whose two cards and planted faults these tests need.

#include <fmt/format.h>

#include "tests/support.h"
#include "train/lab/gpu_places.h"
#include "train/runs/run_folder.h"

namespace tapeformer {
namespace {

class GpuProgram : public FolderTest {
 protected:
  GpuProgram() { write_tiny_config(); }

  static constexpr const char* kTrain =
      "tapeformer train tiny.yaml train.steps=3 train.eval_every=0 data.validation_fraction=0.005 ";
  static constexpr const char* kMpirun =
      "mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader --bind-to "
      "none ";
};

TEST_F(GpuProgram, TheFirstUseChecksEveryKernelAndAWrongOneIsRefusedByName) {
  const std::string train = std::string(kTrain) + "train.device=cuda --out ";
  const Outcome broken = shell("TAPEFORMER_EMULATOR_BROKEN_TENSOR_CORES=1 " + train + "a");
  EXPECT_EQ(broken.status, 1);
  EXPECT_THAT(broken.err,
              AllOf(HasSubstr("attention, heads of 64 in bf16"), Not(HasSubstr("norm"))));
  EXPECT_FALSE(fs::exists(at("a")));
  EXPECT_THAT(shell(train + "a").err,
              AllOf(HasSubstr("checking every kernel"), HasSubstr("experimental")));
  const Outcome again = shell(train + "b");
  EXPECT_THAT(again.err, Not(HasSubstr("checking every kernel")));
  EXPECT_TRUE(again.status == 0 && read("a/last.ckpt") == read("b/last.ckpt"));

  EXPECT_THAT(shell(train + "c train.precision=int16").err, HasSubstr("int16 is for the CPU"));
  EXPECT_THAT(shell(train + "c train.batch_size=1000000").err, HasSubstr("the GPU has 8.0 GiB"));
  EXPECT_THAT(shell("TAPEFORMER_EMULATOR_FREE_MIB=33 " + train + "c train.batch_size=500").err,
              AllOf(HasSubstr("out of memory"), HasSubstr("needs about"),
                    HasSubstr("train.micro_batch_size")));
}

TEST_F(GpuProgram, TwoRanksLearnWhatOneDoes) {
  if (Job::library() == "none") GTEST_SKIP() << "this build has no MPI";
  EXPECT_EQ(shell(std::string(kTrain) + "--out one").status, 0);
  const Outcome two = shell(fmt::format("{} -n 2 {} train.device=cuda --out two", kMpirun, kTrain));
  ASSERT_EQ(two.status, 0) << two.err;
  const auto loss = [&](const char* folder) {
    return read_summary(at(folder)).value_or(Summary()).val_loss;
  };
  EXPECT_NEAR(loss("two").value_or(0), loss("one").value_or(9), 1e-4);
  const auto checks = std::ranges::count_if(
      fs::directory_iterator(at("cache/tapeformer")),
      [](const fs::path& file) { return file.filename().string().starts_with("gpu-checked"); });
  EXPECT_EQ(checks, 2) << "each rank takes a GPU of its own";
}

class GpuProgramSweep : public GpuProgram {
 protected:
  GpuProgramSweep() {
    write("sweep.yaml",
          "base: tiny.yaml\n"
          "set: {train: {device: cuda, steps: 1, batch_size: 1, eval_every: 0, sample_tokens: 0},\n"
          "      model.layers: 1, diagnostics.every: 0, data.validation_fraction: 0.005}\n"
          "grid: {seed: [1, 2, 3, 4]}\n");
  }

  // The digit of the card that each cell names in its log, or '-', in the order of the seeds.
  std::string cards_after(const std::string& launcher, const std::string& settings = "") const {
    const Outcome sweep = shell(fmt::format(
        "rm -rf out; TAPEFORMER_CUDA_UNCHECKED=1 {} tapeformer sweep sweep.yaml {} --out out >&2 "
        "|| exit\n"
        "for log in out/*/log.txt; do grep -oP 'emulated GPU \\K.' $log || echo -; done",
        launcher, settings));
    EXPECT_EQ(sweep.status, 0) << sweep.err;
    std::string cards = sweep.out;
    std::erase(cards, '\n');
    return cards;
  }
};

TEST_F(GpuProgramSweep, DealsItsCellsOverTheVisibleCards) {
  EXPECT_THAT(cards_after(""), ::testing::MatchesRegex("01[01][01]"));
  EXPECT_EQ(
      cards_after("CUDA_VISIBLE_DEVICES=1", "'grid.train.device=[cpu, cuda]' 'grid.seed=[1]'"),
      "-1");
  const std::string sweep = " tapeformer sweep sweep.yaml --out refused";
  EXPECT_THAT(shell("TAPEFORMER_CELLS_PER_GPU=0" + sweep).err,
              HasSubstr("TAPEFORMER_CELLS_PER_GPU: "));
  const Outcome without = shell("CUDA_VISIBLE_DEVICES=" + sweep);
  EXPECT_EQ(without.status, 1);
  EXPECT_THAT(without.err, HasSubstr("needs an NVIDIA GPU"));
}

// With a core for each, a cell still ends before the next one starts.
TEST_F(GpuProgramSweep, ACardHasOneCellAtATime) {
  EXPECT_EQ(cards_after("env -u OMP_THREAD_LIMIT CUDA_VISIBLE_DEVICES=1", "'grid.seed=[1, 2]'"),
            "11");
  EXPECT_LE(fs::last_write_time(at("out/seed=1/summary.json")),
            fs::last_write_time(at("out/seed=2/cell.yaml")));
}

TEST_F(GpuProgramSweep, RanksShareTheCardsThatTheyAllSee) {
  if (Job::library() == "none") GTEST_SKIP() << "this build has no MPI";
  EXPECT_EQ(cards_after(std::string(kMpirun) + "-n 3"), "0101");
  EXPECT_THAT(read("err.txt"), AllOf(HasSubstr("rank 1: 2 of 4"), HasSubstr("rank 2: 0 of 4")));
}

TEST(GpuPlaces, EachCardHasItsNumberHoweverTheRanksSeeThem) {
  using Places = std::vector<GpuPlace>;
  EXPECT_EQ(deal_gpu_places({{"a", "b"}}, 2), (Places{{0, 0}, {0, 1}, {0, 0}, {0, 1}}));
  EXPECT_EQ(deal_gpu_places({{"a"}, {"a"}, {"a"}}, 2), (Places{{0, 0}, {1, 0}}));
  EXPECT_EQ(deal_gpu_places({{"a", "b"}, {"b", "a"}}, 1), (Places{{0, 0}, {1, 0}}));
  EXPECT_EQ(deal_gpu_places({{"a"}, {}, {"b", "c"}}, 1), (Places{{0, 0}, {2, 0}, {2, 1}}));
  EXPECT_EQ(deal_gpu_places({{}, {}}, 1), Places());
}

}  // namespace
}  // namespace tapeformer
