#pragma once

// The command `layers`: the blocks of one model, or of several side by side.

#include "train/io/json.h"
#include "train/lab/layer_effects.h"
#include "train/lab/plot/page.h"

namespace tapeformer {

struct LayerStudy {
  struct Member {
    std::string name;
    LayerEffects effects;
  };
  // Models that differ only in their seed. Only the first has maps.
  struct Group {
    std::string label;
    std::vector<Member> models;

    double loss() const;
    // By block, through all the stacks, and then by model.
    std::vector<std::vector<double>> rise_in(double BlockEffect::*loss) const;
    std::vector<std::vector<double>> angular_distances() const;
  };

  std::vector<Group> groups;
  bool is_of_one_model = false;       // as opposed to several, or a sweep
  std::vector<std::string> left_out;  // a sweep's cells that did not train, each with its outcome
};

LayerStudy study_layers(const Model& model, const LayerOptions& options);
// Each path is what a command takes as MODEL, or one is a sweep's folder. `overrides` are as for
// open_model.
LayerStudy study_layers(const Paths& paths, const std::vector<std::string>& overrides,
                        const LayerOptions& options);

OrderedJson layers_json(const LayerStudy& study);
// A row for each block. With several models, it has the means of each group.
Table layers_table(const LayerStudy& study);
std::vector<std::string> layers_findings(const LayerStudy& study);
Page layers_page(const LayerStudy& study);

}  // namespace tapeformer
