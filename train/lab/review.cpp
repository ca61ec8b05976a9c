#include "train/lab/review.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "train/io/text.h"
#include "train/lab/study.h"
#include "train/tasks/metrics.h"

namespace tapeformer {
namespace {

using Counts =
    std::map<std::pair<std::string, std::string>, int64_t>;  // by true label and predicted

std::string cell_of(const Json& value) {
  constexpr size_t kLongest = 400;
  if (value.is_number_float()) return format_loss(value.get<double>());
  std::string text = value.is_string() ? value.get<std::string>() : value.dump();
  return text.size() > kLongest ? valid_utf8(text.substr(0, kLongest)) + "…" : text;
}

void add_whole_table(Page& page, Counts counts, const std::set<std::string>& labels) {
  page.paragraph("Each row is a true label, and each column a predicted one.");
  Table table = {{""}};
  table[0].insert(table[0].end(), labels.begin(), labels.end());
  std::vector<std::vector<double>> shades = {std::vector<double>(table[0].size(), NAN)};
  for (const std::string& wanted : labels) {
    double all = 0;
    for (const std::string& given : labels) all += static_cast<double>(counts[{wanted, given}]);
    table.push_back({wanted});
    shades.push_back({NAN});
    for (const std::string& given : labels) {
      const int64_t count = counts[{wanted, given}];
      table.back().push_back(std::to_string(count));
      shades.back().push_back(count > 0 ? static_cast<double>(count) / all : NAN);
    }
  }
  page.table(table, shades);
}

void add_commonest_confusions(Page& page, const Counts& counts) {
  constexpr size_t kMostRows = 20;
  std::map<std::string, int64_t> sizes;
  std::multimap<int64_t, Counts::key_type, std::greater<>> commonest;
  for (const auto& [pair, count] : counts) {
    sizes[pair.first] += count;
    if (pair.first != pair.second) commonest.emplace(count, pair);
  }
  page.paragraph(
      fmt::format("There are too many labels for a full table. These are the commonest of the {} "
                  "confusions, and review.json has them all.",
                  commonest.size()));
  Table table = {{"label", "taken for", "rows"}};
  for (const auto& [count, pair] : commonest) {
    if (table.size() <= kMostRows)
      table.push_back({pair.first, pair.second, fmt::format("{} of {}", count, sizes[pair.first])});
  }
  page.table(table);
}

}  // namespace

void add_metrics(Page& page, const Summary& summary) {
  constexpr size_t kMostUnfolded = 30;
  if (summary.main_metric.empty() || summary.val_metrics.size() < 2) return;
  page.heading("Metrics");
  page.paragraph("These score best.ckpt on the validation rows.");
  Table overall = {{"metric", "value"}};
  for (const auto& [name, value] : summary.val_metrics) {
    if (!class_of_metric(name)) overall.push_back({name, fmt::format("{:.4g}", value)});
  }
  page.table(overall);
  const Table classes = table_of_classes(summary.val_metrics);
  if (classes.empty()) return;
  page.begin_fold("Each class", classes.size() <= kMostUnfolded);
  page.paragraph(
      "A class's support is the number of its true cases. Each macro metric is the mean of a "
      "column.");
  page.table(classes);
  page.end_fold();
}

void add_review(Page& page, const Json& review) {
  constexpr size_t kMostColumns = 16;
  Counts counts;
  std::set<std::string> labels;
  for (const Json& entry : member(review, "confusion")) {
    if (entry.size() != 3 || !entry.is_array() || !entry[2].is_number()) continue;
    counts[{cell_of(entry[0]), cell_of(entry[1])}] = entry[2];
    labels.insert({cell_of(entry[0]), cell_of(entry[1])});
  }
  if (!counts.empty()) {
    page.heading("Confusion table");
    labels.size() <= kMostColumns ? add_whole_table(page, counts, labels)
                                  : add_commonest_confusions(page, counts);
  }
  page.heading("Worst mistakes");
  const Json& mistakes = member(review, "mistakes");
  page.paragraph(fmt::format(
      mistakes.empty() ? fmt::runtime("best.ckpt, of step {}, got no validation row wrong.")
                       : fmt::runtime("The validation rows with the highest loss under best.ckpt, "
                                      "of step {}. Some may be wrongly labelled."),
      cell_of(member(review, "step"))));
  if (mistakes.empty()) return;
  Table table = {{"text", "pair", "label", "predicted", "loss", "place"}};
  if (std::ranges::all_of(mistakes,
                          [](const Json& row) { return cell_of(member(row, "pair")).empty(); }))
    std::erase(table[0], "pair");
  for (const Json& row : mistakes) {
    table.emplace_back();
    for (const std::string& column : table[0]) table.back().push_back(cell_of(member(row, column)));
  }
  page.table(table);
}

}  // namespace tapeformer
