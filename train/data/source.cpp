#include "train/data/source.h"

#include <algorithm>

#include "train/io/json.h"

namespace tapeformer {

std::shared_ptr<Source> open_running_text(const Paths& paths, const Paths& files,
                                          const DataConfig& config) {
  const auto holds_ids = [](const std::filesystem::path& file) {
    return file.extension() == ".bin";
  };
  if (std::ranges::none_of(files, holds_ids)) return open_text(paths, files, config);
  if (const auto text = std::ranges::find_if_not(files, holds_ids); text != files.end()) {
    refuse(
        "{} is among .bin token files. Name those alone, as in data.path=train.bin "
        "data.validation_path=val.bin",
        text->string());
  }
  return open_token_files(paths, files, config);
}

std::string Source::Survey::json() const {
  return Json::array({units, bytes, fingerprint, alphabet, id_bound}).dump();
}

Source::Survey Source::Survey::from_json(std::string_view json) {
  const Json fields = parse_json(json, "the token cache");
  for (const Json& value : fields.flatten()) {
    if (value.is_number_float())
      refuse("the token cache is damaged, so delete it: it has {} for a count", value.dump());
  }
  try {
    return {fields.at(0), fields.at(1), fields.at(2), fields.at(3), fields.at(4)};
  } catch (const Json::exception& error) {
    refuse("the token cache is damaged, so delete it: {}", error.what());
  }
}

}  // namespace tapeformer
