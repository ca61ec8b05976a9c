#include "train/lab/sweep.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <deque>

#include "core/check.h"
#include "core/machine.h"
#include "train/config/config_keys.h"
#include "train/config/config_paths.h"
#include "train/engine/evaluation.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/lab/report.h"
#include "train/lab/spawn.h"
#include "train/models/resolve.h"
#include "train/runs/code_versions.h"
#include "train/runs/progress_printer.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// The config as the sweep asked for it. The run's own config.yaml has more filled in.
constexpr const char* kRequest = "cell.yaml";

int64_t threads_of(const SweepCell& cell) {
  return std::max<int64_t>(1, cell.config.train.threads);
}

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

// Results from other settings, text or code must not end up in one table with new ones.
void check_same_request(const SweepCell& cell, const std::string& stamp, const fs::path& run) {
  if (!fs::exists(run / kRequest) || !fs::exists(run / "metrics.jsonl")) return;
  Config earlier;
  apply_settings(read_settings(run / kRequest), earlier);
  follow_moves(earlier, cell.config);
  for (const Difference& change : differences(earlier, cell.config)) {
    if (change.key == "train.threads") continue;
    refuse("{} was run with {}: {}, and now it is {}. Restore that, or choose another --out",
           run.string(), change.key, change.before, change.after);
  }
  check_same_code(cell.config, run);
  if (!starts_with(run / kRequest, stamp)) {
    refuse(
        "the text in data.path has changed since {} was run, or an earlier release of tapeformer "
        "ran it, and read or split the data in another way. Restore it, or choose another --out",
        run.string());
  }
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
    int unfinished = 0;
    for (size_t i = 0; i < plan.cells.size(); ++i) {
      check_same_request(plan.cells[i], stamps_[i], folder_of(i));
      const RunStatus status = read_summary(folder_of(i)).value_or(Summary()).status;
      if (status == RunStatus::kInterrupted && unfinished++ % ranks_.count == ranks_.index)
        waiting_.push_back(i);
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
    note(fmt::format("{}{} of {} cells to run, on {} core(s), into {}",
                     ranks_.count > 1 ? fmt::format("rank {}: ", ranks_.index) : "", to_run_,
                     plan_.cells.size(), available_cores(), folder_.string()));
    bool stopping = false;
    while (!running_.empty() || (!waiting_.empty() && !stopping)) {
      if (stop_requests() > 0 && !std::exchange(stopping, true)) stop_cells();
      while (!stopping && !waiting_.empty() && has_room_for(waiting_.front())) start_next();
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
    return run;
  }

 private:
  fs::path folder_of(size_t index) const { return folder_ / plan_.cells[index].folder; }

  void stop_cells() const {
    for (const auto& [process, index] : running_) kill(process, SIGTERM);
  }

  bool has_room_for(size_t index) const {
    int64_t threads = threads_of(plan_.cells[index]);
    for (const auto& entry : running_) threads += threads_of(plan_.cells[entry.second]);
    return running_.empty() || threads <= available_cores();
  }

  void start_next() {
    const size_t index = waiting_.front();
    waiting_.pop_front();
    fs::create_directories(folder_of(index));
    const fs::path request = folder_of(index) / kRequest;
    write_file(request, stamps_[index] + to_yaml_in(request, plan_.cells[index].config));
    std::vector<std::string> command = worker_;
    command.push_back(fs::absolute(folder_of(index)));
    for (const auto& [key, origin] : plan_.cells[index].config.origins)
      command.push_back(fmt::format("{}={}", key, origin));
    running_[spawn(command, folder_of(index) / "log.txt")] = index;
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
    failed_[index] = status != 0 && stop_requests() == 0;
    const RunRecord run = record(index);
    std::string detail =
        std::isfinite(run.val_loss()) ? ", val_loss " + run.describe_loss(run.val_loss()) : "";
    if (run.failed && WIFSIGNALED(status)) {
      detail = fmt::format(": {}", strsignal(WTERMSIG(status)));
    } else if (run.failed && fs::exists(folder_of(index) / "log.txt")) {
      const std::vector<std::string> log = split_lines(read_file(folder_of(index) / "log.txt"));
      if (!log.empty()) detail = ", with " + log.back();
    }
    note(fmt::format("[{}/{}] {}: {}{}", ++ended_, to_run_, run.name, name_of(run.outcome()),
                     detail));
    expected_seconds_ =
        watch_.seconds() * static_cast<double>(to_run_) / static_cast<double>(ended_);
  }

  void show_progress() const {
    show_status(fmt::format(
        "{}/{} cells done, {} running, {} so far{}", ended_, to_run_, running_.size(),
        format_duration(watch_.seconds()),
        ended_ > 0
            ? ", about " + format_duration(std::max(0.0, expected_seconds_ - watch_.seconds())) +
                  " left"
            : ""));
  }

  const SweepPlan& plan_;
  const std::vector<std::string> stamps_;
  const fs::path folder_;
  const Ranks ranks_;
  const std::vector<std::string> worker_;
  std::vector<bool> failed_;
  std::deque<size_t> waiting_;
  std::map<pid_t, size_t> running_;
  size_t to_run_ = 0, ended_ = 0;
  Stopwatch watch_;
  double expected_seconds_ = 0;
};

}  // namespace

void run_cell(const fs::path& folder, const std::vector<std::string>& given) {
  prctl(PR_SET_PDEATHSIG, SIGTERM);  // if the sweep is killed, the cell saves and stops
  Request config;
  apply_settings(read_settings(folder / kRequest), config);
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
  train(config, {.folder = folder, .resume = true, .observers = {&report, &printer}});
}

std::optional<SweepResult> run_sweep(const SweepPlan& plan, const SweepOptions& options) {
  const fs::path& folder = options.folder;
  const Ranks& ranks = options.ranks;
  const std::vector<std::string> stamps = data_stamps(plan);
  std::optional<FolderLock> lock;
  if (ranks.leads()) lock.emplace(folder);
  if (fs::exists(folder / "metrics.jsonl"))
    refuse("{} holds a single run. Choose another --out", folder.string());
  const std::string table = start_of_file(folder / "results.csv", 1 << 16);
  check_replaceable(folder / "results.csv",
                    table.find("val_loss,outcome,folder") < table.find('\n'), "a table");
  Page::check_replaceable(folder / "report.html");
  if (ranks.leads())
    write_file(folder / ".tapeformer-sweep", "");  // so that it is never read as data
  Sweep sweep(plan, stamps, options);
  const bool stopped = sweep.run();
  if (!ranks.leads()) return std::nullopt;

  std::vector<RunRecord> runs;
  Table results = {plan.axes};
  results[0].insert(results[0].end(), {"val_loss", "outcome", "folder", "parameters", "tokens",
                                       "flops", "seconds", "val_bits_per_byte"});
  for (size_t i = 0; i < plan.cells.size(); ++i) {
    const RunRecord& run = runs.emplace_back(sweep.record(i));
    std::vector<std::string>& row = results.emplace_back(run.values);
    const auto cell = [](double value) {
      return std::isfinite(value) ? fmt::format("{}", value) : "";
    };
    row.insert(row.end(), {cell(run.val_loss()), name_of(run.outcome()), run.name});
    if (const std::optional<Summary>& summary = run.summary) {
      row.insert(row.end(),
                 {std::to_string(summary->parameters), cell(summary->tokens.value_or(NAN)),
                  cell(std::round(summary->flops.value_or(NAN))), cell(summary->wall_s)});
      if (std::isfinite(run.val_loss()) && summary->val_metrics.contains(kBitsPerByte))
        row.push_back(cell(summary->val_metrics.at(kBitsPerByte)));
    }
    row.resize(results[0].size());
  }
  write_file(folder / "results.csv", format_csv(results));
  const int64_t failed = std::ranges::count(runs, true, &RunRecord::failed);
  SweepResult result{{plan.axes, std::move(runs)}, failed, stopped};
  const Page page = report_page(options.title, result.study);
  page.save(folder / "report.html");
  page.save_figures(folder / "figures");
  return result;
}

}  // namespace tapeformer
