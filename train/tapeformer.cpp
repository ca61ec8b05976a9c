#include "train/tapeformer.h"

#include <cmath>
#include <cstdio>

#include "core/check.h"
#include "train/config/config_file.h"
#include "train/data/example_source.h"
#include "train/lab/report.h"
#include "train/runs/progress_printer.h"

namespace tapeformer {
namespace {

// Hands a run's messages and steps to the caller's functions, and their wish to stop to the run.
class Callbacks : public Listener, public RunObserver {
 public:
  explicit Callbacks(const Training& training) : training_(training) {}

  void on_note(const std::string& line) override {
    if (training_.on_message) return training_.on_message(line);
    std::fputs((line + "\n").c_str(), stderr);
  }
  int stop_requests() override { return stops_ ? 1 : 0; }
  void stepped(const Metrics& metrics) override {
    stops_ = training_.on_step && !training_.on_step(metrics.step, metrics.loss);
  }

 private:
  const Training& training_;
  bool stops_ = false;
};

}  // namespace

TrainingResult train_model(const Training& training) {
  Callbacks callbacks(training);
  Request config;
  if (!training.config.empty()) apply_settings(read_settings(training.config), config);
  apply_settings(parse_overrides(training.settings), config);
  std::optional<Corpus> corpus;
  if (!training.examples.empty() || !training.validation_examples.empty()) {
    config.data.path = config.data.validation_path = {};
    corpus = corpus_of(training.examples, training.validation_examples,
                       config.model.vocab_size.value_or(0));
  }
  ReportWriter report;
  ProgressPrinter printer;
  const RunResult result =
      train(config, {.folder = training.out,
                     .name = training.config.empty() ? "run" : training.config.stem(),
                     .resume = training.resume,
                     .observers = {&report, &printer, &callbacks},
                     .hooks = training.hooks,
                     .corpus = corpus ? &*corpus : nullptr});
  const Summary& summary = result.summary;
  return {result.folder, name_of(summary.status), summary.steps, summary.val_loss.value_or(NAN)};
}

bool add_config_folder(const std::filesystem::path& folder) {
  config_folders().push_back(folder);
  return true;
}

}  // namespace tapeformer
