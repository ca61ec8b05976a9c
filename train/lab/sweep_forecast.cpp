#include "train/lab/sweep_forecast.h"

#include <algorithm>
#include <fstream>

#include "train/config/config_keys.h"

namespace tapeformer {
namespace {

constexpr const char* kPaceFile = ".tapeformer-pace";

// Multiply-adds, from the config alone. The work outside the matrix products rules a narrow model's
// time, and counts as some hundreds for each element of the stream.
double work_of(const Config& config) {
  constexpr double kOutsideProducts = 600, kTokensOfAnEpoch = 1e6;
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const ModelConfig& model = config.model;
  const double layer = real(model.width) * (4 * real(model.width) + 2 * real(model.inner_width()) +
                                            real(model.context) + kOutsideProducts);
  const double tokens =
      config.train.epochs
          ? *config.train.epochs * kTokensOfAnEpoch
          : real(config.train.steps) * real(config.train.batch_size) * real(model.context);
  return tokens * layer * real(model.layers + model.source_layers());
}

}  // namespace

PaceWriter::~PaceWriter() {
  std::error_code ignored;
  if (!file_.empty()) std::filesystem::remove(file_, ignored);
}

void PaceWriter::started(const RunSetup& run, const std::filesystem::path& folder) {
  file_ = folder / kPaceFile;
  train_ = &run.config.train;
  // A forward pass is about a third of a step.
  scoring_steps_ =
      static_cast<double>(run.validation->size()) / static_cast<double>(3 * train_->batch_size);
}

// The first step also allocates, so it counts with the set-up.
void PaceWriter::stepped(const Metrics& metrics) {
  if (first_step_ == 0) {
    first_step_ = metrics.step;
    setup_seconds_ = since_start_.seconds();
    since_first_step_ = since_writing_ = {};
  }
  if (since_writing_.seconds() < 0.25) return;
  since_writing_ = {};
  const double each = since_first_step_.seconds() / static_cast<double>(metrics.step - first_step_);
  const double all = each * (static_cast<double>(train_->steps) + scoring_steps_);
  std::ofstream(file_) << setup_seconds_ + all << ' '
                       << all - each * static_cast<double>(metrics.step) << '\n';
}

std::optional<CellPace> read_pace(const std::filesystem::path& folder) {
  CellPace pace;
  if (std::ifstream(folder / kPaceFile) >> pace.whole >> pace.left) return pace;
  return std::nullopt;
}

void Forecast::add(size_t cell, const Config& config, int64_t threads) {
  Config kind = config;
  kind.seed = 0;
  kind.optimizer = {.name = config.optimizer.name};
  kind.schedule = {};
  cells_[cell] = {to_yaml(kind), work_of(config) / static_cast<double>(threads), threads};
  if (config.train.minutes) cells_[cell].budget = 60 * *config.train.minutes;
}

void Forecast::update(size_t cell, const CellPace& pace) {
  cells_.at(cell).whole = pace.whole;
  cells_.at(cell).left = pace.left;
}

void Forecast::end(size_t cell, std::optional<double> seconds) {
  if (seconds) cells_.at(cell).whole = seconds;
  cells_.at(cell).left = 0;
}

std::optional<double> Forecast::seconds_left() const {
  std::map<std::string_view, RunningMean> by_kind;
  RunningMean by_work;
  for (const auto& [index, cell] : cells_) {
    if (!cell.whole) continue;
    by_kind[cell.kind] += {*cell.whole, 1};
    if (!cell.budget) by_work += {*cell.whole, cell.work};
  }
  double core_seconds = 0, longest = 0;
  for (const auto& [index, cell] : cells_) {
    std::optional<double> left = cell.left;
    if (!left && by_kind.contains(cell.kind)) left = by_kind[cell.kind].value();
    if (!left) left = cell.budget;
    if (!left && by_work.count > 0) left = by_work.value() * cell.work;
    if (!left) return std::nullopt;
    core_seconds += *left * static_cast<double>(std::min(cell.threads, cores_));
    longest = std::max(longest, *left);
  }
  return std::max(longest, core_seconds / static_cast<double>(cores_));
}

}  // namespace tapeformer
