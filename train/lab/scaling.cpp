#include "train/lab/scaling.h"

#include <fmt/format.h>

#include <algorithm>

#include "train/io/progress.h"
#include "train/lab/plot/figures.h"

namespace tapeformer {

Scaling::Scaling(const Study& study) : loss_label_(study.loss_label()) {
  if (!study.is_comparable()) return;
  std::vector<PowerLaw::Point> all;
  std::map<double, Estimate> by_mean;
  for (const Arm& arm : study.arms) {
    if (arm.count(RunOutcome::kTrained) < std::ssize(arm.runs)) continue;
    const RunRecord& run = arm.runs[0];
    if (run.summary->flops.value_or(0) <= 0 || !(arm.loss().mean > 0)) continue;
    by_mean[arm.loss().mean] = arm.loss();
    by_size_[run.summary->parameters].push_back(
        all.emplace_back(PowerLaw::Point{*run.summary->flops, arm.loss().mean}));
  }
  if (by_size_.empty() || by_size_.rbegin()->first < 2 * by_size_.begin()->first) {
    by_size_.clear();
    return;
  }
  std::ranges::sort(all, {}, &PowerLaw::Point::compute);
  for (const PowerLaw::Point& point : all) {
    const auto beats_it = [&](const PowerLaw::Point& other) {
      return other.compute <= 1.1 * point.compute && other.loss < point.loss;
    };
    if (std::ranges::none_of(all, beats_it)) best_.push_back(point);
  }
  law_ = fit_power_law(best_);
  first_ = by_mean[best_.front().loss];
  last_ = by_mean[best_.back().loss];
}

std::string Scaling::finding() const {
  if (!law_) return "";
  const bool has_seeds = std::min(first_.seeds, last_.seeds) > 1;
  if (has_seeds && !is_clearly_below(last_, first_))
    return "More compute changes the loss by less than the spread of the seeds, so no law is "
           "given.";
  return fmt::format(
      "Over the {} best settings for their compute, the loss fits {}{} × FLOPs^-{:.4f}. The "
      "exponent's 95% interval is {:.4f} to {:.4f}{}.",
      best_.size(), law_->floor > 0 ? short_number(law_->floor) + " + " : "",
      short_number(law_->scale), law_->exponent, law_->least_exponent, law_->most_exponent,
      has_seeds ? "" : ", from the scatter of single runs around that fit");
}

void Scaling::add_to(Page& page) const {
  if (by_size_.empty()) return;
  page.heading("Scaling");
  page.paragraph(std::string("Each point is a setting that trained in every seed. ") +
                 (law_ ? "The power law is fitted to those that no other beats with as little "
                         "compute. Its interval "
                         "shows their scatter, and says nothing of sizes that were not tried."
                       : "A fit needs three that each gain from more compute."));
  LineChart chart{"Validation loss against compute", "training FLOPs", loss_label_};
  chart.logarithmic_x = true;
  std::vector<double> losses;
  for (auto [parameters, points] : by_size_) {
    LineChart::Series& series =
        chart.series.emplace_back(LineChart::Series{with_commas(parameters) + " parameters"});
    std::ranges::sort(points, {}, &PowerLaw::Point::compute);
    for (const auto& [compute, loss] : points) {
      series.points.push_back({compute, loss});
      losses.push_back(loss);
    }
  }
  if (law_) {
    constexpr int kPieces = 24;
    chart.reference = {fmt::format("fit, exponent {:.3f}", law_->exponent)};
    for (int i = 0; i <= kPieces; ++i) {
      const double compute =
          best_.front().compute *
          std::pow(best_.back().compute / best_.front().compute, 1.0 * i / kPieces);
      chart.reference->points.push_back({compute, (*law_)(compute)});
      losses.push_back((*law_)(compute));
    }
  }
  chart.y_scale = Scale::fitting(losses, true);
  page.figure("scaling", draw(chart));
}

}  // namespace tapeformer
