#include "train/data/source.h"

#include "train/io/json.h"

namespace tapeformer {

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
