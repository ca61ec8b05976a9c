#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "autograd/parameters.h"
#include "core/error.h"
#include "train/io/progress.h"

namespace tapeformer {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using Strings = std::vector<std::string>;

// The message of the exception that `action` throws, or "nothing was thrown".
template <typename Exception = InputError>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

// The largest difference between two tensors' elements. NaN if there is one, or the sizes differ.
double largest_difference(const Tensor& a, const Tensor& b);

// Moves every weight away from its init, where zero biases and unit gains would hide mistakes.
void shake(const Parameters& parameters, uint64_t seed, float deviation = 0.2F);

// Made-up sentences with enough structure to learn from.
std::string sample_text(int sentences = 300, uint64_t seed = 1);

// Keeps the notes that are made in its scope.
struct Notes : Listener {
  void on_note(const std::string& line) override { text += line + "\n"; }
  std::string text;
};

struct Outcome {
  int status;
  std::string out, err;
};

// A test with a folder of its own.
class FolderTest : public ::testing::Test {
 protected:
  FolderTest();
  ~FolderTest() override;

  fs::path at(const std::string& name) const { return folder_ / name; }
  fs::path write(const std::string& name, const std::string& bytes) const;
  std::string read(const std::string& name) const;
  // Runs a shell line in the folder, where `tapeformer` is the program and $CONFIGS its configs.
  Outcome shell(const std::string& line) const;
  // Writes text.txt and tiny.yaml: a model that takes a millisecond a step.
  fs::path write_tiny_config() const;

 private:
  fs::path folder_;
};

}  // namespace tapeformer
