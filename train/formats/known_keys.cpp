#include "train/formats/known_keys.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>

#include "train/io/progress.h"

namespace tapeformer {

bool matches_any(const NamePatterns& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return pattern == name || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

void refuse_unknown(const std::string& file, std::string_view kind, std::vector<std::string> names,
                    const NamePatterns& vouched) {
  std::erase_if(names, [&](const std::string& name) { return matches_any(vouched, name); });
  if (names.empty()) return;
  if (names.size() == 1) {
    refuse(
        "{}: the {} {} is not known, and might change the model's answers. If it is harmless, add "
        "it to the setting init_ignore, as in init_ignore={}",
        file, kind, names[0], names[0]);
  }
  constexpr size_t kMostListed = 20;
  refuse(
      "{}: the {}s {} are not known, and might change the model's answers. If they are harmless, "
      "list them in the setting init_ignore, where * stands for any text",
      file, kind,
      names.size() <= kMostListed ? fmt::to_string(fmt::join(names, ", ")) : first_few(names));
}

KnownKeys::KnownKeys(Json object, std::string file, NamePatterns vouched)
    : object_(std::move(object)), file_(std::move(file)), vouched_(std::move(vouched)) {
  if (object_.is_null()) object_ = Json::object();
  if (!object_.is_object()) refuse("{}: this is not a JSON object", file_);
}

const Json& KnownKeys::use(const std::string& key) {
  known_.insert(key);
  return member(object_, key);
}

void KnownKeys::optional(const std::string& key) {
  (std::ranges::count(vouched_, key) > 0 ? waived_ : known_).insert(key);
}

void KnownKeys::harmless(const NamePatterns& keys) {
  for (const auto& entry : object_.items()) {
    if (matches_any(keys, entry.key())) known_.insert(entry.key());
  }
}

void KnownKeys::only(const std::string& key, const std::vector<Json>& values,
                     std::string_view remedy) {
  const Json& value = use(key);
  if (value.is_null() || std::ranges::count(values, value) > 0) return;
  std::string choices;
  for (const Json& each : values) choices += (choices.empty() ? ", only " : " or ") + each.dump();
  waive_or_refuse(key, choices, remedy);
}

void KnownKeys::unsupported(const std::string& key, std::string_view remedy) {
  waive_or_refuse(key, "", remedy);
}

void KnownKeys::waive_or_refuse(const std::string& key, std::string_view choices,
                                std::string_view remedy) {
  if (!matches_any(vouched_, key)) {
    refuse("{}: {}: {} is not supported{}{}{}", file_, key, use(key).dump(), choices,
           remedy.empty() ? "" : ". ", remedy);
  }
  waived_.insert(key);
}

Json KnownKeys::refuse_others() const {
  Json kept = Json::object();
  std::vector<std::string> unknown;
  for (const auto& entry : object_.items()) {
    if (waived_.contains(entry.key())) continue;
    if (entry.value().is_null() || known_.contains(entry.key())) {
      kept[entry.key()] = entry.value();
    } else {
      unknown.push_back(entry.key());
    }
  }
  refuse_unknown(file_, "key", unknown, vouched_);
  return kept;
}

}  // namespace tapeformer
