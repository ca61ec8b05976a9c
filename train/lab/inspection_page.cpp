#include <fmt/format.h>

#include <algorithm>

#include "train/io/text.h"
#include "train/lab/inspection.h"
#include "train/lab/plot/figures.h"

namespace tapeformer {
namespace {

constexpr int64_t kMapTokens = 24;
constexpr size_t kMostBars = 20;

// With its spaces and line ends made visible.
std::string token_label(const Tokenizer& tokenizer, int32_t id) {
  constexpr size_t kLongest = 14;
  std::string label;
  for (const char letter : tokenizer.bytes_of(id).substr(0, kLongest)) {
    if (letter == ' ' || letter == '\n') {
      label += letter == ' ' ? "␣" : "↵";
    } else {
      label += letter;
    }
  }
  return valid_utf8(label);
}

void add_lens(Page& page, const Inspection& result, const Tokenizer& tokenizer) {
  page.heading("Logit lens");
  page.paragraph(
      "The head applied to the stream after each layer. A column is a token of the prompt, and "
      "each cell the "
      "likeliest prediction there, with its probability. Lighter is surer.");
  Table table = {{"after"}};
  for (int64_t i = result.first_place; i <= result.place; ++i)
    table[0].push_back(token_label(tokenizer, result.tokens[i]));
  std::vector<std::vector<double>> shades = {std::vector<double>(table[0].size(), NAN)};
  LineChart chart{
      "The answer's probability, by layer", "layer (0 is the embedding)", "probability", {{}}};
  chart.y_scale = Scale();
  for (size_t layer = 0; layer < result.guesses.size(); ++layer) {
    table.push_back({layer == 0 ? "embedding" : fmt::format("layer {}", layer)});
    shades.push_back({NAN});
    for (const Inspection::Guess& guess : result.guesses[layer]) {
      table.back().push_back(
          fmt::format("{} {:.0f}%", token_label(tokenizer, guess.token), 100 * guess.probability));
      shades.back().push_back(guess.probability);
    }
    chart.series[0].points.push_back({static_cast<double>(layer), result.answer_by_layer[layer]});
  }
  page.table(table, shades);
  page.figure("answer_by_layer", draw(chart));
}

void add_contributions(Page& page, const Inspection& result) {
  page.heading("Where the answer's logit comes from");
  if (result.contributions.empty())
    return page.paragraph("It cannot be split here: " + result.why_no_sum + ".");
  page.paragraph(
      "Each part's direct effect on the logit, with every norm's scale held at its value in this "
      "pass. What a part "
      "does through later layers counts as theirs.");
  BarChart chart{"The largest contributions", "logit", result.contributions};
  std::ranges::stable_sort(chart.bars, std::greater(),
                           [](const auto& bar) { return std::abs(bar.second); });
  chart.bars.resize(std::min(kMostBars, chart.bars.size()));
  page.figure("contributions", draw(chart));
  Table table = {{"part", "contribution"}};
  double total = 0;
  for (const auto& [name, value] : result.contributions) {
    table.push_back({name, fmt::format("{:+.4f}", value)});
    total += value;
  }
  page.begin_fold(fmt::format("All {} parts add up to {:.4f}, and the logit is {:.4f}",
                              result.contributions.size(), total, result.logit),
                  false);
  page.table(table);
  page.end_fold();
}

void add_attention(Page& page, const Inspection& result, const Tokenizer& tokenizer) {
  page.heading("Attention");
  page.paragraph(fmt::format(
      "A row shows where one token looks. White is masked. At most {} tokens are shown.",
      kMapTokens));
  for (const Inspection::Attention& layer : result.attention) {
    const Ids& keys = layer.across ? result.source : result.tokens;
    const int64_t first_query = std::max<int64_t>(0, result.place + 1 - kMapTokens);
    const int64_t first_key = layer.across ? 0 : first_query;
    const int64_t end_query = std::min(std::ssize(result.tokens), first_query + kMapTokens);
    const int64_t end_key = std::min(std::ssize(keys), first_key + kMapTokens);
    const Shape& shape = layer.probabilities.shape();
    page.begin_fold(layer.sublayer, &layer == &result.attention.front());
    for (int64_t head = 0; head < shape[1]; ++head) {
      HeatMap map{fmt::format("{} head {}", layer.sublayer, head + 1), "key", "query"};
      map.labels_are_tokens = true;
      for (int64_t key = first_key; key < end_key; ++key)
        map.columns.push_back(token_label(tokenizer, keys[key]));
      for (int64_t query = first_query; query < end_query; ++query) {
        map.rows.push_back(token_label(tokenizer, result.tokens[query]));
        const auto row = layer.probabilities.floats().subspan((head * shape[2] + query) * shape[3]);
        std::vector<double>& values =
            map.values.emplace_back(row.begin() + first_key, row.begin() + end_key);
        std::ranges::replace(values, 0.0, NAN);
      }
      page.figure(map.title, draw(map));
    }
    page.end_fold();
  }
}

}  // namespace

Page inspection_page(const Inspection& inspection, const Tokenizer& tokenizer,
                     const std::string& prompt) {
  Page page("Inside one prediction");
  std::vector<std::string> findings = {
      fmt::format("The prompt is “{}”.", prompt),
      fmt::format("The answer “{}” has a probability of {:.1f}% and a logit of {:.3f}.",
                  token_label(tokenizer, inspection.answer), 100 * inspection.probability,
                  inspection.logit)};
  size_t settled = inspection.guesses.size();
  while (settled > 0 && inspection.guesses[settled - 1].back().token == inspection.answer)
    --settled;
  if (settled < inspection.guesses.size()) {
    findings.push_back(
        fmt::format("It is the likeliest token from {} on.",
                    settled == 0 ? "the embedding" : fmt::format("layer {}", settled)));
  }
  if (!inspection.contributions.empty()) {
    const auto largest = std::ranges::max_element(inspection.contributions, {},
                                                  [](const auto& part) { return part.second; });
    findings.push_back(fmt::format("The largest contribution, {:+.2f}, is from {}.",
                                   largest->second, largest->first));
  }
  page.heading("Findings");
  page.list(findings);
  add_lens(page, inspection, tokenizer);
  add_contributions(page, inspection);
  add_attention(page, inspection, tokenizer);
  return page;
}

}  // namespace tapeformer
