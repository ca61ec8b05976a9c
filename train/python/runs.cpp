// Training, sweeps, probes, `layers` and reports.

#include "autograd/tape.h"
#include "train/config/config_keys.h"
#include "train/lab/coordinate_check.h"
#include "train/lab/first_fault.h"
#include "train/lab/layer_study.h"
#include "train/lab/probe.h"
#include "train/lab/report.h"
#include "train/lab/sweep.h"
#include "train/models/resolve.h"
#include "train/python/bindings.h"
#include "train/runs/progress_printer.h"

namespace tapeformer::python {
namespace {

namespace fs = std::filesystem;

Request config_of(const std::optional<fs::path>& file, nb::handle settings) {
  Request config;
  if (file) apply_settings(read_settings(*file), config);
  apply_settings(settings_of(settings), config);
  if (config.init_from.empty()) config.validate();
  return config;
}

// Calls on_step(metrics), which returns whether to go on.
class StepCallback : public RunObserver {
 public:
  StepCallback(PythonListener& listener, nb::handle on_step)
      : listener_(listener), on_step_(on_step) {}

  void stepped(const Metrics& metrics) override {
    if (on_step_.is_none()) return;
    listener_.call([&] {
      nb::dict named;
      named["step"] = metrics.step;
      for (const auto& [name, value] : training_scalars(metrics)) named[name.c_str()] = value;
      for (const auto& [name, value] : evaluation_scalars(metrics)) named[name.c_str()] = value;
      if (!nb::cast<bool>(on_step_(named))) listener_.request_stop();
    });
  }

 private:
  PythonListener& listener_;
  nb::handle on_step_;
};

fs::path train_run(const std::optional<fs::path>& file, nb::handle settings,
                   const std::optional<fs::path>& out, bool resume,
                   std::optional<int64_t> stop_after, nb::handle on_step, nb::handle functions,
                   nb::handle display) {
  const Request config = config_of(file, settings);
  const Hooks hooks = hooks_of(functions);
  PythonListener listener(display);
  ReportWriter report;
  ProgressPrinter printer;
  StepCallback callback(listener, on_step);
  const RunOptions options{.folder = out.value_or(""),
                           .name = file ? file->stem() : "run",
                           .resume = resume,
                           .stop_after = stop_after.value_or(INT64_MAX),
                           .observers = {&report, &printer, &callback},
                           .hooks = functions.is_none() ? nullptr : &hooks};
  fs::path folder;
  const NoTape apart_from_the_callers;
  listener.run([&] { folder = train(config, options).folder; });
  return folder;
}

// Returns the table of its arms.
std::string sweep_runs(const std::optional<fs::path>& file, nb::handle own, nb::handle overrides,
                       const fs::path& out, const std::vector<fs::path>& worker,
                       nb::handle display) {
  const Settings settings = file ? read_settings(*file) : settings_of(own);
  const SweepPlan plan =
      plan_sweep(file ? file->string() : "the sweep", settings, settings_of(overrides));
  SweepOptions options;
  options.folder = out;
  options.title = "Sweep: " + (file ? file->stem() : out.filename()).string();
  options.worker.assign(worker.begin(), worker.end());
  std::string table;
  PythonListener(display).run(
      [&] { table = format_text_table(run_sweep(plan, options).value().table()); });
  return table;
}

// Of a model that is loaded, or else of those at some paths. Returns the page and the JSON.
auto layers_of(const std::variant<const Model*, Paths>& models,
               const std::vector<std::string>& overrides, const Paths& files,
               std::optional<int64_t> tokens, int64_t map_tokens, int64_t map_blocks,
               nb::handle display) {
  const LayerOptions options{files, tokens.value_or(INT64_MAX), map_tokens, map_blocks};
  LayerStudy study;
  PythonListener(display).run([&] {
    const auto* loaded = std::get_if<const Model*>(&models);
    study = loaded != nullptr ? study_layers(**loaded, options)
                              : study_layers(std::get<Paths>(models), overrides, options);
  });
  return std::pair(layers_page(study), layers_json(study).dump());
}

// As JSON, which is null if there is none.
std::string first_fault_of(const fs::path& folder) {
  const std::optional<Fault> fault = first_fault(RunRecord::read(folder));
  if (!fault) return "null";
  return OrderedJson{{"step", fault->step},
                     {"layer", fault->layer ? OrderedJson(*fault->layer) : OrderedJson()},
                     {"measure", fault->measure},
                     {"value", fault->value},
                     {"range", fault->range}}
      .dump();
}

}  // namespace

void bind_runs(nb::module_& module) {
  nb::class_<Page>(module, "Page")
      .def("html", [](const Page& page) { return text_of(page.html()); })
      .def("text", [](const Page& page) { return text_of(page.text()); })
      .def_static("check_replaceable", &Page::check_replaceable)
      .def("save", &Page::save);
  module.def("train", train_run, "file"_a.none(), "settings"_a, "out"_a.none(), "resume"_a,
             "stop_after"_a.none(), "on_step"_a.none(), "hooks"_a.none(), "display"_a);
  module.def("resolved_config",
             [](const fs::path& file) { return to_yaml(stored_config(read_settings(file))); });
  module.def("sweep", sweep_runs, "file"_a.none(), "own"_a, "overrides"_a, "out"_a, "worker"_a,
             "display"_a);
  module.def("first_fault", first_fault_of);
  module.def("layers", layers_of, "models"_a, "overrides"_a, "files"_a, "tokens"_a.none(),
             "map_tokens"_a, "map_blocks"_a, "display"_a);
  module.def(
      "report",
      [](const std::vector<fs::path>& folders, const std::optional<fs::path>& out,
         const std::optional<fs::path>& table) {
        return write_report(std::vector<std::string>(folders.begin(), folders.end()), out, table);
      },
      "folders"_a, "out"_a.none(), "table"_a.none(), nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "probe",
      [](const std::optional<fs::path>& file, nb::handle settings,
         const std::vector<std::string>& depths, const std::vector<std::string>& placements,
         int64_t seeds, nb::handle display) {
        const Request config = config_of(file, settings);
        std::vector<ProbeResult> results;
        const NoTape apart_from_the_callers;
        PythonListener(display).run(
            [&] { results = probe_each(resolve_shape(config), depths, placements, seeds); });
        return std::pair(probe_page(results), probe_json(results));
      },
      "file"_a.none(), "settings"_a, "depths"_a, "placements"_a, "seeds"_a, "display"_a);
  module.def(
      "check_coordinates",
      [](const std::optional<fs::path>& file, nb::handle settings,
         const std::vector<std::string>& widths, int64_t seeds, nb::handle display) {
        const Request config = config_of(file, settings);
        std::vector<Movement> results;
        const NoTape apart_from_the_callers;
        PythonListener(display).run(
            [&] { results = check_coordinates(resolve_shape(config), widths, seeds); });
        return std::pair(movement_page(results), movement_json(results));
      },
      "file"_a.none(), "settings"_a, "widths"_a, "seeds"_a, "display"_a);
}

}  // namespace tapeformer::python
