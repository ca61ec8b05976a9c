#include "train/lab/study.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/check.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/engine/evaluation.h"
#include "train/io/text.h"
#include "train/tasks/judged_metrics.h"

namespace tapeformer {

RunRecord RunRecord::read(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder / "metrics.jsonl")) {
    refuse("{} is not a run folder: it has no metrics.jsonl", folder.string());
  }
  RunRecord run;
  run.name = std::filesystem::canonical(folder).filename();
  run.config = stored_config(read_settings(folder / "config.yaml"));
  run.summary = read_summary(folder);
  run.metrics = read_metrics(folder);
  run.diagnostics = read_diagnostics(folder);
  run.review = read_review(folder);
  run.samples = read_samples(folder);
  return run;
}

double RunRecord::val_loss() const {
  if (!summary || verdict_of(*summary) == RunOutcome::kDiverged) return NAN;
  return loss_factor * summary->val_loss.value_or(NAN);
}

double RunRecord::last_val_loss() const {
  return summary ? loss_factor * summary->at_last_step().val_loss.value_or(NAN) : NAN;
}

double RunRecord::capped_loss() const {
  if (outcome() > RunOutcome::kDiverged || std::isnan(first_loss())) return NAN;
  return std::fmin(last_val_loss(), first_loss());
}

double RunRecord::bits_per_byte_factor() const {
  if (!summary || !summary->val_metrics.contains(kBitsPerByte)) return NAN;
  return summary->val_metrics.at(kBitsPerByte) / summary->val_loss.value_or(NAN);
}

std::string RunRecord::describe_loss(double loss) const {
  const double bits = loss / loss_factor * bits_per_byte_factor();
  if (loss_factor != 1 || !std::isfinite(bits)) return format_loss(loss);
  return fmt::format("{} ({} bits per byte)", format_loss(loss), format_loss(bits));
}

double RunRecord::first_loss() const {
  const auto first =
      std::ranges::find_if(metrics, [](const Metrics& line) { return line.step > 0; });
  return first != metrics.end() ? loss_factor * first->loss : NAN;
}

std::string RunRecord::shown_metric() const {
  if (summary && !summary->main_metric.empty()) return summary->main_metric;
  return summary && summary->val_metrics.contains("exact_match") ? "exact_match" : "accuracy";
}

bool RunRecord::shows_accuracy_by_token() const {
  return shown_metric() == "accuracy" && config.model.predicts_tokens() &&
         summary.value_or(Summary()).main_metric.empty();
}

std::string metric_words(const std::string& name) {
  if (name == "exact_match") return "accuracy on whole answers";
  if (name == "f1") return "F1";
  if (name == "wer") return "word error rate";
  return name == "spearman" ? "Spearman correlation" : name;
}

std::string format_loss(double loss) {
  return std::abs(loss) < 0.1 ? fmt::format("{:.3g}", loss) : fmt::format("{:.3f}", loss);
}

RunOutcome RunRecord::outcome() const {
  if (failed) return RunOutcome::kFailed;
  if (!summary || summary->status == RunStatus::kInterrupted) return RunOutcome::kUnfinished;
  return verdict_of(*summary);
}

int64_t Arm::count(RunOutcome outcome) const {
  return std::ranges::count(runs, outcome, &RunRecord::outcome);
}

std::string Arm::outcomes() const {
  std::vector<std::string> counts;
  for (int i = 0; i <= static_cast<int>(RunOutcome::kUnfinished); ++i) {
    const auto outcome = static_cast<RunOutcome>(i);
    if (count(outcome) > 0)
      counts.push_back(fmt::format("{} {}", count(outcome), name_of(outcome)));
  }
  return fmt::format("{}{}", fmt::join(counts, ", "), error());
}

std::string Arm::error() const {
  for (const RunRecord& run : runs) {
    if (!run.error.empty()) return fmt::format(" ({})", run.error);
  }
  return "";
}

bool Arm::is_complete() const {
  return std::ranges::all_of(runs, [](const RunRecord& run) {
    return run.outcome() < RunOutcome::kAbandoned && std::isfinite(run.val_loss());
  });
}

Estimate Arm::estimate(const std::function<double(const RunRecord&)>& measure) const {
  ValuesBySeed values;
  for (const RunRecord& run : runs) values[run.config.seed].push_back(measure(run));
  return Estimate::of(values);
}

std::vector<std::string> differing_keys(const std::vector<const RunRecord*>& runs) {
  std::vector<std::string> keys;
  for (const RunRecord* run : runs) {
    for (const Difference& difference : differences(runs.front()->config, run->config)) {
      if (difference.key != "seed" && std::ranges::count(keys, difference.key) == 0)
        keys.push_back(difference.key);
    }
  }
  return keys;
}

// Along each axis, numbers go by size, and names in the order that they first come.
static void put_in_order(std::vector<Arm>& arms, size_t axes) {
  std::vector<std::map<std::string, double>> ranks(axes);
  for (size_t axis = 0; axis < axes; ++axis) {
    const auto number = [axis](const Arm& arm) { return number_in_text(arm.values[axis]); };
    const bool numeric =
        std::ranges::all_of(arms, [&](const Arm& arm) { return number(arm).has_value(); });
    for (const Arm& arm : arms)
      ranks[axis].emplace(arm.values[axis],
                          numeric ? *number(arm) : static_cast<double>(ranks[axis].size()));
  }
  for (size_t axis = axes; axis-- > 0;)
    std::ranges::stable_sort(arms, {},
                             [&](const Arm& arm) { return ranks[axis][arm.values[axis]]; });
}

// A published model brings its tokenizer without naming it in the config. It shows in how many
// bytes a token stands for.
static bool tokenizers_differ(const std::vector<RunRecord>& runs) {
  std::set<std::pair<std::string, int64_t>> named;
  double least = INFINITY, most = 0;
  for (const RunRecord& run : runs) {
    if (!run.config.model.predicts_tokens()) return false;
    const DataConfig& data = run.config.data;
    named.emplace(data.tokenizer, data.tokenizer == "bpe" ? data.vocab_size : 0);
    least = std::fmin(least, run.bits_per_byte_factor());
    most = std::fmax(most, run.bits_per_byte_factor());
  }
  return named.size() > 1 || most > 1.002 * least;
}

// A run that diverged before any evaluation takes the factor of another with its tokenizer.
static void convert_to_bits_per_byte(std::vector<RunRecord>& runs) {
  for (RunRecord& run : runs) {
    run.loss_factor = run.bits_per_byte_factor();
    for (size_t i = 0; i < runs.size() && std::isnan(run.loss_factor); ++i) {
      const Config &own = run.config, &other = runs[i].config;
      if (own.data.tokenizer == other.data.tokenizer &&
          own.data.vocab_size == other.data.vocab_size && own.init_from == other.init_from)
        run.loss_factor = runs[i].bits_per_byte_factor();
    }
  }
}

static std::string unit_of(const std::vector<RunRecord>& runs) {
  if (tokenizers_differ(runs)) return kBitsPerByteUnit;
  const auto is_of_rewards = [](const RunRecord& run) {
    return run.shown_metric() == kRewardMetric;
  };
  if (std::ranges::any_of(runs, is_of_rewards)) return "minus the reward";
  const auto is_regression = [](const RunRecord& run) {
    return run.config.model.labels.size() == 1 && run.config.objective.loss != LabelLoss::kBinary;
  };
  return std::ranges::any_of(runs, is_regression) ? "squared error" : kNats;
}

Study::Study(std::vector<std::string> all_axes, std::vector<RunRecord> runs)
    : axes(std::move(all_axes)), unit(unit_of(runs)) {
  const auto seed = std::ranges::find(axes, "seed") - axes.begin();
  const bool has_seed = seed < std::ssize(axes);
  if (has_seed) axes.erase(axes.begin() + seed);
  if (unit == kBitsPerByteUnit) convert_to_bits_per_byte(runs);
  for (RunRecord& run : runs) {
    if (has_seed) run.values.erase(run.values.begin() + seed);
    const auto found = std::ranges::find(arms, run.values, &Arm::values);
    (found != arms.end() ? *found : arms.emplace_back(Arm{run.values}))
        .runs.push_back(std::move(run));
  }
  put_in_order(arms, axes.size());
}

Study Study::of(std::vector<RunRecord> runs) {
  constexpr size_t kMostAxes = 3;
  std::vector<const RunRecord*> all;
  all.reserve(runs.size());
  for (const RunRecord& run : runs) all.push_back(&run);
  const std::vector<std::string> keys = differing_keys(all);
  const bool by_name = keys.size() > kMostAxes;
  std::map<std::vector<std::string>, std::vector<std::string>> names;  // of each setting's seeds
  for (RunRecord& run : runs) {
    run.values.clear();
    for (const std::string& key : keys) run.values.push_back(value_of(run.config, key));
    names[run.values].push_back(run.name);
  }
  if (!by_name) return {keys, std::move(runs)};
  for (RunRecord& run : runs) {
    const std::vector<std::string>& own = names[run.values];
    run.values = {own.size() == 1 ? own[0] : fmt::format("{} and {} more", own[0], own.size() - 1)};
  }
  return {{"run"}, std::move(runs)};
}

Study Study::side_by_side(const std::vector<std::pair<std::string, Study>>& folders) {
  struct Setting {
    std::vector<std::string> values, folders;
    std::vector<RunRecord> runs;
  };
  std::vector<std::string> axes = folders[0].second.axes, remarks;
  const bool shares_axes =
      std::ranges::all_of(folders, [&](const auto& folder) { return folder.second.axes == axes; });
  std::vector<Setting> settings;
  for (const auto& [folder, study] : folders) {
    for (const Arm& arm : study.arms) {
      const Setting own{shares_axes ? arm.values : std::vector{study.label(arm)}};
      const auto found = std::ranges::find_if(settings, [&](const Setting& other) {
        return other.values == own.values &&
               differing_keys({other.runs.data(), arm.runs.data()}).empty();
      });
      Setting& setting = found != settings.end() ? *found : settings.emplace_back(own);
      setting.folders.push_back(folder);
      setting.runs.insert(setting.runs.end(), arm.runs.begin(), arm.runs.end());
    }
    for (const std::string& remark : study.remarks)
      remarks.push_back(fmt::format("{}: {}", folder, remark));
  }
  if (!shares_axes) axes = {"setting"};
  const bool needs_folders = std::ranges::any_of(
      settings, [&](const Setting& setting) { return setting.folders != settings[0].folders; });
  if (needs_folders) axes.emplace_back("folder");
  std::vector<RunRecord> runs;
  for (Setting& setting : settings) {
    if (needs_folders)
      setting.values.push_back(fmt::format("{}", fmt::join(setting.folders, " + ")));
    for (RunRecord& run : setting.runs) runs.emplace_back(std::move(run)).values = setting.values;
  }
  Study all(axes, std::move(runs));
  all.remarks = remarks;
  return all;
}

// A name such as "post" speaks for itself. A number or "false" needs its key.
std::string Study::label(size_t axis, const std::string& value) const {
  const std::string& key = axes[axis];
  const bool bare = key.find('.') == std::string::npos ||
                    (!value.empty() && std::isalpha(static_cast<uint8_t>(value[0])) != 0 &&
                     !std::set<std::string>{"true", "false", "none", "null"}.contains(value));
  return bare ? value : key.substr(key.rfind('.') + 1) + " " + value;
}

std::string Study::label(const Arm& arm, size_t without) const {
  std::vector<std::string> parts;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (axis != without) parts.push_back(label(axis, arm.values[axis]));
  }
  if (parts.empty())
    return arms.size() == 1 && arm.runs.size() == 1 ? arm.runs[0].name : "all runs";
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::vector<ArmGroup> Study::groups_along(size_t axis, size_t second_axis) const {
  std::vector<ArmGroup> groups;
  std::map<std::vector<std::string>, size_t> places;
  for (const Arm& arm : arms) {
    std::vector<std::string> parts;
    for (size_t other = 0; other < axes.size(); ++other) {
      if (other != axis && other != second_axis) parts.push_back(label(other, arm.values[other]));
    }
    const auto [place, is_new] = places.emplace(parts, groups.size());
    if (is_new) groups.push_back({fmt::format("{}", fmt::join(parts, ", "))});
    groups[place->second].arms.push_back(&arm);
  }
  return groups;
}

Table Study::table() const {
  Table table = {axes};
  std::string heading = unit == kBitsPerByteUnit ? "val_bits_per_byte" : "val_loss";
  if (std::ranges::any_of(arms, [](const Arm& arm) { return arm.loss().deviation > 0; }))
    heading += " ± s.d.";
  const auto bits_of = [](const Arm& arm) {
    return arm.estimate(
        [](const RunRecord& run) { return run.val_loss() * run.bits_per_byte_factor(); });
  };
  const auto has_bits = [&](const Arm& arm) { return bits_of(arm).seeds > 0; };
  const bool adds_bits = unit == kNats && std::ranges::any_of(arms, has_bits);
  table[0].push_back(heading);
  if (adds_bits) table[0].emplace_back("val_bits_per_byte");
  // Where the loss is an objective's own, its main metric says more.
  const Summary first = arms.empty() ? Summary() : arms[0].runs[0].summary.value_or(Summary());
  const std::string metric = first.loss_of.empty() ? "" : first.main_metric;
  const auto metric_of = [&](const RunRecord& run) {
    const bool has_it = run.summary && run.summary->val_metrics.contains(metric);
    return has_it ? run.summary->val_metrics.at(metric) : NAN;
  };
  if (!metric.empty()) table[0].push_back("val_" + metric);
  table[0].emplace_back("outcomes");
  for (const Arm& arm : arms) {
    std::vector<std::string>& row = table.emplace_back(arm.values);
    const Estimate loss = arm.loss();
    row.push_back(std::isfinite(loss.mean) ? format_loss(loss.mean) : "none");
    if (loss.deviation > 0)
      row.back() += " ± " + fmt::format("{:.{}f}", loss.deviation, loss.mean < 0.1 ? 5 : 3);
    if (adds_bits) row.push_back(has_bits(arm) ? format_loss(bits_of(arm).mean) : "none");
    if (const Estimate score = arm.estimate(metric_of); !metric.empty())
      row.push_back(score.seeds > 0 ? fmt::format("{:.3f}", score.mean) : "none");
    row.push_back(arm.outcomes());
  }
  return with_conditions(table);
}

bool Study::is_ramp() const {
  return std::ranges::all_of(arms, [](const Arm& arm) { return arm.runs[0].config.is_ramp(); });
}

Study Study::part(bool ramps) const {
  Study part = *this;
  std::erase_if(part.arms, [&](const Arm& arm) { return arm.runs[0].config.is_ramp() != ramps; });
  return part;
}

// What two runs must share for their results to compare, each in words or else empty.
static std::vector<std::string> conditions_of(const RunRecord& run) {
  const Config& config = run.config;
  const auto setting = [&](const std::string& key) {
    return key.substr(key.rfind('.') + 1) + " " + value_of(config, key);
  };
  if (config.is_ramp())
    return {setting("optimizer.lr"), setting("schedule.ramp_factor"),
            setting("schedule.warmup_steps"), setting("train.steps")};
  const bool is_split = config.data.validation_path.empty();
  const bool has_cap = config.data.enough_validation_rows.has_value();
  const bool is_weighted =
      is_split || config.data.validation_path.size() == config.data.weights.size();
  const auto has_key = [&](const char* name) { return config.objective.keys.contains(name); };
  const bool scales_margins =
      has_key("beta") && run.summary && run.summary->val_metrics.contains(kPairCount);
  const std::string loss_of = run.summary.value_or(Summary()).loss_of;
  return {value_of(config, is_split ? "data.path" : "data.validation_path"),
          is_split ? setting("data.validation_fraction") : "",
          is_split && has_cap ? setting("data.enough_validation_rows") : "",
          loss_of.empty() ? built_in_name(config) : loss_of,
          setting("objective.mask_rate"),
          setting("objective.loss"),
          run.shown_metric() != kRewardMetric && has_key("loss_type")
              ? setting("objective.loss_type")
              : "",
          scales_margins ? setting("objective.beta") : "",
          has_key("reward") ? setting("objective.reward") : "",
          has_key("pattern") ? setting("objective.pattern") : "",
          is_weighted && !config.data.weights.empty() ? setting("data.weights") : ""};
}

std::vector<std::string> Study::conditions() const {
  std::vector<std::vector<std::string>> by_arm;
  std::map<std::pair<bool, size_t>, std::set<std::string>> seen;  // ramps are apart from the rest
  for (const Arm& arm : arms) {
    const bool is_ramp = arm.runs[0].config.is_ramp();
    const bool has_result =
        is_ramp ? arm.count(RunOutcome::kFailed) < std::ssize(arm.runs) : arm.loss().seeds > 0;
    const auto& own =
        by_arm.emplace_back(has_result ? conditions_of(arm.runs[0]) : std::vector<std::string>());
    for (size_t i = 0; i < own.size(); ++i) seen[{is_ramp, i}].insert(own[i]);
  }
  std::vector<std::string> texts;
  for (size_t arm = 0; arm < arms.size(); ++arm) {
    std::vector<std::string> apart;
    for (size_t i = 0; i < by_arm[arm].size(); ++i) {
      if (seen[{arms[arm].runs[0].config.is_ramp(), i}].size() > 1 && !by_arm[arm][i].empty())
        apart.push_back(by_arm[arm][i]);
    }
    texts.push_back(fmt::format("{}", fmt::join(apart, ", ")));
  }
  return texts;
}

bool Study::is_comparable() const { return std::ranges::all_of(conditions(), &std::string::empty); }

Table Study::with_conditions(Table table) const {
  if (is_comparable()) return table;
  std::vector<std::string> column = conditions();
  column.insert(column.begin(), "measured_on");
  for (size_t row = 0; row < table.size(); ++row)
    table[row].insert(table[row].begin() + std::ssize(axes), column[row]);
  return table;
}

size_t Study::rate_axis() const {
  const auto axis = std::ranges::find_if(axes, [](const std::string& key) {
    return key.starts_with("optimizer.") && key.ends_with("lr");
  });
  return axis != axes.end() ? axis - axes.begin() : SIZE_MAX;
}

// The mean over rates of the capped loss, less the best of those. A seed's own figure is taken
// against the rate that is best over all seeds.
std::vector<std::pair<std::string, Estimate>> Study::learning_rate_sensitivity() const {
  if (rate_axis() == SIZE_MAX || is_ramp()) return {};
  const auto mean = [](const Arm* arm) { return arm->estimate(&RunRecord::capped_loss).mean; };
  std::vector<std::pair<std::string, Estimate>> result;
  for (auto [name, rates] : groups_along(rate_axis())) {
    std::erase_if(rates, [&](const Arm* arm) { return std::isnan(mean(arm)); });
    if (rates.size() < 2) continue;
    const Arm& best = *std::ranges::min(rates, {}, mean);
    const Estimate sensitivity = best.estimate([&](const RunRecord& at_best) {
      std::vector<double> losses;
      for (const Arm* arm : rates) {
        const auto same_seed = [&](const RunRecord& run) {
          return run.config.seed == at_best.config.seed ? run.capped_loss() : NAN;
        };
        losses.push_back(arm->estimate(same_seed).mean);
      }
      return spread_of(losses).mean - at_best.capped_loss();
    });
    if (sensitivity.seeds > 0) result.emplace_back(name.empty() ? "all runs" : name, sensitivity);
  }
  return result;
}

}  // namespace tapeformer
