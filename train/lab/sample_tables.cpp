#include "train/lab/sample_tables.h"

#include <algorithm>
#include <map>
#include <set>

#include "train/engine/evaluation.h"

namespace tapeformer {
namespace {

// The first and the last step with samples, and some that are evenly between them.
std::set<int64_t> steps_to_show(const std::vector<TextSample>& samples) {
  constexpr size_t kMostSteps = 12;
  std::set<int64_t> steps;
  for (size_t i = 0; i < kMostSteps; ++i)
    steps.insert(samples[i * (samples.size() - 1) / (kMostSteps - 1)].step);
  return steps;
}

Table samples_over_time(const RunRecord& run) {
  std::map<int64_t, std::string> scores;
  for (const Metrics& line : run.metrics) {
    if (!line.val_loss) continue;
    scores[line.step] = format_loss(*line.val_loss);
    if (run.shown_metric() == kRewardMetric && line.val_metrics.contains(kRewardMetric))
      scores[line.step] = format_loss(line.val_metrics.at(kRewardMetric));
    if (line.val_metrics.contains(kBitsPerByte))
      scores[line.step] += " (" + format_loss(line.val_metrics.at(kBitsPerByte)) + ")";
  }
  const std::set<int64_t> steps = steps_to_show(run.samples);
  Table table = {{"step", "val_loss (bits per byte)", "prompt", "text"}};
  if (run.summary && !run.summary->val_metrics.contains(kBitsPerByte))
    table[0][1] = run.shown_metric() == kRewardMetric ? "val_reward" : "val_loss";
  for (const TextSample& sample : run.samples) {
    if (!steps.contains(sample.step)) continue;
    table.push_back({std::to_string(sample.step), scores[sample.step], sample.prompt, sample.text});
  }
  return table;
}

Table last_samples(const Study& study) {
  Table table = {{"run", "step", "prompt", "text"}};
  for (const Arm& arm : study.arms) {
    const std::vector<TextSample>& samples = arm.runs[0].samples;
    for (const TextSample& sample : samples) {
      if (sample.step != samples.back().step) continue;
      table.push_back({arm.runs[0].name, std::to_string(sample.step), sample.prompt, sample.text});
    }
  }
  return table;
}

}  // namespace

void add_samples(Page& page, const Study& study) {
  constexpr size_t kPromptColumn = 2;
  const auto has_samples = [](const Arm& arm) { return !arm.runs[0].samples.empty(); };
  if (std::ranges::none_of(study.arms, has_samples)) return;
  const bool is_one_run = study.arms.size() == 1 && study.arms[0].runs.size() == 1;
  Table table = is_one_run ? samples_over_time(study.arms[0].runs[0]) : last_samples(study);
  if (std::all_of(table.begin() + 1, table.end(),
                  [](const auto& row) { return row[kPromptColumn].empty(); })) {
    for (std::vector<std::string>& row : table) row.erase(row.begin() + kPromptColumn);
  }
  page.heading("Samples");
  if (!is_one_run) page.begin_fold("The last of each arm", false);
  page.paragraph("What the model wrote, with ↵ for a line break. samples.jsonl has them all.");
  page.table(table);
  if (!is_one_run) page.end_fold();
}

}  // namespace tapeformer
