#include "train/runs/info.h"

#include "train/config/config_file.h"
#include "train/models/loading.h"
#include "train/models/model.h"
#include "train/python/bindings.h"

namespace tapeformer::python {

// Each gives JSON.
void bind_info(nb::module_& module) {
  using Path = std::filesystem::path;
  module.def("is_model", &is_model, "path"_a);
  module.def(
      "model_info",
      [](const std::variant<const Model*, Path>& model, const std::vector<std::string>& overrides,
         bool by_parameter, nb::handle display) {
        std::string json;
        PythonListener(display).run([&] {
          const auto* loaded = std::get_if<const Model*>(&model);
          const StoredModel stored = loaded != nullptr
                                         ? (*loaded)->stored()
                                         : open_model(std::get<Path>(model), overrides);
          json = model_info(stored, by_parameter).dump();
        });
        return json;
      },
      "model"_a, "overrides"_a, "by_parameter"_a, "display"_a);
  module.def(
      "config_info",
      [](const std::optional<Path>& file, nb::handle settings, bool by_parameter,
         nb::handle display) {
        Request config;
        if (file) apply_settings(read_settings(*file), config);
        apply_settings(settings_of(settings), config);
        std::string json;
        PythonListener(display).run([&] { json = config_info(config, by_parameter).dump(); });
        return json;
      },
      "file"_a.none(), "settings"_a, "by_parameter"_a, "display"_a);
}

}  // namespace tapeformer::python
