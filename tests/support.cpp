#include "tests/support.h"

#include <sys/wait.h>

#include <cmath>
#include <cstdlib>

#include "core/check.h"
#include "core/random.h"
#include "train/io/files.h"

namespace tapeformer {

void shake(const Parameters& parameters, uint64_t seed, float deviation) {
  Random random(seed);
  for (const Parameter& parameter : parameters.all()) {
    for (float& value : parameter.var().value().mutable_floats()) {
      value += deviation * static_cast<float>(random.normal());
    }
  }
}

std::string sample_text(int sentences, uint64_t seed) {
  const std::array<Strings, 4> parts = {Strings{"The ", "A ", "One "},
                                        {"cat ", "sailor ", "river ", "king "},
                                        {"sees ", "follows ", "forgets "},
                                        {"the moon.\n", "a boat.\n", "nothing.\n"}};
  Random random(seed);
  std::string text;
  for (int i = 0; i < sentences; ++i) {
    for (const Strings& choices : parts) text += choices[random.below(std::ssize(choices))];
  }
  return text;
}

FolderTest::FolderTest() {
  std::string pattern = fs::temp_directory_path() / "tapeformer-XXXXXX";
  check(mkdtemp(pattern.data()) != nullptr, "cannot make a temporary folder");
  folder_ = pattern;
  setenv("XDG_CACHE_HOME", at("cache").c_str(), 1);
}

FolderTest::~FolderTest() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

fs::path FolderTest::write(const std::string& name, const std::string& bytes) const {
  fs::create_directories(at(name).parent_path());
  write_file(at(name), bytes);
  return at(name);
}

std::string FolderTest::read(const std::string& name) const { return read_file(at(name)); }

Outcome FolderTest::shell(const std::string& line) const {
  write("script.sh", fmt::format("PATH='{}':$PATH\nCONFIGS='{}/configs'\n{}\n",
                                 fs::path(PROGRAM).parent_path().string(), SOURCE_FOLDER, line));
  const int status = std::system(
      fmt::format("cd '{}' && bash script.sh >out.txt 2>err.txt", folder_.string()).c_str());
  return {WEXITSTATUS(status), read("out.txt"), read("err.txt")};
}

fs::path FolderTest::write_tiny_config() const {
  write("text.txt", sample_text());
  return write(
      "tiny.yaml",
      "model: {layers: 2, heads: 2, width: 16, context: 16}\n"
      "data: {path: text.txt}\n"
      "optimizer: {lr: 0.01}\n"
      "schedule: {warmup_steps: 3}\n"
      "train: {steps: 20, batch_size: 4, eval_every: 5, eval_windows: 4, precision: f32}\n");
}

}  // namespace tapeformer
