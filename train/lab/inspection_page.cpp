#include <fmt/format.h>

#include <algorithm>

#include "train/io/text.h"
#include "train/lab/inspection.h"
#include "train/lab/plot/figures.h"

namespace tapeformer {
namespace {

constexpr int64_t kMapTokens = 128;
constexpr size_t kMostBars = 20;

// The rows of the logit lens.
std::string after_layer(size_t row) {
  return row == 0 ? "the embedding" : fmt::format("layer {}", row - 1);
}

using Bars = std::vector<std::pair<std::string, double>>;

// The parts for which `measure` is a number, the largest in size first.
Bars largest(const Inspection& result,
             const std::function<double(const Inspection::Part&)>& measure) {
  Bars bars;
  for (const Inspection::Part& part : result.parts) {
    if (std::isfinite(measure(part))) bars.emplace_back(part.name(), measure(part));
  }
  std::ranges::stable_sort(bars, std::greater(),
                           [](const auto& bar) { return std::abs(bar.second); });
  bars.resize(std::min(kMostBars, bars.size()));
  return bars;
}

Bars removal_effects(const Inspection& result) {
  return largest(result, [&](const auto& part) { return part.removed - result.probability; });
}

void add_lens(Page& page, const Inspection& result, const Tokenizer& tokenizer) {
  page.heading("Logit lens");
  page.paragraph(
      "The head applied to the stream after each layer. A column is a token of the prompt, and "
      "each cell the likeliest prediction there, with its probability. Lighter is surer.");
  if (result.first_place > 0) {
    page.paragraph(fmt::format("Only the last {} of the {} tokens up to the answer are shown.",
                               result.place + 1 - result.first_place, result.place + 1));
  }
  Table table = {{"after"}};
  for (int64_t i = result.first_place; i <= result.place; ++i)
    table[0].push_back(token_label(tokenizer, result.tokens[i]));
  std::vector<std::vector<double>> shades = {std::vector<double>(table[0].size(), NAN)};
  LineChart chart{
      "The answer's probability, by layer", "layer (-1 is the embedding)", "probability", {{}}};
  chart.y_scale = Scale();
  for (size_t layer = 0; layer < result.guesses.size(); ++layer) {
    table.push_back({after_layer(layer)});
    shades.push_back({NAN});
    for (const Inspection::Guess& guess : result.guesses[layer]) {
      table.back().push_back(
          fmt::format("{} {:.0f}%", token_label(tokenizer, guess.token), 100 * guess.probability));
      shades.back().push_back(guess.probability);
    }
    chart.series[0].points.push_back(
        {static_cast<double>(layer) - 1, result.answer_by_layer[layer]});
  }
  page.table(table, shades, /*from_end=*/true);
  page.figure("answer_by_layer", draw(chart));
}

void add_parts(Page& page, const Inspection& result) {
  page.heading("What each part does for the answer");
  const bool is_sum = result.why_no_sum.empty();
  page.paragraph(is_sum
                     ? "A part's direct share is its term in the answer's logit, with every "
                       "norm's scale held at its value in this pass. What it does through later "
                       "layers counts as theirs."
                     : "The logit cannot be split into direct shares: " + result.why_no_sum + ".");
  const Bars effects = removal_effects(result);
  if (!effects.empty()) {
    page.paragraph(
        "Removing a part sets its output to zero at every position, and runs the model "
        "again. That includes what it does through later layers.");
  }
  if (is_sum) {
    page.figure("contributions", draw(BarChart{"The largest direct shares", "logit",
                                               largest(result, &Inspection::Part::direct)}));
  }
  if (!effects.empty()) {
    page.figure("removal", draw(BarChart{"The largest effects of removal",
                                         "change in the answer's probability", effects}));
  }
  Table table = {{"part", "direct share", "probability without it"}};
  for (const Inspection::Part& part : result.parts) {
    table.push_back({part.name(), is_sum ? fmt::format("{:+.4f}", part.direct) : "",
                     std::isfinite(part.removed) ? short_number(part.removed) : ""});
  }
  page.begin_fold(is_sum ? fmt::format("The {} parts add up to {:.4f}, and the logit is {:.4f}",
                                       result.parts.size(), result.sum_of_parts(), result.logit)
                         : "All the parts",
                  false);
  page.table(table);
  page.end_fold();
}

void add_patching(Page& page, const Inspection& result, const Tokenizer& tokenizer) {
  if (!result.patching) return;
  const Patching& patching = *result.patching;
  page.heading("Patching");
  page.paragraph(fmt::format(
      "After the second prompt, the answer has a probability of {}, against {} after the first. In "
      "each cell the model reads the second prompt, but that layer's input at that token is taken "
      "from the first. Light cells are where the difference that matters is held.",
      short_number(patching.unpatched), short_number(result.probability)));
  HeatMap map{"The answer's probability, patched", "token", "layer"};
  map.labels_are_tokens = true;
  map.scale = {0, 1e-9};
  for (size_t i = 0; i < patching.tokens.size(); ++i) {
    map.columns.push_back(token_label(tokenizer, patching.tokens[i]));
    if (patching.tokens[i] != patching.other_tokens[i])
      map.columns.back() += "/" + token_label(tokenizer, patching.other_tokens[i]);
  }
  for (size_t layer = patching.probabilities.size(); layer-- > 0;) {
    map.rows.push_back(std::to_string(layer));
    map.values.push_back(patching.probabilities[layer]);
    map.scale.high = std::max(map.scale.high, std::ranges::max(map.values.back()));
  }
  page.figure("patching", draw(map));
}

void add_attention(Page& page, const Inspection& result, const Tokenizer& tokenizer) {
  page.heading("Attention");
  page.paragraph("A row shows where one token looks. White is masked.");
  const int64_t longest = std::max(std::ssize(result.tokens), std::ssize(result.source));
  if (longest > kMapTokens) {
    page.paragraph(
        fmt::format("The maps are cropped to {} of the {} tokens.", kMapTokens, longest));
  }
  for (const Inspection::Attention& layer : result.attention) {
    const Ids& keys = layer.across ? result.source : result.tokens;
    const int64_t first_query = std::max<int64_t>(0, result.place + 1 - kMapTokens);
    const int64_t first_key = layer.across ? 0 : first_query;
    const int64_t end_query =
        std::min<int64_t>(std::ssize(result.tokens), first_query + kMapTokens);
    const int64_t end_key = std::min<int64_t>(std::ssize(keys), first_key + kMapTokens);
    const Shape& shape = layer.probabilities.shape();
    page.begin_fold(layer.sublayer, &layer == &result.attention.front());
    for (int64_t head = 0; head < shape[1]; ++head) {
      HeatMap map{fmt::format("{} head {}", layer.sublayer, head), "key", "query"};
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
    findings.push_back(fmt::format("It is the likeliest token from {} on.", after_layer(settled)));
  }
  if (inspection.why_no_sum.empty()) {
    const auto top = std::ranges::max_element(inspection.parts, {}, &Inspection::Part::direct);
    findings.push_back(
        fmt::format("The highest direct share, {:+.2f}, is from {}.", top->direct, top->name()));
    if (!inspection.parts_add_up())
      findings.emplace_back("Warning: the direct shares do not add up to the logit.");
  }
  if (const Bars effects = removal_effects(inspection); !effects.empty()) {
    findings.push_back(fmt::format("Removing {} changes the probability most, to {:.1f}%.",
                                   effects[0].first,
                                   100 * (inspection.probability + effects[0].second)));
  }
  page.heading("Findings");
  page.list(findings);
  add_lens(page, inspection, tokenizer);
  add_parts(page, inspection);
  add_patching(page, inspection, tokenizer);
  add_attention(page, inspection, tokenizer);
  return page;
}

}  // namespace tapeformer
