#pragma once

// The trainer, for your own C++ program: its commands, its runs and its saved models. Link with
// tapeformer::train. docs/library.md has examples.

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "nn/block.h"
#include "nn/transformer.h"
#include "train/data/example.h"
#include "train/models/model.h"

namespace tapeformer {

// All of the `tapeformer` program, with the blocks that have been registered. Call it from main and
// return its result. A sweep starts your program again for each of its runs.
int run_program(int argc, char** argv);

// What `tapeformer train` is given, and some more.
struct Training {
  std::filesystem::path config;  // a YAML file or a shipped config's name; empty for the defaults
  std::vector<std::string> settings;  // such as "model.layers=2"
  std::filesystem::path out;          // the run folder; empty for a new one under runs/
  bool resume = false;
  // Your own examples, in place of data.path. Give both lists or neither.
  std::vector<Example> examples, validation_examples;
  const Hooks* hooks = nullptr;  // set in every step and evaluation
  // Called after each step. Returning false saves the run and stops it.
  std::function<bool(int64_t step, double loss)> on_step;
  // Takes the lines that the program would print. By default they go to standard error.
  std::function<void(const std::string& line)> on_message;
};

struct TrainingResult {
  std::filesystem::path folder;  // for Model::load, and for every command
  std::string status;            // "completed", "interrupted", "diverged" or "abandoned"
  int64_t steps = 0;
  double val_loss = 0;  // NaN if there is none
};

// Trains in this process, and writes the same run folder as the command. It handles no signals.
TrainingResult train_model(const Training& training);

// Adds a folder in which a config can be found by its name, such as "quickstart".
bool add_config_folder(const std::filesystem::path& folder);
#ifdef TAPEFORMER_CONFIGS  // the CMake target defines it as the folder of the shipped configs
inline const bool kFindsShippedConfigs = add_config_folder(TAPEFORMER_CONFIGS);
#endif

}  // namespace tapeformer
