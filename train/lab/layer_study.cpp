#include "train/lab/layer_study.h"

#include <algorithm>

#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/lab/sweep_folder.h"
#include "train/models/loading.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

bool is_sweep_folder(const fs::path& path) { return fs::exists(path / ".tapeformer-sweep"); }

// Each is named by its folder.
Study trained_cells(const fs::path& sweep, std::vector<std::string>& left_out) {
  const Study all = read_study({sweep}).study;
  std::vector<RunRecord> runs;
  for (const Arm& arm : all.arms) {
    for (const RunRecord& run : arm.runs) {
      if (run.outcome() == RunOutcome::kStalled || run.outcome() > RunOutcome::kUnjudged) {
        left_out.push_back(fmt::format("{} ({})", valid_utf8(run.name), name_of(run.outcome())));
        continue;
      }
      runs.emplace_back(run).name = sweep / fs::path(run.name).filename();
    }
  }
  if (runs.empty())
    refuse("no cell of {} has trained. To measure one anyway, name its folder", sweep.string());
  return {all.axes, std::move(runs)};
}

// With their names, and nothing measured yet.
void add_groups(const Study& runs, LayerStudy& study) {
  for (const Arm& arm : runs.arms) {
    LayerStudy::Group& group = study.groups.emplace_back(LayerStudy::Group{runs.label(arm)});
    for (const RunRecord& run : arm.runs) group.models.push_back({run.name});
  }
}

LayerStudy group_models(const Paths& paths) {
  if (paths.empty()) refuse("there is no model to measure");
  LayerStudy study;
  const auto is_run = [](const fs::path& path) { return fs::exists(path / "metrics.jsonl"); };
  if (std::ranges::any_of(paths, is_sweep_folder)) {
    if (paths.size() > 1) refuse("give a sweep's folder alone, or else name the runs in it");
    add_groups(trained_cells(paths[0], study.left_out), study);
  } else if (paths.size() > 1 && std::ranges::all_of(paths, is_run)) {
    std::vector<RunRecord> runs;
    for (const fs::path& path : paths) runs.emplace_back(RunRecord::read(path)).name = path;
    add_groups(Study::of(std::move(runs)), study);
  } else {
    for (const fs::path& path : paths) study.groups.push_back({path, {{path}}});
    study.is_of_one_model = paths.size() == 1;
  }
  return study;
}

OrderedJson json_of(const LayerEffects& effects) {
  OrderedJson result = {{"loss", effects.loss},
                        {"examples", effects.examples},
                        {"all_examples", effects.all_examples}};
  for (const StackEffects& stack : effects.stacks) {
    for (size_t i = 0; i < stack.blocks.size(); ++i) {
      result["layers"].push_back({{"stack", stack.name},
                                  {"layer", i},
                                  {"angular_distance", stack.blocks[i].angular_distance},
                                  {"loss_skipped", stack.blocks[i].loss_skipped},
                                  {"loss_swapped", stack.blocks[i].loss_swapped}});
    }
    if (stack.maps.blocks.empty()) continue;
    result["maps"].push_back({{"stack", stack.name},
                              {"tokens", effects.map_tokens},
                              {"layers", stack.maps.blocks},
                              {"angular_distance", stack.maps.angular_distance},
                              {"skip_score", stack.maps.skip_score},
                              {"swap_score", stack.maps.swap_score}});
  }
  return result;
}

std::vector<std::vector<double>> by_block(const LayerStudy::Group& group,
                                          double BlockEffect::*measure, bool less_loss) {
  std::vector<std::vector<double>> values;
  for (const auto& [name, effects] : group.models) {
    size_t index = 0;
    for (const StackEffects& stack : effects.stacks) {
      for (const BlockEffect& block : stack.blocks) {
        if (index == values.size()) values.emplace_back();
        values[index++].push_back(block.*measure - (less_loss ? effects.loss : 0));
      }
    }
  }
  return values;
}

}  // namespace

double LayerStudy::Group::loss() const {
  double total = 0;
  for (const Member& model : models) total += model.effects.loss;
  return total / static_cast<double>(models.size());
}

std::vector<std::vector<double>> LayerStudy::Group::rise_in(double BlockEffect::*loss) const {
  return by_block(*this, loss, true);
}

std::vector<std::vector<double>> LayerStudy::Group::angular_distances() const {
  return by_block(*this, &BlockEffect::angular_distance, false);
}

LayerStudy study_layers(const Model& model, const LayerOptions& options) {
  return {{{"a model", {{"a model", measure_layers(model, options)}}}}, true};
}

LayerStudy study_layers(const Paths& paths, const std::vector<std::string>& overrides,
                        const LayerOptions& options) {
  LayerStudy study = group_models(paths);
  size_t count = 0, done = 0;
  for (const LayerStudy::Group& group : study.groups) count += group.models.size();
  for (LayerStudy::Group& group : study.groups) {
    LayerOptions own = options;
    for (auto& [name, effects] : group.models) {
      if (count > 1) note(fmt::format("[{}/{}] {}", ++done, count, name));
      effects = measure_layers(Model(open_for_answers(name, overrides)), own);
      own.map_tokens = 0;
    }
  }
  return study;
}

OrderedJson layers_json(const LayerStudy& study) {
  if (study.is_of_one_model) return json_of(study.groups[0].models[0].effects);
  OrderedJson result = {{"models", OrderedJson::array()}, {"left_out", study.left_out}};
  for (const LayerStudy::Group& group : study.groups) {
    for (const auto& [name, effects] : group.models) {
      OrderedJson entry = {{"model", valid_utf8(name)}, {"arm", valid_utf8(group.label)}};
      entry.update(json_of(effects));
      result["models"].push_back(entry);
    }
  }
  return result;
}

Table layers_table(const LayerStudy& study) {
  Table table = {{"arm", "block", "angular_distance", "loss_skipped", "loss_swapped"}};
  for (const LayerStudy::Group& group : study.groups) {
    const std::array columns = {group.angular_distances(),
                                by_block(group, &BlockEffect::loss_skipped, false),
                                by_block(group, &BlockEffect::loss_swapped, false)};
    const std::vector<StackEffects>& stacks = group.models[0].effects.stacks;
    size_t index = 0;
    for (const StackEffects& stack : stacks) {
      for (size_t block = 0; block < stack.blocks.size(); ++block, ++index) {
        std::vector<std::string>& row = table.emplace_back(1, group.label);
        row.push_back((stacks.size() > 1 ? stack.name + " " : "") + std::to_string(block));
        for (const auto& column : columns) {
          const Spread spread = spread_of(column[index]);
          row.push_back(fmt::format("{:.3f}", spread.mean));
          if (column[index].size() > 1) row.back() += fmt::format(" ± {:.3f}", spread.deviation);
        }
        if (block + 1 == stack.blocks.size()) row.back() = "none";
      }
    }
  }
  if (study.groups.size() > 1) return table;
  for (std::vector<std::string>& row : table) row.erase(row.begin());
  return table;
}

}  // namespace tapeformer
