#include "train/runs/run_folder.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>

#include "train/engine/evaluation.h"
#include "train/io/json.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/runs/verdict.h"
#include "train/tasks/judged_metrics.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

constexpr std::array kStatusNames = {"completed", "interrupted", "diverged", "abandoned"};
constexpr std::array kFailureNames = {"plateau", "spike", "not finite"};

std::optional<double> number_in(const Json& object, const char* key) {
  const Json& value = member(object, key);
  return value.is_number() ? std::optional(value.get<double>()) : std::nullopt;
}

std::vector<double> numbers_in(const Json& list) {
  std::vector<double> numbers;
  for (const Json& value : list) numbers.push_back(value.is_number() ? value.get<double>() : NAN);
  return numbers;
}

TaskMetrics task_metrics_in(const Json& record, std::string_view prefix) {
  TaskMetrics metrics;
  for (const auto& entry : record.items()) {
    if (entry.key().starts_with(prefix) && !entry.key().ends_with("val_loss"))
      metrics[entry.key().substr(prefix.size())] =
          number_in(record, entry.key().c_str()).value_or(NAN);
  }
  return metrics;
}

// In summary.json, the names of the last step's scores start with last_.
FinalScores scores_in(const Json& record, const std::string& prefix) {
  return {number_in(record, (prefix + "val_loss").c_str()),
          task_metrics_in(record, prefix + "val_"), task_metrics_in(record, prefix + "train_")};
}

void add_scores(const FinalScores& scores, std::string_view prefix, OrderedJson& record) {
  const Metrics metrics{.val_loss = scores.val_loss.value_or(NAN),
                        .val_metrics = scores.val_metrics,
                        .train_metrics = scores.train_metrics};
  for (const auto& [name, value] : evaluation_scalars(metrics))
    record[fmt::format("{}{}", prefix, name)] = value;
}

bool holds_kept_weights(const fs::path& folder) {
  return std::ranges::any_of(fs::directory_iterator(folder), [](const fs::path& file) {
    return file.filename().string().starts_with("step-") && file.extension() == ".ckpt";
  });
}

// The whole lines of a log. A run that was killed may have left half of one at the end.
std::vector<std::pair<std::string, Json>> read_log(const fs::path& file) {
  std::vector<std::pair<std::string, Json>> records;
  if (!fs::exists(file)) return records;
  const std::string text = read_file(file);
  for (const std::string& line : split_lines(text.substr(0, text.rfind('\n') + 1))) {
    Json record = Json::parse(line, nullptr, false);
    if (member(record, "step").is_number_integer()) records.emplace_back(line, std::move(record));
  }
  return records;
}

// A user may well give a file of their own that name.
bool holds_our_samples(const fs::path& folder) {
  const std::string start = start_of_file(folder / "samples.jsonl", 64);
  return start.starts_with(R"({"step":)") && start.find(R"(,"prompt":")") != std::string::npos;
}

int64_t highest_run_number(const std::string& name) {
  int64_t highest = 0;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator("runs", absent)) {
    const std::string folder = entry.path().filename().string();
    if (!folder.starts_with(name + "-")) continue;
    int32_t number = 0;
    const char* end = folder.data() + folder.size();
    if (std::from_chars(folder.data() + name.size() + 1, end, number).ptr == end) {
      highest = std::max<int64_t>(highest, number);
    }
  }
  return highest;
}

fs::path numbered(const std::string& name, int64_t number) {
  return fs::path("runs") / fmt::format("{}-{}", name, number);
}

bool make_folder(const fs::path& folder) {
  std::error_code error;
  const bool made = fs::create_directories(folder, error);
  if (error) refuse("cannot make the folder {}: {}", folder.string(), error.message());
  return made;
}

}  // namespace

const char* name_of(RunStatus status) { return kStatusNames.at(static_cast<size_t>(status)); }

const char* name_of(Failure::Kind kind) { return kFailureNames.at(kind); }

Scalars training_scalars(const Metrics& metrics) {
  Scalars scalars = {{"loss", metrics.loss},
                     {"lr", metrics.lr},
                     {"grad_norm", metrics.grad_norm},
                     {"tokens_per_s", std::round(metrics.tokens_per_s)}};
  if (metrics.balance_loss) scalars.emplace_back("balance_loss", *metrics.balance_loss);
  if (metrics.auxiliary_loss) scalars.emplace_back("auxiliary_loss", *metrics.auxiliary_loss);
  scalars.insert(scalars.end(), metrics.step_metrics.begin(), metrics.step_metrics.end());
  return scalars;
}

Scalars evaluation_scalars(const Metrics& metrics) {
  if (!metrics.val_loss) return {};
  Scalars scalars = {{"val_loss", *metrics.val_loss}};
  for (const auto& [name, value] : metrics.val_metrics) scalars.emplace_back("val_" + name, value);
  for (const auto& [name, value] : metrics.train_metrics)
    scalars.emplace_back("train_" + name, value);
  return scalars;
}

std::vector<Metrics> read_metrics(const fs::path& folder) {
  std::vector<Metrics> all;
  for (const auto& entry : read_log(folder / "metrics.jsonl")) {
    const Json& record = entry.second;
    const auto number = [&](const char* key) { return number_in(record, key).value_or(NAN); };
    Metrics& line = all.emplace_back(Metrics{record.at("step"), number("loss"), number("lr"),
                                             number("grad_norm"), number("tokens_per_s")});
    if (record.contains("val_loss")) line.val_loss = number("val_loss");
    line.val_metrics = task_metrics_in(record, "val_");
    line.train_metrics = task_metrics_in(record, "train_");
  }
  return all;
}

std::vector<Diagnostics> read_diagnostics(const fs::path& folder) {
  std::vector<Diagnostics> all;
  for (const auto& [line, record] : read_log(folder / "diagnostics.jsonl")) {
    Diagnostics& entry = all.emplace_back(
        Diagnostics{.step = record.at("step"),
                    .log_z = number_in(record, "log_z").value_or(NAN),
                    .output_change = number_in(record, "output_change").value_or(NAN),
                    .total_weight_norm = number_in(record, "total_weight_norm").value_or(NAN)});
    for (size_t measure = 0; measure < kLayerMeasures; ++measure) {
      entry.layers[measure] = numbers_in(member(record, kMeasureNames[measure].key));
    }
    entry.sharpness = number_in(record, "sharpness").value_or(NAN);
    entry.adam_sharpness = number_in(record, "adam_sharpness").value_or(NAN);
    for (const Json& layer : member(record, "expert_load"))
      entry.expert_load.push_back(numbers_in(layer));
  }
  return all;
}

std::vector<TextSample> read_samples(const fs::path& folder) {
  std::vector<TextSample> all;
  if (!holds_our_samples(folder)) return all;
  for (const auto& [line, record] : read_log(folder / "samples.jsonl")) {
    if (member(record, "prompt").is_string() && member(record, "text").is_string())
      all.push_back({record.at("step"), record.at("prompt"), record.at("text")});
  }
  return all;
}

Json read_review(const fs::path& folder) {
  const Json review = Json::parse(start_of_file(folder / "review.json", 64 << 20), nullptr, false);
  return review.is_object() ? review : Json();
}

std::vector<SourceScore> scores_by_source(const TaskMetrics& metrics) {
  std::vector<SourceScore> scores;
  for (const auto& [key, loss] : metrics) {
    if (!key.starts_with(kLossOfSource)) continue;
    const std::string name = key.substr(kLossOfSource.size());
    const auto bits = metrics.find(fmt::format("{}/{}", kBitsPerByte, name));
    scores.push_back({name, loss, bits != metrics.end() ? bits->second : NAN});
  }
  return scores;
}

std::string describe_score(const Metrics& metrics) {
  const bool leads_with_reward = metrics.main_metric == kRewardMetric;
  std::string text =
      leads_with_reward ? "" : fmt::format("val_loss {:.3f}", metrics.val_loss.value_or(NAN));
  if (metrics.val_metrics.contains(kBitsPerByte) && metrics.main_metric != kBitsPerByte)
    text += fmt::format("  val_{} {:.3f}", kBitsPerByte, metrics.val_metrics.at(kBitsPerByte));
  std::string name = metrics.main_metric.empty() ? "exact_match" : metrics.main_metric;
  // Unless labels are part of it, a student's own loss is its divergence.
  const TaskMetrics& scores = metrics.val_metrics;
  if (name == kObjectiveMetric && scores.contains(kDivergenceMetric) &&
      std::abs(scores.at(name) - scores.at(kDivergenceMetric)) < 1e-5)
    name = kDivergenceMetric;
  for (const auto& [split, values] :
       {std::pair("val", metrics.val_metrics), {"train", metrics.train_metrics}}) {
    if (values.contains(name)) text += fmt::format("  {}_{} {:.3f}", split, name, values.at(name));
  }
  for (const char* also : {kDivergenceMetric, "margin", "chosen_log_prob"}) {
    const bool is_judged = metrics.main_metric == kObjectiveMetric || scores.contains(kChosenDrop);
    if (is_judged && also != name && scores.contains(also))
      text += fmt::format("  val_{} {:.3f}", also, scores.at(also));
  }
  if (leads_with_reward) text = text.empty() ? "val_reward none" : text.substr(2);
  for (const auto& [source, loss, bits] : scores_by_source(metrics.val_metrics)) {
    text += fmt::format("\n  {}: val_loss {:.3f}", source, loss);
    if (std::isfinite(bits)) text += fmt::format("  val_{} {:.3f}", kBitsPerByte, bits);
  }
  for (const TextSample& sample : metrics.samples) {
    text += fmt::format("\n  sample: {}{}",
                        sample.prompt.empty() ? "" : printable_in_quotes(sample.prompt) + " → ",
                        printable_in_quotes(sample.text));
  }
  return text;
}

std::optional<Summary> read_summary(const fs::path& folder) {
  if (!fs::exists(folder / "summary.json")) return std::nullopt;
  const Json record = Json::parse(read_file(folder / "summary.json"), nullptr, false);
  for (size_t status = 0; status < kStatusNames.size(); ++status) {
    if (member(record, "status") != kStatusNames[status]) continue;
    const FinalScores scores = scores_in(record, "");
    Summary summary{.status = static_cast<RunStatus>(status),
                    .steps = std::llround(number_in(record, "steps").value_or(0)),
                    .parameters = std::llround(number_in(record, "parameters").value_or(0)),
                    .wall_s = number_in(record, "wall_s").value_or(0),
                    .val_loss = scores.val_loss,
                    .val_metrics = scores.val_metrics,
                    .train_metrics = scores.train_metrics,
                    .baseline_loss = number_in(record, "frequency_loss"),
                    .baseline_accuracy = number_in(record, "frequency_accuracy"),
                    .scored_share = number_in(record, "scored_share").value_or(1)};
    if (member(record, "main_metric").is_string()) summary.main_metric = record["main_metric"];
    summary.fitted_head = member(record, "fitted_head") == true;
    if (const auto step = number_in(record, "best_step")) summary.best_step = std::llround(*step);
    if (record.contains("last_val_loss") && record["last_val_loss"] != member(record, "val_loss"))
      summary.last = scores_in(record, "last_");
    if (member(record, "loss_of").is_string()) summary.loss_of = record["loss_of"];
    if (member(record, "stop_reason").is_string()) summary.stop_reason = record["stop_reason"];
    summary.start_reward = number_in(record, "start_reward");
    summary.start_loss = number_in(record, "start_loss");
    summary.first_loss = number_in(record, "first_loss");
    summary.tokens = number_in(record, "tokens");
    summary.flops = number_in(record, "flops");
    for (const Failure::Kind kind : {Failure::kPlateau, Failure::kSpike, Failure::kNotFinite}) {
      if (member(record, "failure") == name_of(kind))
        summary.failure = {kind, std::llround(number_in(record, "failure_step").value_or(0))};
    }
    summary.largest_stable_lr = number_in(record, "largest_stable_lr");
    summary.was_failing = member(record, "was_failing") == true;
    summary.loss_spike_score = number_in(record, "loss_spike_score");
    summary.grad_norm_spike_score = number_in(record, "grad_norm_spike_score");
    return summary;
  }
  return std::nullopt;
}

// The kernel drops the lock when the process ends, however it ends. On NFS it needs a file that is
// open for writing.
FolderLock::FolderLock(const fs::path& folder)
    : file_(folder / ".tapeformer-lock"), handle_(nullptr, std::fclose) {
  make_folder(folder);
  // The last holder may have removed the file between our opening it and our locking it.
  for (struct stat status{}; status.st_nlink == 0; fstat(fileno(handle_.get()), &status)) {
    handle_.reset(std::fopen(file_.c_str(), "ae"));
    if (!handle_)
      refuse("cannot write in the folder {}: {}", folder.string(), std::strerror(errno));
    if (flock(fileno(handle_.get()), LOCK_EX | LOCK_NB) == 0) continue;
    if (errno == EWOULDBLOCK) {
      refuse("another tapeformer is running in {}. Wait for it, or choose another --out",
             folder.string());
    }
    note(fmt::format("warning: cannot lock {}: {}. Run nothing else in it", folder.string(),
                     std::strerror(errno)));
  }
}

FolderLock::~FolderLock() {
  std::error_code ignored;
  fs::remove(file_, ignored);
}

RunFolder::RunFolder(const fs::path& path, bool resume) : path_(path), lock_(path) {
  const bool holds_run = fs::exists(path / "metrics.jsonl") || fs::exists(last()) ||
                         fs::exists(previous()) || fs::exists(best()) || holds_kept_weights(path);
  if (holds_run && !resume) {
    refuse("{} already holds a run. Continue it with --resume, or choose another --out",
           path.string());
  }
  if (!holds_run &&
      (fs::exists(path / "config.json") || fs::exists(path / "adapter_config.json"))) {
    refuse("{} holds a model, which a run's checkpoints would hide. Choose another --out",
           path.string());
  }
  // Other trainers write a metrics.jsonl too.
  const fs::path metrics = path / "metrics.jsonl";
  const std::string logged = start_of_file(metrics, 256);
  check_replaceable(metrics,
                    logged.starts_with(R"({"step":0,"val_loss":)") ||
                        (logged.starts_with(R"({"step":)") &&
                         logged.find(R"(,"tokens_per_s":)") != std::string::npos),
                    "a log");
  for (const char* name :
       {"config.yaml", "diagnostics.jsonl", "summary.json", "report.html", "start.ckpt"}) {
    if (!holds_run && fs::exists(path / name)) {
      refuse("{} has a {} that a run would overwrite. Choose another --out", path.string(), name);
    }
  }
}

fs::path RunFolder::fresh(const std::string& name) {
  for (int64_t number = highest_run_number(name) + 1;; ++number) {
    if (make_folder(numbered(name, number))) return numbered(name, number);
  }
}

std::optional<fs::path> RunFolder::latest(const std::string& name) {
  const int64_t number = highest_run_number(name);
  return number > 0 ? std::optional(numbered(name, number)) : std::nullopt;
}

void RunFolder::start(const std::string& config_yaml, int64_t step) {
  std::vector<const char*> logs = {"metrics.jsonl", "diagnostics.jsonl"};
  if (holds_our_samples(path_)) logs.push_back("samples.jsonl");
  for (const char* name : logs) {
    std::string kept;
    for (const auto& [line, record] : read_log(path_ / name)) {
      if (step > 0 && record.at("step") <= step) kept += line + "\n";
    }
    write_file(path_ / name, kept);
  }
  const std::vector<Metrics> logged = read_metrics(path_);
  if (!logged.empty() && !logged.back().val_loss) open_line_ = logged.back().step;
  if (const auto samples = read_samples(path_); !samples.empty())
    sampled_step_ = samples.back().step;
  write_file(config(), config_yaml);   // after metrics.jsonl, which marks a run's folder
  fs::remove(path_ / "summary.json");  // it is about an earlier stop
  if (step == 0) fs::remove(start_weights());
  events_.emplace(path_, step + 1);
}

void RunFolder::log(const Metrics& metrics) {
  open_line_ = metrics.step;
  const Scalars scalars = training_scalars(metrics);
  OrderedJson line = {{"step", metrics.step}};
  for (const auto& [key, value] : scalars) line[key] = value;
  append_to_file(path_ / "metrics.jsonl", line.dump() + "\n");
  events_->write(metrics.step, scalars);
}

// The line grows in place, by one write over its closing brace.
void RunFolder::log_score(const Metrics& metrics) const {
  constexpr std::string_view kLineEnd = "}\n";
  const Scalars scalars = evaluation_scalars(metrics);
  OrderedJson more;
  for (const auto& [key, value] : scalars) more[key] = value;
  const std::string rest = "," + more.dump().substr(1) + "\n";
  if (metrics.step == 0) append_to_file(path_ / "metrics.jsonl", R"({"step":0)" + rest);
  if (open_line_ == metrics.step)
    replace_end_of_file(path_ / "metrics.jsonl", kLineEnd.size(), rest);
  events_->write(metrics.step, scalars);
}

void RunFolder::write_review(int64_t step, Json review) const {
  if (review.is_null()) return;
  review["step"] = step;
  check_replaceable(path_ / "review.json", read_review(path_).contains("mistakes"),
                    "a run's review");
  write_file(path_ / "review.json", review.dump() + "\n");
}

void RunFolder::log(const Diagnostics& diagnostics) const {
  constexpr size_t kMostLayersPlotted = 64;  // TensorBoard draws a chart for each
  std::vector<std::pair<std::string, double>> scalars = {
      {"log_z", diagnostics.log_z},
      {"output_change", diagnostics.output_change},
      {"total_weight_norm", diagnostics.total_weight_norm}};
  for (const auto& [key, value] : {std::pair("sharpness", diagnostics.sharpness),
                                   {"adam_sharpness", diagnostics.adam_sharpness}}) {
    if (std::isfinite(value)) scalars.emplace_back(key, value);
  }
  OrderedJson line = {{"step", diagnostics.step}};
  for (const auto& [key, value] : scalars) line[key] = value;
  for (size_t measure = 0; measure < kLayerMeasures; ++measure) {
    const std::vector<double>& values = diagnostics.layers[measure];
    line[kMeasureNames[measure].key] = values;
    for (size_t layer = 0; layer < values.size();
         layer += (values.size() - 1) / kMostLayersPlotted + 1) {
      scalars.emplace_back(fmt::format("{}/layer_{}", kMeasureNames[measure].key, layer + 1),
                           values[layer]);
    }
  }
  if (!diagnostics.expert_load.empty()) line["expert_load"] = diagnostics.expert_load;
  append_to_file(path_ / "diagnostics.jsonl", line.dump() + "\n");
  events_->write(diagnostics.step, scalars);
}

void RunFolder::log(const std::vector<TextSample>& samples) {
  const fs::path file = path_ / "samples.jsonl";
  if (!start_of_file(file, 1).empty() && !holds_our_samples(path_))
    refuse("{} is not a run's own file. Move it away", file.string());
  std::string lines;
  for (const auto& [step, prompt, text] : samples)
    lines += OrderedJson{{"step", step}, {"prompt", prompt}, {"text", text}}.dump() + "\n";
  append_to_file(file, lines);
  sampled_step_ = samples.front().step;
  for (size_t i = 0; i < samples.size(); ++i) {
    const std::string& prompt = samples[i].prompt;
    events_->write_text(sampled_step_, fmt::format("samples/{}", i + 1),
                        (prompt.empty() ? "" : prompt + " → ") + samples[i].text);
  }
}

void RunFolder::write_summary(const Summary& summary) const {
  OrderedJson record = {
      {"status", name_of(summary.status)},
      {"steps", summary.steps},
      {"parameters", summary.parameters},
      {"wall_s", std::round(summary.wall_s * 1000) / 1000},
      {"best_val_loss", summary.best_step ? summary.val_loss.value_or(NAN) : NAN}};
  add_scores({summary.val_loss, summary.val_metrics, summary.train_metrics}, "", record);
  add_scores(summary.at_last_step(), "last_", record);
  record["frequency_loss"] = summary.baseline_loss.value_or(NAN);
  if (summary.first_loss) record["first_loss"] = *summary.first_loss;
  if (summary.baseline_accuracy) record["frequency_accuracy"] = *summary.baseline_accuracy;
  if (summary.val_loss || summary.status == RunStatus::kDiverged)
    record["outcome"] = name_of(verdict_of(summary));
  if (summary.tokens) record["tokens"] = std::llround(*summary.tokens);
  if (summary.flops) record["flops"] = *summary.flops;
  record["loss_spike_score"] = summary.loss_spike_score.value_or(NAN);
  record["grad_norm_spike_score"] = summary.grad_norm_spike_score.value_or(NAN);
  if (!summary.main_metric.empty()) record["main_metric"] = summary.main_metric;
  if (summary.fitted_head) record["fitted_head"] = true;
  if (!summary.loss_of.empty()) record["loss_of"] = summary.loss_of;
  if (!summary.stop_reason.empty()) record["stop_reason"] = valid_utf8(summary.stop_reason);
  if (summary.start_loss) record["start_loss"] = *summary.start_loss;
  if (summary.start_reward) record["start_reward"] = *summary.start_reward;
  if (summary.best_step) record["best_step"] = *summary.best_step;
  if (summary.scored_share < 1) record["scored_share"] = summary.scored_share;
  if (summary.failure) {
    record["failure"] = name_of(summary.failure->kind);
    record["failure_step"] = summary.failure->step;
  }
  if (summary.largest_stable_lr) {
    record["largest_stable_lr"] = *summary.largest_stable_lr;
    record["is_lower_bound"] = !summary.failure;
    if (summary.was_failing) record["was_failing"] = true;
  }
  write_file(path_ / "summary.json", record.dump(2) + "\n");
}

}  // namespace tapeformer
