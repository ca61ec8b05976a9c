#include "train/runs/preview.h"

#include <algorithm>
#include <set>

#include "train/data/listing.h"
#include "train/data/mixture.h"
#include "train/data/row_source.h"
#include "train/data/toys.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/models/compute.h"
#include "train/runs/data_size.h"
#include "train/runs/pacer.h"
#include "train/tasks/labels.h"

namespace tapeformer {
namespace {

OrderedJson columns_of_rows(const RowSource& rows) {
  OrderedJson columns = OrderedJson::object();
  for (const auto& [name, role] : rows.columns())
    columns[valid_utf8(name)] = role.empty() ? OrderedJson() : OrderedJson(role);
  return columns;
}

// Running text has only the one role.
OrderedJson columns_of_text(const DataConfig& data) {
  const Names text = data.text_field.empty() ? Names{"text"} : data.text_field;
  OrderedJson columns = OrderedJson::object();
  for (const DataFile& file :
       identify(FileListing(data.path, data, DataKind::kRunningText).files, data)) {
    if (!file.holds_rows() || !std::filesystem::is_regular_file(file.path)) continue;
    const Names present = columns_of(file, data, text);
    if (present.empty()) continue;
    const Names unused = choose_columns(present, {{.role = "text", .named = text}}, {}, "").unused;
    for (const std::string& name : present)
      columns[name] = std::ranges::count(unused, name) > 0 ? OrderedJson() : OrderedJson("text");
  }
  return columns;
}

// A row may give several examples, or none.
int64_t rows_behind(const Dataset& data) {
  if (data.length(0) == 0) return data.size();
  std::set<int64_t> rows;
  for (int64_t i = 0; i < data.size(); ++i) rows.insert(data.at(i).row);
  return std::ssize(rows);
}

OrderedJson label_counts(const Names& labels, const Dataset& training, const Dataset& validation) {
  OrderedJson result = OrderedJson::object();
  if (labels.size() < 2) return result;
  std::vector<int64_t> counts(labels.size());
  for (const Dataset* data : {&training, &validation}) {
    for (int64_t i = 0; i < data->size(); ++i) {
      Example example = data->at(i);
      for (const int32_t target : example.targets) {
        if (target != kNoTarget) ++counts[target];
      }
      for (const double label : example.values["labels"]) ++counts.at(static_cast<size_t>(label));
    }
  }
  for (size_t i = 0; i < labels.size(); ++i)
    result.get_ref<OrderedJson::object_t&>().emplace_back(labels[i], counts[i]);
  return result;
}

// The sources of a mixture take turns, so that a small one is seen too.
Example example_to_show(const Dataset& data, int64_t index, int64_t count) {
  const auto parts = Mixture::parts_of(data);
  if (parts.empty()) return data.spread(index, count);
  const Dataset& own = *parts[index % parts.size()].data;
  return own.spread(index / std::ssize(parts) % own.size(), (count - 1) / std::ssize(parts) + 1);
}

}  // namespace

OrderedJson preview_run(const Request& request, int64_t examples) {
  const Stopwatch since_start;
  const Resolved plan = resolve(request);
  RunSetup run = declare_run(plan);
  if (run.config.train.minutes) {  // its passes depend on its speed, for which any weights serve
    const UseCompute in_use(choose_compute(run.config).in_f32());
    run.model->parameters().initialize(run.config.seed);
    run.trainer = std::make_unique<Trainer>(run.config, *run.model, run.task);
    const RunOptions alone;
    Pacer(run, alone, since_start).estimate_steps();
  }
  const auto* rows = dynamic_cast<const RowSource*>(plan.corpus.training.source.get());
  OrderedJson preview = {
      {"columns", rows != nullptr ? columns_of_rows(*rows) : columns_of_text(run.config.data)},
      {"rows", rows_behind(*run.training)},
      {"validation_rows", rows_behind(*run.validation)},
      {"labels", label_counts(run.config.model.labels, *run.training, *run.validation)},
      {"context", run.config.model.context},
      {"examples", OrderedJson::array()}};
  preview.update(data_size(run));
  for (int64_t i = 0; i < std::min(examples, run.training->size()); ++i)
    preview["examples"].push_back(
        valid_utf8(run.task->show(example_to_show(*run.training, i, examples))));
  return preview;
}

std::string format_preview(const OrderedJson& preview) {
  constexpr size_t kMostLabels = 100;
  std::string text;
  if (!preview["columns"].empty()) text += "Columns\n";
  for (const auto& column : preview["columns"].items()) {
    text += fmt::format("  {:<24} {}\n", printable_in_quotes(column.key()),
                        column.value().is_null() ? "unused" : column.value().get<std::string>());
  }
  text += fmt::format("Rows\n  {} for training and {} for validation, in a context of {} tokens\n",
                      with_commas(preview["rows"]), with_commas(preview["validation_rows"]),
                      with_commas(preview["context"]));
  text += "Tokens\n";
  for (const std::string& line : split_lines(format_data_size(preview))) text += "  " + line + "\n";
  if (!preview["labels"].empty()) text += "Labels\n";
  size_t shown = 0;
  for (const auto& label : preview["labels"].items()) {
    if (shown++ < kMostLabels)
      text += fmt::format("  {:<24} {}\n", printable_in_quotes(label.key()),
                          with_commas(label.value()));
  }
  if (shown > kMostLabels) text += fmt::format("  and {} more\n", shown - kMostLabels);
  if (!preview["examples"].empty()) text += "Examples, with what is scored between ⟦ and ⟧\n";
  for (const OrderedJson& example : preview["examples"])
    text += "  " + printable_in_quotes(example.get<std::string>()) + "\n";
  return text;
}

}  // namespace tapeformer
