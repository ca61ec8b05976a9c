#include "train/lab/sweep.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <deque>
#include <set>

#include "core/check.h"
#include "core/machine.h"
#include "core/platform.h"
#include "train/config/config_keys.h"
#include "train/config/config_paths.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/lab/earlier_cells.h"
#include "train/lab/gpu_places.h"
#include "train/lab/ramp.h"
#include "train/lab/report.h"
#include "train/lab/results_table.h"
#include "train/lab/spawn.h"
#include "train/lab/sweep_folder.h"
#include "train/lab/sweep_forecast.h"
#include "train/lab/sweep_sizes.h"
#include "train/models/resolve.h"
#include "train/runs/failure_watch.h"
#include "train/runs/progress_printer.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

int64_t threads_of(const SweepCell& cell) {
  return std::max<int64_t>(1, cell.config.train.threads);
}

bool asks_for_a_gpu(const SweepCell& cell) { return cell.config.train.device == Device::kCuda; }

// The first line of each cell's request, which identifies its text. A cell that cannot start gets
// none. If no cell can, that is one mistake, and not a failure of each.
std::vector<std::string> data_stamps(const SweepPlan& plan) {
  std::map<std::string, uint32_t> fingerprints;
  std::vector<std::string> stamps;
  std::string error;
  for (const SweepCell& cell : plan.cells) {
    std::string& stamp = stamps.emplace_back();
    try {
      // With init_from, the family and so the objective are those of the model that it names.
      Request config = cell.config;
      if (!config.init_from.empty()) {
        const Silence cells_will_say_it(true);
        adopt_architecture(open_to_fine_tune(config).config, config);
      }
      choose_base(config);
      const std::string& task = task_kind(config).name;
      const std::string data = to_yaml({.data = config.data, .objective = {task}});
      if (!fingerprints.contains(data)) fingerprints[data] = read_corpus(config).fingerprint();
      stamp = fmt::format("# data {:08x}\n", fingerprints[data]);
    } catch (const InputError& cause) {
      error = cause.what();
    }
  }
  if (std::ranges::all_of(stamps, &std::string::empty)) throw InputError(error);
  return stamps;
}

class Sweep {
 public:
  Sweep(const SweepPlan& plan, std::vector<std::string> stamps, const SweepOptions& options)
      : plan_(plan),
        stamps_(std::move(stamps)),
        folder_(options.folder),
        ranks_(options.ranks),
        worker_(options.worker),
        failed_(plan.cells.size()) {
    if (std::ranges::any_of(plan.cells, asks_for_a_gpu)) places_ = gpu_places(ranks_);
    for (const GpuPlace& place : places_) {
      if (place.rank == ranks_.index) free_cards_.push_back(place.card);
    }
    const auto own_places = std::max<int64_t>(1, std::ssize(free_cards_));
    int on_cpus = 0, on_gpus = 0;
    for (size_t i = 0; i < plan.cells.size(); ++i) {
      const Summary summary = read_summary(folder_of(i)).value_or(Summary());
      const Config& config = plan.cells[i].config;
      const bool stays_abandoned =
          summary.stop_reason.empty() ? config.stops_on_failure() : config.lets_objective_stop();
      const bool goes_on = summary.status == RunStatus::kInterrupted ||
                           (summary.status == RunStatus::kAbandoned && !stays_abandoned);
      if (!goes_on) continue;
      const int rank =
          takes_a_card(i) ? places_[on_gpus++ % places_.size()].rank : on_cpus++ % ranks_.count;
      if (rank != ranks_.index) continue;
      waiting_.push_back(i);
      // To the forecast, a cell on a GPU keeps its share of the cores from the others.
      const int64_t share = takes_a_card(i) ? available_cores() / own_places : 1;
      forecast_.add(i, config, std::max(share, threads_of(plan.cells[i])));
    }
    to_run_ = waiting_.size();
    ranks_.wait_for_all();  // no cell may end while another rank is still counting
  }

  // If an error ends the sweep, its cells save and stop.
  ~Sweep() {
    stop_cells();
    for (const auto& [process, index] : running_) waitpid(process, nullptr, 0);
  }
  Sweep(const Sweep&) = delete;
  Sweep& operator=(const Sweep&) = delete;

  // Returns whether it was stopped.
  bool run() {
    const std::set<int> cards(free_cards_.begin(), free_cards_.end());
    note(fmt::format("{}{} of {} cells to run, on {} core(s){}, into {}",
                     ranks_.count > 1 ? fmt::format("rank {}: ", ranks_.index) : "", to_run_,
                     plan_.cells.size(), available_cores(),
                     places_.empty() ? "" : fmt::format(" and {} GPU(s)", cards.size()),
                     folder_.string()));
    bool stopping = false;
    while (!running_.empty() || (!waiting_.empty() && !stopping)) {
      if (stop_requests() > 0 && !std::exchange(stopping, true)) stop_cells();
      if (!stopping) start_cells();
      if (finish_one()) continue;
      usleep(10'000);
      show_progress();
    }
    ranks_.wait_for_all();
    for (auto&& failed : failed_) failed = ranks_.largest(failed ? 1 : 0) != 0;
    return ranks_.largest(stop_requests()) > 0;
  }

  RunRecord record(size_t index) const {
    const SweepCell& cell = plan_.cells[index];
    RunRecord run = fs::exists(folder_of(index) / "config.yaml")
                        ? RunRecord::read(folder_of(index))
                        : RunRecord{cell.folder, cell.config};
    run.values = cell.values;
    run.failed = failed_[index];
    if (run.failed) run.error = error_of_cell(folder_of(index));
    return run;
  }

 private:
  fs::path folder_of(size_t index) const { return folder_ / plan_.cells[index].folder; }

  void stop_cells() const {
    for (const auto& [process, index] : running_) kill(process, SIGTERM);
  }

  // Where no rank sees a GPU, such a cell starts like any other, and says what is missing.
  bool takes_a_card(size_t index) const {
    return !places_.empty() && asks_for_a_gpu(plan_.cells[index]);
  }

  bool has_room_for(size_t index) const {
    int64_t threads = threads_of(plan_.cells[index]);
    for (const auto& entry : running_) threads += threads_of(plan_.cells[entry.second]);
    return running_.empty() || threads <= available_cores();
  }

  // In order, but a cell that waits for a GPU holds up none that needs only cores.
  void start_cells() {
    for (auto next = waiting_.begin(); next != waiting_.end() && has_room_for(*next);) {
      if (takes_a_card(*next) && free_cards_.empty()) {
        ++next;
      } else {
        start(*next);
        next = waiting_.erase(next);
      }
    }
  }

  void start(size_t index) {
    fs::create_directories(folder_of(index));
    const fs::path request = folder_of(index) / kCellRequest;
    write_file(request, stamps_[index] + to_yaml_in(request, plan_.cells[index].config));
    std::vector<std::string> command = worker_;
    command.push_back(fs::absolute(folder_of(index)));
    for (const auto& [key, origin] : plan_.cells[index].config.origins)
      command.push_back(fmt::format("{}={}", key, origin));
    std::string variable;
    if (takes_a_card(index)) {
      variable = only_this_card(card_of_[index] = free_cards_.front());
      free_cards_.pop_front();
    }
    running_[spawn(command, folder_of(index) / "log.txt", variable)] = index;
  }

  // Only its own processes are waited for, since the caller may have others.
  bool finish_one() {
    for (const auto& entry : running_) {
      int status = 0;
      if (waitpid(entry.first, &status, WNOHANG) == 0) continue;
      finish(running_.extract(entry.first).mapped(), status);
      return true;
    }
    return false;
  }

  void finish(size_t index, int status) {
    if (takes_a_card(index)) free_cards_.push_back(card_of_.at(index));
    failed_[index] = status != 0 && stop_requests() == 0;
    if (failed_[index] && WIFSIGNALED(status))
      append_to_file(folder_of(index) / "log.txt",
                     fmt::format("error: {}\n", strsignal(WTERMSIG(status))));
    const RunRecord run = record(index);
    std::string detail =
        std::isfinite(run.val_loss()) ? ", val_loss " + run.describe_loss(run.val_loss()) : "";
    if (run.config.is_ramp() && run.outcome() < RunOutcome::kFailed) {
      detail = ", " + ramp_ending(*run.summary);
      if (const double rate = largest_stable_rate(run); std::isfinite(rate))
        detail +=
            fmt::format(", stable up to {}{:.3g}", is_lower_bound(run) ? "at least " : "", rate);
    }
    if (!run.error.empty()) detail = ": " + run.error;
    const bool ran_whole =
        !run.failed && run.summary && run.summary->status == RunStatus::kCompleted;
    forecast_.end(index, ran_whole ? std::optional(run.summary->wall_s) : std::nullopt);
    ++ended_;
    // Without a terminal, lines that come this often leave no turn for the status.
    if (const std::string left = time_left(); !run.failed && !left.empty() && ended_ < to_run_)
      detail += fmt::format("; {} left", left);
    note(
        fmt::format("[{}/{}] {}: {}{}", ended_, to_run_, run.name, name_of(run.outcome()), detail));
  }

  // Empty until a cell has been timed. Which cells will be abandoned cannot be known.
  std::string time_left() const {
    const std::optional<double> seconds = forecast_.seconds_left();
    if (!seconds || stop_requests() > 0) return "";
    const bool may_end_early = std::ranges::any_of(
        plan_.cells, [](const SweepCell& cell) { return cell.config.stops_on_failure(); });
    return (may_end_early ? "up to " : "about ") + format_duration(*seconds);
  }

  void show_progress() {
    if (since_progress_.seconds() < 0.2) return;
    since_progress_ = {};
    for (const auto& [process, index] : running_) {
      if (const std::optional<CellPace> pace = read_pace(folder_of(index)))
        forecast_.update(index, *pace);
    }
    const std::string left = time_left();
    if (!left.empty() && ended_ == 0 && !std::exchange(has_forecast_, true))
      note(fmt::format("the sweep will take {}", left));
    show_status(fmt::format("{}/{} cells done, {} running, {} so far{}", ended_, to_run_,
                            running_.size(), format_duration(watch_.seconds()),
                            left.empty() ? "" : ", " + left + " left"));
  }

  const SweepPlan& plan_;
  const std::vector<std::string> stamps_;
  const fs::path folder_;
  const Ranks ranks_;
  const std::vector<std::string> worker_;
  std::vector<bool> failed_;
  std::deque<size_t> waiting_;
  std::map<pid_t, size_t> running_;
  std::vector<GpuPlace> places_;  // of all the ranks
  std::deque<int> free_cards_;    // an entry for each free place of this rank
  std::map<size_t, int> card_of_;
  size_t to_run_ = 0, ended_ = 0;
  Stopwatch watch_, since_progress_;
  Forecast forecast_{available_cores()};
  bool has_forecast_ = false;
};

}  // namespace

Table SweepResult::table() const {
  if (study.is_ramp()) return ramp_table(study);
  return study.part(true).arms.empty() ? study.table() : results_table(study, false);
}

void run_cell(const fs::path& folder, const std::vector<std::string>& given) {
  platform::end_with_parent();  // if the sweep is killed, the cell saves and stops
  Request config;
  apply_settings(read_settings(folder / kCellRequest), config);
  config.origins.clear();
  config.given.clear();  // the file has every key
  for (const std::string& entry : given) {
    const std::string key = entry.substr(0, entry.find('='));
    config.given.insert(key);
    config.origins[key] = entry.substr(key.size() + (key == entry ? 0 : 1));
  }
  config.train.threads = threads_of({.config = config});
  ReportWriter report;
  ProgressPrinter printer;
  PaceWriter pace;
  train(config, {.folder = folder, .resume = true, .observers = {&report, &printer, &pace}});
}

std::optional<SweepResult> run_sweep(SweepPlan plan, const SweepOptions& options) {
  const fs::path& folder = options.folder;
  const Ranks& ranks = options.ranks;
  if (plan.parameters) give_equal_parameters(plan);
  const std::vector<std::string> stamps = data_stamps(plan);
  std::optional<FolderLock> lock;
  if (ranks.leads()) lock.emplace(folder);
  if (fs::exists(folder / "metrics.jsonl"))
    refuse("{} holds a single run. Choose another --out", folder.string());
  const std::string table = start_of_file(folder / "results.csv", 1 << 16);
  check_replaceable(folder / "results.csv",
                    table.find("val_loss,outcome,folder") < table.find('\n'), "a table");
  Page::check_replaceable(folder / "report.html");
  for (size_t i = 0; i < plan.cells.size(); ++i)
    check_same_request(plan.cells[i], stamps[i], folder / plan.cells[i].folder);
  CellList list;
  if (ranks.leads()) {
    list = list_cells(plan, stamps, folder);
    list.title = options.title;
    write_cell_list(folder, list);
    if (!list.left_out.empty()) note(list.remark());
  }
  Sweep sweep(plan, stamps, options);
  const bool stopped = sweep.run();
  if (!ranks.leads()) return std::nullopt;

  std::vector<RunRecord> runs;
  int64_t failed = 0;
  for (ListedCell& cell : list.cells) {
    const auto planned = std::ranges::find(plan.cells, cell.folder, &SweepCell::folder);
    const bool is_earlier = planned == plan.cells.end();
    runs.push_back(is_earlier ? read_cell(folder, cell)
                              : sweep.record(planned - plan.cells.begin()));
    cell.failed = runs.back().failed;
    if (cell.failed && !is_earlier) ++failed;
  }
  write_cell_list(folder, list);
  write_file(folder / "results.csv", results_csv(plan.axes, runs));
  SweepResult result{{plan.axes, std::move(runs)}, failed, stopped};
  if (!list.left_out.empty()) result.study.remarks = {list.remark()};
  const Page page = report_page(options.title, result.study);
  Page::remove_figures(folder / "report.html", folder / "figures");
  page.save(folder / "report.html");
  page.save_figures(folder / "figures");
  return result;
}

}  // namespace tapeformer
