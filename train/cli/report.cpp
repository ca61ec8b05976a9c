#include "train/lab/report.h"
#include "train/cli/command.h"

namespace tapeformer::cli {
namespace {

struct Report {
  Strings folders;
  std::optional<std::string> out, table;

  Command describe() {
    return {
        "report",
        "Compare runs on one page, or in a table",
        "runs/shakespeare-1 runs/shakespeare-2 --out compare.html",
        {{"DIR", &folders, "The folders of runs or sweeps", true},
         {"--out", &out, "The HTML file"},
         {"--table", &table, "A .csv, .md or .tex file, for the means and deviations over seeds"}}};
  }

  int run() const {
    if (!out && !table) refuse("report needs --out FILE.html, --table FILE, or both");
    write_report(folders, out, table);
    return 0;
  }
};

}  // namespace

Command report_command() { return make_command<Report>(); }

}  // namespace tapeformer::cli
