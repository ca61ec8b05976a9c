#include "train/lab/report.h"
#include "train/cli/command.h"

namespace tapeformer::cli {
namespace {

struct Report {
  Strings folders;
  std::string out;

  Command describe() {
    return {"report",
            "Compare runs on one page",
            "runs/shakespeare-1 runs/shakespeare-2 --out compare.html",
            {{"DIR", &folders, "Run folders", true}, {"--out", &out, "The HTML file", true}}};
  }

  int run() const {
    report_page(folders).save(out);
    return 0;
  }
};

}  // namespace

Command report_command() { return make_command<Report>(); }

}  // namespace tapeformer::cli
