// How long a sweep has still to go.
#pragma once

#include "train/io/progress.h"
#include "train/runs/run.h"

namespace tapeformer {

// A running cell's own estimate, in seconds: of a whole run like it, and of what it has left.
struct CellPace {
  double whole = 0, left = 0;
};

// In a cell's process, keeps that estimate in a file of its folder until the run ends.
class PaceWriter : public RunObserver {
 public:
  ~PaceWriter() override;

  void started(const RunSetup& run, const std::filesystem::path& folder) override;
  void stepped(const Metrics& metrics) override;

 private:
  std::filesystem::path file_;
  const TrainConfig* train_ = nullptr;
  double scoring_steps_ = 0;  // the last evaluation takes as long as so many steps
  double setup_seconds_ = 0;
  int64_t first_step_ = 0;  // that this process took
  Stopwatch since_start_, since_first_step_, since_writing_;
};
std::optional<CellPace> read_pace(const std::filesystem::path& folder);

// A cell is taken to last as long as those that differ from it only in seed and learning rate.
// Until one of those has run, its arithmetic is weighed against that of the cells that have.
class Forecast {
 public:
  explicit Forecast(int64_t cores) : cores_(cores) {}

  // Each call names a cell by any number of the caller's. A cell is added before the others.
  void add(size_t cell, const Config& config, int64_t threads);
  void update(size_t cell, const CellPace& pace);
  // `seconds` is what a whole run took, if this one tells.
  void end(size_t cell, std::optional<double> seconds);

  // Nothing until a cell has been timed.
  std::optional<double> seconds_left() const;

 private:
  struct Cell {
    std::string kind;
    double work = 0;  // in any unit
    int64_t threads = 1;
    std::optional<double> budget, whole, left;  // in seconds
  };

  int64_t cores_;
  std::map<size_t, Cell> cells_;
};

}  // namespace tapeformer
