// The findings and the figures of `layers`.

#include <fmt/ranges.h>

#include <algorithm>

#include "train/io/progress.h"
#include "train/lab/curves.h"
#include "train/lab/layer_study.h"

namespace tapeformer {
namespace {

using ByBlock = std::vector<std::vector<double>>;  // and then by seed

// DepthBench counts the pairs of blocks whose scores pass these.
constexpr double kStrongSkip = 0.45, kStrongSwap = 0.15;

const std::vector<StackEffects>& stacks_of(const LayerStudy::Group& group) {
  return group.models[0].effects.stacks;
}

// `index` counts through all the stacks.
std::string block_name(const LayerStudy::Group& group, size_t index) {
  const std::vector<StackEffects>& stacks = stacks_of(group);
  if (stacks.size() == 1) return fmt::format("block {}", index);
  const size_t first = stacks[0].blocks.size();
  return fmt::format("{} block {}", stacks[index < first ? 0 : 1].name,
                     index < first ? index : index - first);
}

std::vector<double> means_of(const ByBlock& values) {
  std::vector<double> means;
  means.reserve(values.size());
  for (const std::vector<double>& seeds : values) means.push_back(spread_of(seeds).mean);
  return means;
}

// Such as "most for block 0 (5.1), and least for block 7 (0.02)". Empty if no value is finite.
std::string most_and_least(const LayerStudy::Group& group, const ByBlock& values) {
  const std::vector<double> means = means_of(values);
  std::vector<std::pair<double, size_t>> ranked;
  for (size_t i = 0; i < means.size(); ++i) {
    if (std::isfinite(means[i])) ranked.emplace_back(means[i], i);
  }
  if (ranked.empty()) return "";
  const auto [least, most] = std::ranges::minmax(ranked);
  if (ranked.size() == 1) return "by " + short_number(most.first);
  return fmt::format("most for {} ({}), and least for {} ({})", block_name(group, most.second),
                     short_number(most.first), block_name(group, least.second),
                     short_number(least.first));
}

// Each seed's mean cost of skipping one block of the later half.
Spread cost_of_later_half(const LayerStudy::Group& group) {
  const ByBlock rises = group.rise_in(&BlockEffect::loss_skipped);
  const size_t first = rises.size() - (stacks_of(group).back().blocks.size() + 1) / 2;
  std::vector<double> by_seed(group.models.size());
  for (size_t block = first; block < rises.size(); ++block) {
    for (size_t seed = 0; seed < std::min(by_seed.size(), rises[block].size()); ++seed)
      by_seed[seed] += rises[block][seed] / static_cast<double>(rises.size() - first);
  }
  return spread_of(by_seed);
}

// Among the blocks after the first quarter.
std::string strong_pairs(const StackEffects& stack) {
  const PairMaps& maps = stack.maps;
  int pairs = 0, skips = 0, swaps = 0;
  for (size_t i = 0; i < maps.blocks.size(); ++i) {
    if (4 * maps.blocks[i] < std::ssize(stack.blocks)) continue;
    for (size_t j = i + 1; j < maps.blocks.size(); ++j, ++pairs) {
      skips += maps.skip_score[i][j] > kStrongSkip ? 1 : 0;
      swaps += maps.swap_score[i][j] > kStrongSwap ? 1 : 0;
    }
  }
  if (pairs == 0) return "";
  return fmt::format(
      "Of {} pair(s) of blocks in the last three quarters of the {}, {} have a skip score over {}, "
      "and {} a swap score over {}. Those are the scores above which DepthBench counts two blocks "
      "as building on each other.",
      pairs, stack.name, skips, kStrongSkip, swaps, kStrongSwap);
}

void describe_one_group(const LayerStudy::Group& group, std::vector<std::string>& sentences) {
  const auto add = [&](const char* start, const ByBlock& values) {
    if (const std::string end = most_and_least(group, values); !end.empty())
      sentences.push_back(fmt::format("{} {}.", start, end));
  };
  const ByBlock rises = group.rise_in(&BlockEffect::loss_skipped);
  sentences.push_back(
      fmt::format("With every block in place, the loss is {}.", format_loss(group.loss())));
  add("Skipping a block raises the loss", rises);
  const auto is_cheap = [&](double rise) { return rise < 0.01 * std::abs(group.loss()); };
  sentences.push_back(
      fmt::format("{} of {} block(s) can be skipped, one at a time, for under 1% of the loss.",
                  std::ranges::count_if(means_of(rises), is_cheap), rises.size()));
  add("Swapping a block with the next raises the loss", group.rise_in(&BlockEffect::loss_swapped));
  add("As a share of 180°, the stream turns", group.angular_distances());
  for (const StackEffects& stack : stacks_of(group)) {
    if (const std::string pairs = strong_pairs(stack); !pairs.empty()) sentences.push_back(pairs);
  }
}

void compare_groups(const LayerStudy& study, std::vector<std::string>& sentences) {
  for (const LayerStudy::Group& group : study.groups) {
    const Spread later = cost_of_later_half(group);
    sentences.push_back(fmt::format(
        "With {}, the loss is {}. Skipping a block raises it {}. A block of the later half costs "
        "{}{} on average.",
        group.label, format_loss(group.loss()),
        most_and_least(group, group.rise_in(&BlockEffect::loss_skipped)), short_number(later.mean),
        group.models.size() > 1 ? fmt::format(" ± {:.2g}", later.deviation) : ""));
  }
}

template <typename Measure>
LineChart chart_by_block(const LayerStudy& study, const std::string& title,
                         const std::string& y_label, const Measure& measure) {
  const bool has_encoder = stacks_of(study.groups[0]).size() > 1;
  LineChart chart{title, has_encoder ? "block, the encoder's first" : "block", y_label};
  for (const LayerStudy::Group& group : study.groups) {
    Points points;
    for (const std::vector<double>& seeds : measure(group))
      points.push_back(banded(static_cast<double>(points.size()), seeds));
    chart.series.push_back({study.groups.size() > 1 ? group.label : "", points});
  }
  chart.logarithmic_y = chart.shows_zero = true;
  return chart;
}

// A row for each group, which stays legible where there are too many for lines.
HeatMap costs_by_group(const LayerStudy& study) {
  HeatMap map{"Rise in loss when one block is skipped", "block"};
  std::vector<double> all;
  for (const LayerStudy::Group& group : study.groups) {
    map.rows.push_back(group.label);
    map.values.push_back(means_of(group.rise_in(&BlockEffect::loss_skipped)));
    all.insert(all.end(), map.values.back().begin(), map.values.back().end());
    while (map.columns.size() < map.values.back().size())
      map.columns.push_back(std::to_string(map.columns.size()));
  }
  for (std::vector<double>& row : map.values) row.resize(map.columns.size(), NAN);
  map.scale = Scale::fitting(all, false);
  // One block often costs a hundred times what the others do. Those that cost nothing look alike.
  if (map.scale.high > 0 && map.scale.high > 10 * map.scale.low) {
    map.scale = {std::max(map.scale.low, map.scale.high / 1000), map.scale.high, true};
    for (std::vector<double>& row : map.values) {
      for (double& value : row) value = std::max(value, map.scale.low);
    }
  }
  map.shows_every_row = true;
  return map;
}

void add_block_charts(Page& page, const LayerStudy& study) {
  page.heading("Each block");
  page.paragraph(
      "Blocks count from 0. A skipped block hands on its input as it is. The angular distance is "
      "the angle between a token's vector before and after the block, as a share of 180°, and as "
      "a mean over tokens.");
  if (!study.is_of_one_model) {
    page.paragraph(
        "A line is the mean over seeds, and its band runs from the lowest seed to the highest. A "
        "figure after ± is their sample standard deviation.");
  }
  const auto rise = [](double BlockEffect::*loss) {
    return [loss](const LayerStudy::Group& group) { return group.rise_in(loss); };
  };
  page.figure("skipped", draw(chart_by_block(study, "Skipping one block", "rise in loss",
                                             rise(&BlockEffect::loss_skipped))));
  if (study.groups.size() > 1) page.figure("skipped_by_arm", draw(costs_by_group(study)));
  page.figure("swapped", draw(chart_by_block(study, "Swapping a block with the next",
                                             "rise in loss", rise(&BlockEffect::loss_swapped))));
  page.figure("turned",
              draw(chart_by_block(study, "How far each block turns the stream", "angular distance",
                                  std::mem_fn(&LayerStudy::Group::angular_distances))));
  page.begin_fold("The numbers", study.groups.size() == 1);
  page.table(layers_table(study));
  page.end_fold();
}

// The first column and the last row hold no pair.
HeatMap map_of_pairs(HeatMap map, const PairMaps::Matrix& values,
                     const std::vector<int64_t>& blocks) {
  const auto label = [&](size_t i) {
    return i < blocks.size() ? std::to_string(blocks[i]) : "out";
  };
  for (size_t i = 0; i + 1 < values.size(); ++i) {
    map.rows.push_back(label(i));
    map.columns.push_back(label(i + 1));
    map.values.emplace_back(values[i].begin() + 1, values[i].end());
  }
  return map;
}

// The scales are fixed, so that a colour means the same on every page.
void add_maps_of(Page& page, const StackEffects& stack, const std::string& prefix) {
  const PairMaps& maps = stack.maps;
  page.figure(prefix + "angular_distance",
              draw(map_of_pairs({"Angular distance in the " + stack.name,
                                 "to the input of block",
                                 "from the input of block",
                                 {},
                                 {},
                                 {},
                                 {0, 0.5}},
                                maps.angular_distance, maps.blocks)));
  if (maps.blocks.size() < 2) return;
  page.figure(
      prefix + "skip_score",
      draw(map_of_pairs(
          {"Skip score in the " + stack.name, "later block", "skipped block", {}, {}, {}, {0, 1}},
          maps.skip_score, maps.blocks)));
  page.figure(prefix + "swap_score", draw(map_of_pairs({"Swap score in the " + stack.name,
                                                        "later block",
                                                        "earlier block",
                                                        {},
                                                        {},
                                                        {},
                                                        {0.001, 1, true}},
                                                       maps.swap_score, maps.blocks)));
}

void add_pair_maps(Page& page, const LayerStudy& study) {
  if (study.groups[0].models[0].effects.map_tokens == 0) return;
  page.heading("Each pair of blocks");
  page.paragraph(
      "The skip score is how much a later block's update changes when an earlier block is skipped, "
      "as a share of that update's length. The swap score is how much the loss changes when two "
      "blocks trade places, as a share of the loss. Where both are low, the blocks hardly build on "
      "each other. A value beyond a scale has the colour of its end.");
  for (const LayerStudy::Group& group : study.groups) {
    const auto& [name, effects] = group.models[0];
    if (!study.is_of_one_model) page.begin_fold(group.label, study.groups.size() <= 2);
    std::string method = fmt::format("These maps are of {}, on a sample of {} tokens.", name,
                                     with_commas(effects.map_tokens));
    for (const StackEffects& stack : effects.stacks) {
      if (stack.maps.blocks.size() < stack.blocks.size()) {
        method += fmt::format(" They show {} of the {}'s {} blocks, evenly spaced.",
                              stack.maps.blocks.size(), stack.name, stack.blocks.size());
      }
      if (study.groups.size() > 1) method += " " + strong_pairs(stack);
    }
    page.paragraph(method);
    for (const StackEffects& stack : effects.stacks)
      add_maps_of(page, stack, effects.stacks.size() > 1 ? stack.name + "_" : "");
    if (!study.is_of_one_model) page.end_fold();
  }
}

}  // namespace

std::vector<std::string> layers_findings(const LayerStudy& study) {
  std::vector<std::string> sentences;
  if (study.groups.size() == 1) describe_one_group(study.groups[0], sentences);
  if (study.groups.size() > 1) compare_groups(study, sentences);
  const LayerEffects& first = study.groups[0].models[0].effects;
  if (first.examples < first.all_examples) {
    sentences.push_back(fmt::format("This is from {} of the data's {} examples, evenly spaced.",
                                    with_commas(first.examples), with_commas(first.all_examples)));
  }
  if (!study.left_out.empty()) {
    sentences.push_back(fmt::format("These cells did not train, and are left out: {}.",
                                    fmt::join(study.left_out, "; ")));
  }
  return sentences;
}

Page layers_page(const LayerStudy& study) {
  Page page(study.is_of_one_model ? "The blocks of " + study.groups[0].label : "Blocks compared");
  page.heading("Findings");
  page.list(layers_findings(study));
  add_block_charts(page, study);
  add_pair_maps(page, study);
  return page;
}

}  // namespace tapeformer
