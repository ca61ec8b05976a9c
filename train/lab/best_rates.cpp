#include "train/lab/best_rates.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/lab/curves.h"

namespace tapeformer {
namespace {

const ModelConfig& model_of(const Arm* arm) { return arm->runs[0].config.model; }

bool could_be_best(const Arm* arm) {
  return arm->is_complete() && arm->count(RunOutcome::kStalled) == 0;
}

// The last axis along which the layers or the width change.
size_t size_axis_of(const Study& study) {
  const auto changes_size = [](const ArmGroup& group) {
    return std::ranges::any_of(group.arms, [&](const Arm* arm) {
      const ModelConfig &own = model_of(arm), &first = model_of(group.arms[0]);
      return own.layers != first.layers || own.width != first.width;
    });
  };
  for (size_t axis = study.axes.size(); axis-- > 0;) {
    if (std::ranges::any_of(study.groups_along(axis), changes_size)) return axis;
  }
  return SIZE_MAX;
}

LineChart::Point loss_over_seeds(double x, const Arm& arm) {
  std::vector<double> losses;
  losses.reserve(arm.runs.size());
  for (const RunRecord& run : arm.runs) losses.push_back(run.val_loss());
  return banded(x, losses);
}

void add_list(std::vector<std::string>& sentences, const std::string& opening,
              const std::vector<std::string>& items) {
  if (!items.empty()) sentences.push_back(fmt::format("{} {}.", opening, fmt::join(items, "; ")));
}

}  // namespace

bool BestRates::Setting::is_at_edge() const {
  return best == rates.front() || best == rates.back();
}

std::vector<const Arm*> BestRates::Setting::ties() const {
  std::vector<const Arm*> tied;
  for (const Arm* arm : rates) {
    if (arm != best && could_be_best(arm) && !is_clearly_below(best->loss(), arm->loss()))
      tied.push_back(arm);
  }
  return tied;
}

BestRates::BestRates(const Study& study) : study_(study), rate_axis_(study.rate_axis()) {
  if (rate_axis_ == SIZE_MAX || study.is_ramp()) return;
  const std::vector<ArmGroup> groups = study.groups_along(rate_axis_);
  if (std::ranges::all_of(groups, [](const ArmGroup& group) { return group.arms.size() < 2; }))
    return;
  size_axis_ = size_axis_of(study);
  for (const ArmGroup& members : study.groups_along(rate_axis_, size_axis_)) {
    Family& family = families_.emplace_back(Family{members.name});
    for (const auto& [name, rates] : groups) {
      if (std::ranges::count(members.arms, rates[0]) == 0) continue;
      Setting& setting =
          family.sizes.emplace_back(Setting{name.empty() ? "these runs" : name, rates});
      for (const Arm* arm : rates) {
        if (!could_be_best(arm)) continue;
        if (setting.best == nullptr || arm->loss().mean < setting.best->loss().mean)
          setting.best = arm;
      }
    }
  }
}

std::string BestRates::size_of(const Setting& setting) const {
  return study_.label(size_axis_, setting.rates[0]->values[size_axis_]);
}

std::vector<const BestRates::Setting*> BestRates::settings() const {
  std::vector<const Setting*> all;
  for (const Family& family : families_) {
    for (const Setting& setting : family.sizes) all.push_back(&setting);
  }
  return all;
}

bool BestRates::is_by_depth() const {
  const auto deepens = [](const Family& family) {
    std::set<int64_t> depths;
    for (const Setting& size : family.sizes) depths.insert(model_of(size.rates[0]).layers);
    return depths.size() == family.sizes.size();
  };
  return has_sizes() && study_.is_comparable() && std::ranges::all_of(families_, deepens);
}

std::vector<std::string> BestRates::findings() const {
  std::vector<std::string> sentences;
  if (is_by_depth()) add_depth(sentences);
  add_rates(sentences);
  if (has_sizes()) add_transfer(sentences);
  return sentences;
}

void BestRates::add_rates(std::vector<std::string>& sentences) const {
  constexpr size_t kMostListed = 12;  // the table has them all
  std::vector<std::string> lowest, at_edge, none;
  for (const Setting* setting : settings()) {
    if (setting->best == nullptr) {
      none.push_back(setting->name);
      continue;
    }
    std::vector<std::string> rates = {rate_of(setting->best)};
    if (setting->best->loss().seeds > 1) {
      for (const Arm* arm : setting->ties()) rates.push_back(rate_of(arm));
    }
    lowest.push_back(fmt::format("{} for {}", fmt::join(rates, " or "), setting->name));
    if (setting->is_at_edge()) at_edge.push_back(setting->name);
  }
  const auto has_seeds = [](const Setting* setting) {
    return setting->best == nullptr || setting->best->loss().seeds > 1;
  };
  if (lowest.size() <= kMostListed) {
    add_list(sentences,
             std::ranges::all_of(settings(), has_seeds)
                 ? "The best learning rate, or those that the seeds cannot tell from it, is"
                 : "The learning rate that gave the lowest loss is",
             lowest);
  }
  add_list(sentences,
           "The lowest loss is at an edge of the grid of rates, so a rate beyond it may do better, "
           "for",
           at_edge);
  add_list(sentences, "No rate trained to the end in every seed for", none);
}

// What it costs each size to keep the rate that was best for its family's first.
void BestRates::add_transfer(std::vector<std::string>& sentences) const {
  std::vector<std::string> carried, costly;
  for (const Family& family : families_) {
    const Setting& first = family.sizes[0];
    if (first.best == nullptr || first.best->loss().seeds < 2) continue;
    for (const Setting& size : family.sizes) {
      const auto kept = std::ranges::find(size.rates, rate_of(first.best),
                                          [&](const Arm* arm) { return rate_of(arm); });
      if (&size == &first || size.best == nullptr || kept == size.rates.end()) continue;
      const Estimate best = size.best->loss(), loss = (*kept)->loss();
      if (!could_be_best(*kept)) {
        if (is_clearly_below(size.best->estimate(&RunRecord::capped_loss),
                             (*kept)->estimate(&RunRecord::capped_loss)))
          costly.push_back(fmt::format("{} ({})", size.name, (*kept)->outcomes()));
      } else if (is_clearly_below(best, loss)) {
        costly.push_back(fmt::format("{} (by {})", size.name, format_loss(loss.mean - best.mean)));
      } else {
        carried.push_back(size.name);
      }
    }
  }
  const std::string rate = "The rate that is best with " + size_of(families_[0].sizes[0]);
  if (!carried.empty() && carried.size() + families_.size() == settings().size())
    carried = {"every other size"};
  add_list(sentences, rate + " is within the spread of the best for", carried);
  add_list(sentences, rate + " does worse than the best for", costly);
}

// Each family's deepest model against its shallowest.
void BestRates::add_depth(std::vector<std::string>& sentences) const {
  std::vector<std::string> gains, losses, level;
  std::vector<int64_t> counts;
  for (const Family& family : families_) {
    const auto [shallow, deep] = std::ranges::minmax(
        family.sizes, {}, [](const Setting& size) { return model_of(size.rates[0]).layers; });
    for (const Setting& size : family.sizes) {
      if (size.best != nullptr) counts.push_back(size.best->runs[0].summary->parameters);
    }
    if (family.sizes.size() < 2 || shallow.best == nullptr || deep.best == nullptr) continue;
    const Estimate before = shallow.best->loss(), after = deep.best->loss();
    if (std::min(before.seeds, after.seeds) < 2) continue;
    (is_clearly_below(after, before)   ? gains
     : is_clearly_below(before, after) ? losses
                                       : level)
        .push_back(fmt::format(
            "{} ({:+.3f} from {} to {} layers)", family.name.empty() ? "this model" : family.name,
            after.mean - before.mean, model_of(shallow.best).layers, model_of(deep.best).layers));
  }
  if (counts.empty()) return;
  sentences.push_back(
      fmt::format("Each depth is taken at its own best learning rate. The models have from {} to "
                  "{} parameters.",
                  with_commas(std::ranges::min(counts)), with_commas(std::ranges::max(counts))));
  add_list(sentences, "Depth lowers the loss of", gains);
  add_list(sentences, "Depth raises the loss of", losses);
  add_list(sentences, "Depth changes the loss by less than the spread of the seeds for", level);
}

void BestRates::add_to(Page& page) const {
  if (families_.empty()) return;
  page.heading("At the best learning rate");
  page.paragraph(
      "A setting's best rate has the lowest mean validation loss, of those at which no seed "
      "stalled "
      "or broke off. A tied rate is within the spread of the seeds from it.");
  if (is_by_depth()) add_depth_chart(page);
  Table table = {{"setting", "layers", "width", "parameters", "best rate", "loss", "tied rates"}};
  for (const Setting* setting : settings()) {
    const ModelConfig& model = model_of(setting->rates[0]);
    std::vector<std::string>& row = table.emplace_back(
        std::vector{setting->name, std::to_string(model.layers), std::to_string(model.width)});
    if (const Arm* best = setting->best) {
      std::vector<std::string> ties;
      for (const Arm* arm : setting->ties()) ties.push_back(rate_of(arm));
      row.insert(row.end(), {with_commas(best->runs[0].summary->parameters),
                             rate_of(best) + (setting->is_at_edge() ? " (edge)" : ""),
                             best->loss().text(), fmt::format("{}", fmt::join(ties, ", "))});
    } else {
      row.insert(row.end(), {"", "none", "", ""});
    }
  }
  page.table(table);
  if (has_sizes()) add_rate_charts(page);
}

void BestRates::add_depth_chart(Page& page) const {
  LineChart chart{"Validation loss by depth, at the best rate", "layers", study_.loss_label()};
  chart.logarithmic_x = true;
  for (const Family& family : families_) {
    Points points;
    for (const Setting& size : family.sizes) {
      const auto layers = static_cast<double>(model_of(size.rates[0]).layers);
      points.push_back(size.best != nullptr ? loss_over_seeds(layers, *size.best)
                                            : LineChart::Point{layers, NAN});
    }
    // So many bands would hide the lines, and the table has the deviations.
    if (constexpr size_t kMostBands = 4; families_.size() > kMostBands) {
      for (LineChart::Point& point : points) point = {point.x, point.y};
    }
    std::ranges::sort(points, {}, &LineChart::Point::x);
    chart.series.push_back({family.name, points});
  }
  page.figure("depth", draw(chart));
}

// One for each family, on one scale, which a run that explodes does not get to flatten.
void BestRates::add_rate_charts(Page& page) const {
  std::vector<LineChart> charts;
  std::vector<double> losses;
  for (const Family& family : families_) {
    LineChart& chart = charts.emplace_back(
        LineChart{"Validation loss" + (family.name.empty() ? "" : ": " + family.name),
                  study_.axes[rate_axis_], study_.loss_label()});
    chart.logarithmic_x = true;
    for (const Setting& size : family.sizes) {
      Points points;
      for (const Arm* arm : size.rates) {
        const double rate = number_in_text(rate_of(arm)).value_or(NAN);
        const LineChart::Point& point = points.emplace_back(loss_over_seeds(rate, *arm));
        for (const double loss : {point.y, point.low, point.high})
          losses.push_back(std::min(loss, arm->runs[0].first_loss()));
        if (arm == size.best) chart.crosses.push_back(point);
      }
      chart.series.push_back({size_of(size), points});
    }
  }
  page.paragraph("A cross marks each size's best rate.");
  const Scale scale = Scale::fitting(losses, false);
  const double margin = 0.04 * (scale.high - scale.low);
  for (size_t i = 0; i < charts.size(); ++i) {
    charts[i].y_scale = {scale.low - margin, scale.high + margin};
    page.figure(fmt::format("rates_{}", i + 1), draw(charts[i]));
  }
}

}  // namespace tapeformer
