#include "train/runs/preview.h"

#include "train/config/config_file.h"
#include "train/python/bindings.h"

namespace tapeformer::python {

void bind_preview(nb::module_& module) {
  module.def(
      "preview",
      [](const std::optional<std::filesystem::path>& file, nb::handle settings, int64_t rows,
         nb::handle display) {
        Request config;
        if (file) apply_settings(read_settings(*file), config);
        apply_settings(settings_of(settings), config);
        std::string json;
        PythonListener(display).run([&] { json = preview_run(config, rows).dump(); });
        return json;
      },
      "file"_a.none(), "settings"_a, "rows"_a, "display"_a);
}

}  // namespace tapeformer::python
