#include "train/cli/command.h"
#include "train/lab/layer_study.h"

namespace tapeformer::cli {
namespace {

struct Layers {
  Positionals model;
  std::optional<std::string> data, target, out, figures;
  LayerOptions options;
  bool json = false;

  Command describe() {
    std::vector<Option> all = model.as_model(
        {{"--data", &data, "Score this file, in place of the run's validation split"},
         {"--target", &target, "For pairs: the file aligned with --data"},
         {"--tokens", &options.tokens, "Score a sample of about this many", false, 1},
         {"--out", &out, "Also write the plots and the maps to this HTML file"},
         {"--figures", &figures, "Also write the main figures to this folder, as SVG"},
         {"--map-tokens", &options.map_tokens, "The sample for the maps; 0 leaves them out"},
         {"--map-blocks", &options.map_blocks, "The most blocks of a stack in a map", false, 2},
         {"--json", &json, "Print JSON"}});
    all[0].help = "A run folder, a checkpoint, a Hugging Face folder or a sweep's folder";
    all[1].help = "More models to compare, and overrides as for eval";
    return {"layers", "Measure what each block does, and what skipping or swapping it costs",
            "runs/shakespeare-1 --out layers.html", all};
  }

  int run() const {
    if (target && !data) refuse("--target goes with --data");
    if (out) Page::check_replaceable(*out);
    LayerOptions wanted = options;
    if (!out && !figures) wanted.map_tokens = 0;
    for (const auto& file : {data, target}) {
      if (file) wanted.files.emplace_back(*file);
    }
    Paths models = {model.path};
    Strings overrides;
    for (const std::string& word : model.overrides) {
      const bool is_setting = word.find('=') != std::string::npos && !std::filesystem::exists(word);
      is_setting ? overrides.push_back(word) : models.push_back(word);
    }

    const LayerStudy study = study_layers(models, overrides, wanted);
    std::string text = format_text_table(layers_table(study)) + "\n";
    for (const std::string& sentence : layers_findings(study)) text += sentence + "\n";
    print_unless_closed(json ? format_result(layers_json(study), true) : text);
    if (out) layers_page(study).save(*out);
    if (figures) layers_page(study).save_figures(*figures, "--figures");
    return 0;
  }
};

}  // namespace

Command layers_command() { return make_command<Layers>(); }

}  // namespace tapeformer::cli
