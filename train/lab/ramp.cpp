#include "train/lab/ramp.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "train/lab/curves.h"
#include "train/runs/failure_watch.h"

namespace tapeformer {
namespace {

bool has_ended(const RunRecord& run) { return run.outcome() < RunOutcome::kFailed; }

std::string ending_of(const RunRecord& run) {
  return has_ended(run) ? ramp_ending(*run.summary) : name_of(run.outcome());
}

struct RankedLimit {
  const Arm* arm;
  RateLimit limit;
};

// From the highest, unless their ramps differ. Those with no limit come last.
std::vector<RankedLimit> ranked_limits(const Study& study) {
  std::vector<RankedLimit> limits;
  limits.reserve(study.arms.size());
  for (const Arm& arm : study.arms) limits.push_back({&arm, RateLimit(arm)});
  if (!study.is_comparable()) return limits;
  std::ranges::stable_sort(limits, std::greater(), [](const RankedLimit& entry) {
    return std::fmax(0, entry.limit.rate.mean);
  });
  return limits;
}

// A lower bound can be shown to be above a limit, but never below anything.
bool bears_more(const RateLimit& high, const RateLimit& low) {
  return !low.is_lower_bound && is_clearly_below(low.rate, high.rate);
}

// The training loss after the warm-up, against the rate.
Points loss_by_rate(const RunRecord& run) {
  std::vector<const Metrics*> lines;
  for (const Metrics& line : run.metrics) {
    if (line.step > run.config.schedule.warmup_steps) lines.push_back(&line);
  }
  Points points;
  for_bins(lines.size(), 80, [&](size_t begin, size_t end) {
    std::vector<double> losses;
    for (size_t i = begin; i < end; ++i) losses.push_back(run.loss_factor * lines[i]->loss);
    points.push_back({lines[(begin + end) / 2]->lr, spread_of(losses).mean});
  });
  return points;
}

void add_ramp_curves(Page& page, const Study& study) {
  std::vector<LineChart> charts;
  std::vector<double> losses;
  double last_rate = 0;
  for (const Arm& arm : study.arms) {
    LineChart chart{"Training loss: " + study.label(arm), "learning rate", study.loss_label()};
    chart.logarithmic_x = true;
    for (const RunRecord& run : arm.runs) {
      const Points points = loss_by_rate(run);
      if (points.empty()) continue;
      chart.series.push_back({fmt::format("seed {}", run.config.seed), points});
      last_rate = std::max(last_rate, points.back().x);
      for (const LineChart::Point& point : points)
        losses.push_back(std::min(point.y, 1.1 * run.first_loss()));
      if (run.summary && run.summary->baseline_loss)
        chart.reference = {"guessing", {{0, run.loss_factor * *run.summary->baseline_loss}}};
      const double limit = largest_stable_rate(run);
      if (std::isnan(limit) || (is_lower_bound(run) && !run.summary->was_failing)) continue;
      chart.crosses.push_back(std::ranges::min(
          points, {}, [&](const LineChart::Point& point) { return std::abs(point.x - limit); }));
    }
    if (!chart.series.empty()) charts.push_back(std::move(chart));
  }
  page.paragraph("A cross marks where a run's failure began.");
  for (size_t i = 0; i < charts.size(); ++i) {
    charts[i].y_scale = Scale::fitting(losses, false);
    charts[i].series.push_back({"", {{last_rate, NAN}}});  // so that all span the same rates
    page.figure(fmt::format("ramp_{}", i + 1), draw(charts[i]));
  }
}

}  // namespace

double largest_stable_rate(const RunRecord& run) {
  return has_ended(run) ? run.summary->largest_stable_lr.value_or(NAN) : NAN;
}

bool is_lower_bound(const RunRecord& run) {
  return std::isfinite(largest_stable_rate(run)) && !run.summary->failure;
}

RateLimit::RateLimit(const Arm& arm)
    : rate(arm.estimate(largest_stable_rate)),
      is_lower_bound(std::ranges::any_of(arm.runs, tapeformer::is_lower_bound)) {
  std::map<std::string, int64_t> counts;
  for (const RunRecord& run : arm.runs) ++counts[ending_of(run)];
  for (const auto& [ending, count] : counts)
    endings += fmt::format("{}{} {}", endings.empty() ? "" : ", ", count, ending);
  endings += arm.error();
}

std::string RateLimit::text() const { return (is_lower_bound ? "≥ " : "") + rate.text(); }

std::vector<std::string> ramp_findings(const Study& study) {
  const std::vector<RankedLimit> limits = ranked_limits(study);
  const bool is_ranked = study.is_comparable();
  std::vector<std::string> sentences;
  if (!is_ranked) {
    sentences.emplace_back(
        "The runs are of different ramps, so their rates are not ranked. A rate depends on where "
        "its ramp starts and how fast it rises.");
  }
  for (auto entry = limits.begin(); entry != limits.end(); ++entry) {
    const RateLimit& limit = entry->limit;
    if (limit.rate.seeds == 0) {
      sentences.push_back(fmt::format("With {}, no stable rate was found ({}).",
                                      study.label(*entry->arm), limit.endings));
      continue;
    }
    sentences.push_back(fmt::format("With {}, the largest stable learning rate is {} ({}).",
                                    study.label(*entry->arm), limit.text(), limit.endings));
    if (limit.is_lower_bound)
      sentences.back() += " That is a lower bound: raise schedule.ramp_factor to find the limit.";
    if (!is_ranked) continue;
    std::vector<std::string> tied;
    int64_t rivals = 0;
    for (auto other = entry + 1; other != limits.end() && other->limit.rate.seeds > 0; ++other) {
      ++rivals;
      if (!bears_more(limit, other->limit)) tied.push_back(study.label(*other->arm));
    }
    if (rivals == 0 || limit.rate.seeds < 2) continue;
    sentences.back() +=
        tied.empty()
            ? " It bears more than every setting below."
            : fmt::format(
                  " It cannot be told from {}{}.", fmt::join(tied, "; "),
                  std::ssize(tied) < rivals ? ", and bears more than the others below" : "");
  }
  return sentences;
}

Table ramp_table(const Study& study) {
  Table table = {study.axes};
  table[0].insert(table[0].end(), {"largest_stable_lr ± s.d.", "failures"});
  for (const Arm& arm : study.arms) {
    const RateLimit limit(arm);
    std::vector<std::string>& row = table.emplace_back(arm.values);
    row.insert(row.end(), {limit.text(), limit.endings});
  }
  return study.with_conditions(table);
}

void add_ramp(Page& page, const Study& study) {
  page.heading("The largest stable learning rate");
  page.paragraph(
      "After any warm-up, each run's learning rate rises by the same factor at every step. Its "
      "largest stable rate is that of the last step before it began to fail. " +
      failure_rule());
  DotChart chart{"The largest stable learning rate", "learning rate"};
  bool has_dots = false;
  for (const auto& [arm, limit] : ranked_limits(study)) {
    DotChart::Row& row =
        chart.rows.emplace_back(DotChart::Row{study.label(*arm), {}, limit.rate.mean});
    for (const RunRecord& run : arm->runs)
      row.dots.push_back({largest_stable_rate(run), is_lower_bound(run)});
    has_dots = has_dots || limit.rate.mean > 0;
  }
  if (has_dots) page.figure("largest_stable_lr", draw(chart));
  page.table(ramp_table(study));
  add_ramp_curves(page, study);
}

}  // namespace tapeformer
