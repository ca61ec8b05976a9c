#include "train/data/source.h"

#include <algorithm>

#include "train/io/json.h"

namespace tapeformer {

std::shared_ptr<Source> open_running_text(const Paths& paths, const Paths& files,
                                          const DataConfig& config) {
  const DataFiles known = identify(files, config);
  if (std::ranges::none_of(known, &DataFile::holds_ids)) return open_text(paths, known, config);
  if (const auto text = std::ranges::find_if_not(known, &DataFile::holds_ids);
      text != known.end()) {
    refuse(
        "{} is among .bin token files. Name those alone, as in data.path=train.bin "
        "data.validation_path=val.bin",
        text->path.string());
  }
  return open_token_files(paths, known, config);
}

void Source::visit_texts(const Tokenizer::VisitText& /*visit*/) const {
  refuse("data.tokenizer: word needs text, and this data has only ids");
}

int64_t Source::validation_start(const DataConfig& config) const {
  return static_cast<int64_t>((1 - config.validation_fraction) * static_cast<double>(stats_.units));
}

std::string Source::CorpusStats::json() const {
  return Json::array({units, bytes, fingerprint, alphabet, id_bound, counts.rows,
                      counts.rows_left_out, counts.empty_files})
      .dump();
}

Source::CorpusStats Source::CorpusStats::from_json(std::string_view json) {
  const Json fields = parse_json(json, "the token cache");
  for (const Json& value : fields.flatten()) {
    if (value.is_number_float())
      refuse("the token cache is damaged, so delete it: it has {} for a count", value.dump());
  }
  try {
    const ReadCounts counts{fields.at(5), fields.at(6), fields.at(7)};
    const std::string alphabet = fields.at(3);
    CorpusStats stats{fields.at(0), fields.at(1), fields.at(2)};
    stats.alphabet = alphabet;
    stats.id_bound = fields.at(4);
    stats.counts = counts;
    return stats;
  } catch (const Json::exception& error) {
    refuse("the token cache is damaged, so delete it: {}", error.what());
  }
}

}  // namespace tapeformer
