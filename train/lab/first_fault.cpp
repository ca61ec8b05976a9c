#include "train/lab/first_fault.h"

#include <fmt/format.h>

#include <algorithm>

#include "train/lab/plot/svg.h"

namespace tapeformer {
namespace {

// The ranges are wide, so that runs which train stay inside them.
constexpr double kMostStreamRms = 1e6;
constexpr double kMostBranchRatio = 1e3;
constexpr double kMostAttentionLogit = 1e3;
constexpr double kMostStreamJump = 1e3;       // up or down, from one layer to the next
constexpr double kLeastGradientShare = 1e-2;  // of the last layer's
constexpr double kMostUpdateRatio = 0.5;
constexpr double kMostTokenSimilarity = 0.999;

// One line of diagnostics.jsonl, held against the ranges.
class RangeCheck {
 public:
  explicit RangeCheck(const Diagnostics& line)
      : line_(line), layers_(std::ssize(line.layers[kStreamRms])) {}

  std::optional<Fault> first() const {
    for (int64_t layer = 0; layer < layers_; ++layer) {
      if (auto fault = in_forward(layer)) return fault;
    }
    for (int64_t layer = layers_ - 1; layer >= 0; --layer) {
      if (auto fault = in_backward(layer)) return fault;
    }
    for (int64_t layer = 0; layer < layers_; ++layer) {
      if (auto fault = above(kMostUpdateRatio, kUpdateRatio, layer)) return fault;
    }
    return std::nullopt;
  }

 private:
  std::optional<Fault> in_forward(int64_t layer) const {
    if (auto fault = above(kMostAttentionLogit, kLargestLogit, layer)) return fault;
    const double stream = at(kStreamRms, layer);
    if (!(stream <= kMostStreamRms)) return fault_in(kStreamRms, layer, "up to a million");
    if (auto fault = above(kMostBranchRatio, kBranchRatio, layer)) return fault;
    const double before = layer > 0 ? at(kStreamRms, layer - 1) : stream;
    if (stream > kMostStreamJump * before || stream < before / kMostStreamJump) {
      return fault_in(kStreamRms, layer,
                      fmt::format("within a factor of {} of the layer before, which has {}",
                                  kMostStreamJump, short_number(before)));
    }
    return above(kMostTokenSimilarity, kTokenSimilarity, layer);
  }

  std::optional<Fault> in_backward(int64_t layer) const {
    if (at(kWeightNorm, layer) == 0) return std::nullopt;  // it is frozen
    const double gradient = at(kGradientNorm, layer), last = at(kGradientNorm, layers_ - 1);
    if (!std::isfinite(gradient)) return fault_in(kGradientNorm, layer, "any finite value");
    if (gradient < kLeastGradientShare * last) {
      return fault_in(kGradientNorm, layer,
                      fmt::format("at least {} of the last layer's, which is {}",
                                  kLeastGradientShare, short_number(last)));
    }
    return std::nullopt;
  }

  // NaN passes, as it also stands for a measure that a block of your own does not have.
  std::optional<Fault> above(double most, LayerMeasure measure, int64_t layer) const {
    if (!(at(measure, layer) > most)) return std::nullopt;
    return fault_in(measure, layer, fmt::format("up to {}", most));
  }

  double at(LayerMeasure measure, int64_t layer) const {
    return layer < std::ssize(line_.layers[measure]) ? line_.layers[measure][layer] : NAN;
  }

  Fault fault_in(LayerMeasure measure, int64_t layer, const std::string& range) const {
    return {line_.step, 0, layer, kMeasureNames[measure].key, at(measure, layer), range};
  }

  const Diagnostics& line_;
  int64_t layers_;
};

// Where the lines at the end begin that all have a fault, or that all have none.
size_t start_of_last_stretch(const std::vector<Diagnostics>& lines, bool faulty) {
  size_t start = lines.size();
  while (start > 0 && RangeCheck(lines[start - 1]).first().has_value() == faulty) --start;
  return start;
}

std::optional<Fault> first_fault_from(size_t start, const std::vector<Diagnostics>& lines) {
  for (size_t i = start; i < lines.size(); ++i) {
    std::optional<Fault> fault = RangeCheck(lines[i]).first();
    if (!fault) continue;
    // Logits that are not finite spoil every gradient. A model that has no logits never has log_z.
    const bool lost_log_z = std::isfinite(lines[0].log_z) && !std::isfinite(lines[i].log_z);
    if (lost_log_z && fault->measure == kMeasureNames[kGradientNorm].key)
      fault = {lines[i].step, 0, std::nullopt, "log_z", NAN, "any finite value"};
    if (i > 0) fault->step_before = lines[i - 1].step;
    return fault;
  }
  return std::nullopt;
}

bool failed_to_learn(const RunRecord& run) {
  using enum RunOutcome;
  return run.outcome() == kStalled || run.outcome() == kAbandoned || run.outcome() == kDiverged;
}

// A similarity needs more digits to show that it is beyond its range.
std::string value_of(const Fault& fault) {
  const bool is_similarity = fault.measure == kMeasureNames[kTokenSimilarity].key;
  return is_similarity ? fmt::format("{:.5f}", fault.value) : short_number(fault.value);
}

std::string place_of(const Fault& fault, const ModelConfig& model) {
  if (!fault.layer) return "the head";
  const int64_t layer = *fault.layer, encoders = model.source_layers();
  if (encoders == 0) return fmt::format("layer {}", layer);
  return layer < encoders ? fmt::format("encoder layer {}", layer)
                          : fmt::format("decoder layer {}", layer - encoders);
}

// For a run whose last measures are all in range.
std::string describe_recovery(const RunRecord& run) {
  const std::vector<Diagnostics>& lines = run.diagnostics;
  const std::optional<Fault> passing = first_fault_from(0, lines);
  if (!passing) return " No layer's measures left their ranges.";
  return fmt::format(
      " At step {}, {} in {} was out of its range, but it recovered: from step {} on, every "
      "measure was in range.",
      passing->step, passing->measure, place_of(*passing, run.config.model),
      lines[start_of_last_stretch(lines, false)].step);
}

void add_fault_table(Page& page, const Study& study) {
  Table table = {{"run", "outcome", "step", "where", "measure", "value", "its range"}};
  size_t runs = 0;
  for (const Arm& arm : study.arms) {
    runs += arm.runs.size();
    for (const RunRecord& run : arm.runs) {
      if (!failed_to_learn(run)) continue;
      table.push_back(
          {fmt::format("{}, seed {}", study.label(arm), run.config.seed), name_of(run.outcome())});
      std::vector<std::string>& row = table.back();
      if (const std::optional<Fault> fault = first_fault(run)) {
        row.insert(row.end(), {std::to_string(fault->step), place_of(*fault, run.config.model),
                               fault->measure, value_of(*fault), fault->range});
      } else {
        row.insert(row.end(), {"", run.diagnostics.empty() ? "not measured" : "none", "", "", ""});
      }
    }
  }
  if (runs == 1 || table.size() == 1) return;
  page.heading("What failed first");
  page.paragraph(
      "For each run that stalled, diverged or was abandoned, the first measure that left its range "
      "after all were last in range. Layers count from 0, and are measured only every "
      "diagnostics.every steps, so it may have left sooner.");
  page.table(table);
}

void add_spike_table(Page& page, const Study& study) {
  Table table = {{"runs", "loss", "gradient norm"}};
  for (const Arm& arm : study.arms) {
    std::vector<std::string> row = {study.label(arm)};
    for (const auto score : {&Summary::loss_spike_score, &Summary::grad_norm_spike_score}) {
      std::vector<double> scores;
      for (const RunRecord& run : arm.runs) {
        if (run.summary && *run.summary.*score) scores.push_back(*(*run.summary.*score));
      }
      if (scores.empty()) break;
      const Spread spread = spread_of(scores);
      row.push_back(fmt::format("{:.3g}%", spread.mean));
      if (scores.size() > 1) row.back() += fmt::format(" ± {:.2g}", spread.deviation);
    }
    if (row.size() == table[0].size()) table.push_back(row);
  }
  if (table.size() == 1) return;
  page.heading("Spike scores");
  page.paragraph(
      "The percentage of steps whose value lay 7 standard deviations or more from the mean of the "
      "steps before. Every step after the 40th counts, whether it was logged or not.");
  page.table(table);
}

}  // namespace

std::optional<Fault> first_fault(const std::vector<Diagnostics>& lines) {
  return first_fault_from(start_of_last_stretch(lines, true), lines);
}

std::optional<Fault> first_fault(const RunRecord& run) {
  return failed_to_learn(run) ? first_fault(run.diagnostics) : std::nullopt;
}

std::string describe_fault(const RunRecord& run) {
  if (!failed_to_learn(run) || run.diagnostics.empty()) return "";
  const std::optional<Fault> fault = first_fault(run);
  if (!fault) return describe_recovery(run);
  const bool has_gap = fault->step_before > 0 && fault->step_before + 1 < fault->step;
  return fmt::format(
      " The first measure to leave its range was {} in {}, at step {}: it was {}, "
      "and its range is {}.{}",
      fault->measure, place_of(*fault, run.config.model), fault->step, value_of(*fault),
      fault->range,
      has_gap ? fmt::format(" The last measurement before that was at step {}.", fault->step_before)
              : "");
}

std::string advice_on_diagnostics(const Study& study) {
  const auto is_unexplained = [](const RunRecord& run) {
    return failed_to_learn(run) && run.diagnostics.empty();
  };
  for (const Arm& arm : study.arms) {
    if (std::ranges::any_of(arm.runs, is_unexplained))
      return "To see which layer fails first, train what failed again in a new folder, with "
             "diagnostics.every=25.";
  }
  return "";
}

void add_faults_and_spikes(Page& page, const Study& study) {
  add_fault_table(page, study);
  add_spike_table(page, study);
}

}  // namespace tapeformer
