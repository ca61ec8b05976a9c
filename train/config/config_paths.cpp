#include "train/config/config_paths.h"

#include <algorithm>
#include <cstdlib>

#include "train/config/config_keys.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// Calls visit(the paths of `config`, those of `other`) for each key that takes paths.
template <typename Visit>
void for_path_keys(Config& config, Config& other, const Visit& visit) {
  visit(config.init_from, other.init_from);
  for (const auto key :
       {&DataConfig::path, &DataConfig::validation_path, &DataConfig::cache_folder})
    visit(config.data.*key, other.data.*key);
  Paths tokenizer = {config.data.tokenizer};
  visit(tokenizer, Paths{other.data.tokenizer});
  config.data.tokenizer = tokenizer[0];
  for (const auto& [own, others] : {std::pair(&config.model.keys, &other.model.keys),
                                    {&config.objective.keys, &other.objective.keys}}) {
    for (auto& [name, value] : *own) {
      auto* path = std::get_if<fs::path>(&value);
      const auto* same =
          others->contains(name) ? std::get_if<fs::path>(&others->at(name)) : nullptr;
      if (path == nullptr || same == nullptr) continue;
      Paths one = {*path};
      visit(one, Paths{*same});
      *path = one[0];
    }
  }
}

fs::path common_folder(const fs::path& a, const fs::path& b) {
  fs::path common;
  for (auto i = a.begin(), j = b.begin(); i != a.end() && j != b.end() && *i == *j; ++i, ++j)
    common /= *i;
  return common;
}

// "corpus" for both /a/corpus and /a/corpus/.
fs::path last_name(const fs::path& path) {
  return (path.has_filename() ? path : path.parent_path()).filename();
}

}  // namespace

void for_each_path(Config& config, const std::function<void(fs::path&)>& visit) {
  for_path_keys(config, config, [&](Paths& paths, const Paths& /*same*/) {
    for (fs::path& path : paths) {
      if (path.is_absolute()) visit(path);
    }
  });
}

fs::path folder_holding(const fs::path& file) {
  return fs::absolute(file).lexically_normal().parent_path();
}

std::string to_yaml_in(const fs::path& file, Config config) {
  const fs::path folder = folder_holding(file);
  const char* home = std::getenv("HOME");
  for_each_path(config, [&](fs::path& path) {
    const fs::path project = common_folder(path, folder);
    if (project == common_folder(project, home != nullptr && *home == '/' ? home : "/")) return;
    path = path.lexically_relative(folder);
    if (*path.begin() != "..")
      path = "." / path;  // a bare name could be read as a tokenizer's kind
  });
  return to_yaml(config);
}

void follow_moves(Config& stale, Config current) {
  for_path_keys(stale, current, [](Paths& old_paths, const Paths& paths) {
    std::error_code ignored;
    for (size_t i = 0; i < std::min(old_paths.size(), paths.size()); ++i) {
      if (old_paths[i].is_absolute() && last_name(old_paths[i]) == last_name(paths[i]) &&
          !fs::exists(old_paths[i], ignored) && fs::exists(paths[i], ignored))
        old_paths[i] = paths[i];
    }
  });
}

}  // namespace tapeformer
