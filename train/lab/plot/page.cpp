#include "train/lab/plot/page.h"

#include <fmt/ranges.h>

#include <cmath>

#include "train/io/files.h"
#include "train/lab/plot/svg.h"

namespace tapeformer {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<style>
body { font: 16px/1.5 Helvetica, Arial, sans-serif; color: #222; background: #fff;
       max-width: 960px; margin: 0 auto; padding: 8px 12px 48px; overflow-wrap: break-word }
h1 { font-size: 1.6em; line-height: 1.2 }
h2 { font-size: 1.2em; margin-top: 1.8em; border-bottom: 1px solid #ddd }
p, ul { max-width: 46em }
ul { padding-left: 1.2em }
figure { display: inline-block; vertical-align: top; max-width: 100%; margin: 8px 12px 8px 0 }
figure svg { display: block; max-width: 100%; height: auto }
figure button { font-size: 13px; color: #0060a0; background: none; border: 0; padding: 4px 8px; cursor: pointer }
.scroll { overflow-x: auto }
.from-end { direction: rtl }
.from-end table { direction: ltr; margin-right: auto }
.from-end tr > :first-child { position: sticky; left: 0; background: #fff }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 3px 10px; text-align: left; white-space: pre; border-bottom: 1px solid #e2e2e2 }
td.long { white-space: pre-wrap; min-width: 16em; overflow-wrap: anywhere }
summary { cursor: pointer; padding: 6px 0 }
@media print { button { display: none } figure { break-inside: avoid } }
</style>
)";

constexpr std::string_view kScript = R"(<script>
for (const button of document.querySelectorAll("figure button")) button.onclick = () => {
  const svg = new XMLSerializer().serializeToString(button.previousElementSibling);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([svg], {type: "image/svg+xml"}));
  link.download = button.value + ".svg";
  link.click();
};
</script></html>
)";

std::string figure_element(const std::string& name, const std::string& svg) {
  return fmt::format("<figure>{}<button value=\"{}\">Save as SVG</button></figure>", svg,
                     escaped(name));
}

}  // namespace

void Page::heading(const std::string& text) { body_ += "<h2>" + escaped(text) + "</h2>\n"; }

void Page::paragraph(const std::string& text) { body_ += "<p>" + escaped(text) + "</p>\n"; }

void Page::list(const std::vector<std::string>& items) {
  body_ += "<ul>\n";
  for (const std::string& item : items) body_ += "<li>" + escaped(item) + "</li>\n";
  body_ += "</ul>\n";
  for (const std::string& item : items) listed_ += "\n- " + item;
}

void Page::table(const Table& table, const std::vector<std::vector<double>>& shades,
                 bool from_end) {
  constexpr size_t kLongestUnwrapped = 48;
  body_ += fmt::format("<div class=\"scroll{}\"><table>\n", from_end ? " from-end" : "");
  for (size_t row = 0; row < table.size(); ++row) {
    body_ += "<tr>";
    for (size_t column = 0; column < table[row].size(); ++column) {
      std::string style = table[row][column].size() > kLongestUnwrapped ? R"( class="long")" : "";
      if (!shades.empty() && std::isfinite(shades[row][column])) {
        style +=
            fmt::format(R"( style="background:{};color:{}")", scale_colour(shades[row][column]),
                        shades[row][column] < 0.5 ? "#fff" : "#000");
      }
      body_ += fmt::format("<{0}{1}>{2}</{0}>", row == 0 ? "th" : "td", style,
                           escaped(table[row][column]));
    }
    body_ += "</tr>\n";
  }
  body_ += "</table></div>\n";
}

void Page::figure(const std::string& name, const std::string& svg) {
  body_ += figure_element(name, svg);
  if (!in_fold_) figures_.emplace_back(name, svg);
}

void Page::begin_fold(const std::string& summary, bool open) {
  body_ += fmt::format("<details{}><summary>{}</summary>\n", open ? " open" : "", escaped(summary));
  in_fold_ = true;
}

void Page::end_fold() {
  body_ += "</details>\n";
  in_fold_ = false;
}

void Page::check_replaceable(const std::filesystem::path& file) {
  tapeformer::check_replaceable(file, starts_with(file, kHead.substr(0, kHead.find("color:"))),
                                "a report");
}

std::string Page::html() const {
  return fmt::format("{0}<title>{1}</title>\n<h1>{1}</h1>\n{2}{3}", kHead, escaped(title_), body_,
                     kScript);
}

void Page::save(const std::filesystem::path& file) const {
  check_replaceable(file);
  write_file(file, html());
}

void Page::save_figures(const std::filesystem::path& folder, std::string_view option) const {
  std::filesystem::create_directories(folder);
  for (const auto& [name, svg] : figures_) {
    const std::filesystem::path file = folder / (name + ".svg");
    tapeformer::check_replaceable(file, Svg::is_ours(start_of_file(file, 256)), "a figure", option);
    write_file(file, svg + "\n");
  }
}

void Page::remove_figures(const std::filesystem::path& file, const std::filesystem::path& folder) {
  if (!std::filesystem::exists(file) || !std::filesystem::is_directory(folder)) return;
  const std::string page = read_file(file);
  for (const std::filesystem::path& figure : std::filesystem::directory_iterator(folder)) {
    if (figure.extension() != ".svg" || !std::filesystem::is_regular_file(figure)) continue;
    std::string svg = read_file(figure);
    if (svg.ends_with('\n')) svg.pop_back();
    if (page.find(figure_element(figure.stem(), svg)) != std::string::npos)
      std::filesystem::remove(figure);
  }
}

}  // namespace tapeformer
