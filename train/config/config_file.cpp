#include "train/config/config_file.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "core/check.h"
#include "core/platform.h"
#include "train/config/config_keys.h"
#include "train/config/own_key_table.h"
#include "train/io/files.h"
#include "train/io/text.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLongestExtendsChain = 32;
constexpr int kDeepestNesting = 6;

bool is_file(const fs::path& path) {
  std::error_code ignored;  // a name that the system refuses is no file either
  return fs::is_regular_file(path, ignored);
}

class Flattener {
 public:
  // `size` is that of the YAML. It bounds what aliases can multiply a small file into.
  Flattener(std::string name, fs::path folder, bool has_lines, size_t size)
      : name_(std::move(name)),
        folder_(std::move(folder)),
        has_lines_(has_lines),
        room_(static_cast<int64_t>(2 * size) + (256 << 10)) {}

  void add(const std::string& key, const YAML::Node& value, const std::string& origin, int depth) {
    if (const auto [first, fresh] = seen_.emplace(key, origin); !fresh) {
      refuse("{}: {} is set twice, first at {}. Keep one", origin, key, first->second);
    }
    spend(key.size(), origin, depth);
    const RawValue raw = read(value, origin, depth);
    if (value.IsMap() && value.size() > 0) return add_map(key + ".", value, depth);
    settings.push_back({key, raw, origin});
  }

  void add_map(const std::string& prefix, const YAML::Node& map, int depth) {
    add_entries(prefix, map, depth, {});
  }

  // Whether a merge key has taken entries from this mapping.
  bool has_merged(const YAML::Node& map) const {
    return map.IsMap() && merged_.contains(map.Mark().pos);
  }

  Settings settings;

 private:
  using Names = std::set<std::string>;

  std::string origin_of(const YAML::Node& key) const {
    return has_lines_ ? fmt::format("{}:{}", name_, key.Mark().line + 1) : name_;
  }

  // Adds those that are not `taken`, and returns all that then are. Under a merge key, as in
  // "<<: [*a, *b]", a mapping's own keys come first, then those of a, and then those of b.
  Names add_entries(const std::string& prefix, const YAML::Node& map, int depth,
                    const Names& taken) {
    Names names = taken;
    for (const auto& entry : map) {
      const std::string& name = entry.first.Scalar();
      spend(name.size(), origin_of(entry.first), depth);
      if (name == "<<" || taken.contains(name)) continue;
      add(prefix + name, entry.second, origin_of(entry.first), depth + 1);
      names.insert(name);
    }
    for (const auto& entry : map) {
      if (entry.first.Scalar() != "<<") continue;
      const YAML::Node& value = entry.second;
      for (size_t i = 0; i < (value.IsSequence() ? value.size() : 1); ++i) {
        const YAML::Node source = value.IsSequence() ? value[i] : value;
        const std::string origin = origin_of(entry.first);
        if (!source.IsMap())
          refuse("{}: the merge key << takes a mapping, or a list of them", origin);
        spend(names.size(), origin, depth);
        merged_.insert(source.Mark().pos);
        names = add_entries(prefix, source, depth + 1, names);
      }
    }
    return names;
  }

  void spend(size_t bytes, const std::string& origin, int depth) {
    if (depth > kDeepestNesting)
      refuse("{}: a config may nest {} levels deep", origin, kDeepestNesting);
    room_ -= static_cast<int64_t>(bytes) + 1;
    if (room_ < 0) refuse("{}: this config's aliases repeat too much. Write it with fewer", origin);
  }

  static std::string scalar_text(const YAML::Node& value, const std::string& origin) {
    if (value.Tag() != "tag:yaml.org,2002:binary") return value.Scalar();
    // yaml-cpp reads past its table for a byte outside ASCII.
    const bool is_ascii =
        std::ranges::all_of(value.Scalar(), [](unsigned char c) { return c < 128; });
    const auto bytes = YAML::DecodeBase64(is_ascii ? value.Scalar() : "");
    if (bytes.empty()) refuse("{}: a value tagged !!binary must be in base64", origin);
    return {bytes.begin(), bytes.end()};
  }

  RawValue read(const YAML::Node& value, const std::string& origin, int depth) {
    spend(value.Scalar().size(), origin, depth);
    RawValue raw{.is_list = value.IsSequence(), .folder = folder_};
    if (value.IsScalar()) raw.items.push_back(scalar_text(value, origin));
    for (size_t i = 0; raw.is_list && i < value.size(); ++i) {
      if (value[i].IsMap())
        refuse("{}: a list here holds values, and not 'key: value' pairs", origin);
      raw.elements.push_back(read(value[i], origin, depth + 1));
      if (value[i].IsScalar()) raw.items.push_back(scalar_text(value[i], origin));
    }
    return raw;
  }

  std::string name_;
  fs::path folder_;
  bool has_lines_;
  std::map<std::string, std::string> seen_;
  std::set<int> merged_;  // where each such mapping starts
  int64_t room_;
};

// Where a document starts with a stray comma, yaml-cpp reports an empty one without moving on, and
// so LoadAll never returns. This watches for that.
struct ProgressCheck : YAML::EventHandler {
  using Mark = const YAML::Mark&;
  using Text = const std::string&;
  using Style = YAML::EmitterStyle::value;

  void OnDocumentStart(Mark mark) override {
    if (mark.pos == std::exchange(last_start, mark.pos))
      throw YAML::Exception(mark, "a stray comma");
  }
  void OnDocumentEnd() override {}
  void OnNull(Mark, YAML::anchor_t) override {}
  void OnAlias(Mark, YAML::anchor_t) override {}
  void OnScalar(Mark, Text, YAML::anchor_t, Text) override {}
  void OnSequenceStart(Mark, Text, YAML::anchor_t, Style) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(Mark, Text, YAML::anchor_t, Style) override {}
  void OnMapEnd() override {}

  int last_start = -1;
};

std::vector<YAML::Node> load_documents(std::string yaml) {
  // YAML ends a line at a lone CR too, but yaml-cpp does not. Text with a NUL is UTF-16.
  const bool is_utf8 = yaml.find('\0') == std::string::npos;
  for (size_t i = 0; is_utf8 && i < yaml.size(); ++i) {
    if (yaml[i] == '\r' && yaml[i + 1] != '\n') yaml[i] = '\n';
  }
  std::istringstream stream(yaml);
  YAML::Parser parser(stream);
  for (ProgressCheck progress; parser.HandleNextDocument(progress);) {
  }
  return YAML::LoadAll(yaml);
}

// yaml-cpp's messages name its own state. These slips, of pasted text above all, are hard to see.
std::string advice_on(const std::string& yaml) {
  int number = 0;
  for (const std::string& line : split_lines(yaml)) {
    ++number;
    if (line.starts_with("```"))
      return fmt::format("Line {} is a Markdown code fence. Delete it", number);
    if (line.substr(0, line.find('#')).find("\u00A0") != std::string::npos)
      return fmt::format("Line {} has a no-break space (U+00A0). Type a plain space", number);
    if (const size_t start = line.find_first_not_of(" \t");
        start != std::string::npos && line.find('\t') < start)
      return fmt::format("Line {} is indented with a tab. Use spaces", number);
  }
  return "Check the quotes, brackets and indentation";
}

// A section such as "defaults: &defaults" is there only to be merged into others.
void drop_templates(const YAML::Node& document, Flattener& flattener) {
  Config unused;
  std::set<std::string> sections = {"set", "arms", "grid"};  // of a sweep
  for (const Key& key : keys_of(unused)) sections.insert(key.name.substr(0, key.name.find('.')));
  for (const auto& entry : document) {
    const std::string& name = entry.first.Scalar();
    if (!flattener.has_merged(entry.second) || sections.contains(name.substr(0, name.find('.'))))
      continue;
    std::erase_if(flattener.settings,
                  [&](const Setting& setting) { return setting.key.starts_with(name + "."); });
  }
}

// The value of a key that takes text, such as a path. It is what was typed, so that "book #2.txt"
// and "*.bias" need no quotes. Only null, a list in brackets and a text in quotes are YAML.
YAML::Node text_as_typed(const std::string& typed) {
  if (typed.empty() || typed == "null" || typed == "Null" || typed == "NULL" || typed == "~")
    return YAML::Load(typed);
  const bool is_list = typed.front() == '[' && typed.back() == ']';
  const bool is_quoted =
      (typed.front() == '"' || typed.front() == '\'') && typed.back() == typed.front();
  if (std::error_code ignored; !(is_list || is_quoted) || fs::exists(typed, ignored))
    return YAML::Node(typed);
  try {
    const std::vector<YAML::Node> documents = load_documents(typed);
    const auto is_map = [](const YAML::Node& item) { return item.IsMap(); };
    if (documents.size() == 1 && std::none_of(documents[0].begin(), documents[0].end(), is_map))
      return documents[0];
  } catch (const YAML::Exception&) {  // NOLINT(bugprone-empty-catch): then it is as typed
  }
  if (!is_list) return YAML::Node(typed);
  // Such as [*.bias, *.gain]: its items are what lies between the commas.
  YAML::Node list(YAML::NodeType::Sequence);
  std::istringstream items(typed.substr(1, typed.size() - 2));
  for (std::string item; std::getline(items >> std::ws, item, ',');) {
    item.erase(item.find_last_not_of(' ') + 1);
    const bool has_quotes = item.starts_with('"') || item.starts_with('\'');
    list.push_back(has_quotes ? text_as_typed(item) : YAML::Node(item));
  }
  return list;
}

bool takes_text(const std::string& name) {
  return std::ranges::any_of(all_keys(), [&](const Key& key) {
    return key.is_text && (name == key.name || name == "grid." + key.name);
  });
}

Settings read_chain(const fs::path& file, Paths chain) {
  Settings own =
      parse_settings(read_file(file, kLargestConfigFile), file.string(), file.parent_path());
  const auto extends = std::ranges::find(own, "extends", &Setting::key);
  if (extends == own.end()) return own;
  if (extends->value.items.size() != 1) refuse("{}: extends takes one path", extends->origin);
  const fs::path parent = find_config(extends->value.items[0], file.parent_path());
  if (!is_file(parent)) {
    refuse("{}: extends: there is no file {}", extends->origin, parent.string());
  }
  chain.push_back(fs::weakly_canonical(file));
  if (std::ranges::count(chain, fs::weakly_canonical(parent)) > 0) {
    refuse("{}: extends: {} closes a cycle of files that extend each other", extends->origin,
           parent.string());
  }
  if (chain.size() == kLongestExtendsChain) {
    refuse("{}: extends: a chain may be {} files long", extends->origin, kLongestExtendsChain);
  }
  Settings all = read_chain(parent, chain);
  own.erase(extends);
  all.insert(all.end(), own.begin(), own.end());
  return all;
}

// For a setting that names no key. A section whose lines are all commented out is no mistake.
void refuse_unless_empty_section(const Setting& setting, const Config& config) {
  std::vector<std::string> names;
  bool is_section = false;
  for (const Key& key : all_keys()) {
    names.push_back(key.name);
    is_section |= key.name.starts_with(setting.key + ".");
    if (setting.key.starts_with(key.name + ".")) {
      refuse("{}: {}: expected {}, but found a mapping", setting.origin, key.name, key.accepts);
    }
  }
  if (is_section && setting.value.is_null()) return;
  if (is_section) {
    refuse("{}: {} is a section. Put 'key: value' lines under it, indented", setting.origin,
           setting.key);
  }
  refuse("{}: unknown key '{}'.{} 'tapeformer keys' lists them all{}", setting.origin, setting.key,
         suggestion(setting.key, names), advice_on_missing_owner(setting.key, config));
}

}  // namespace

Settings parse_settings(const std::string& yaml, const std::string& name, const fs::path& folder) {
  std::vector<YAML::Node> documents;
  try {
    documents = load_documents(yaml);
  } catch (const YAML::Exception& error) {
    refuse("{}:{}: this is not valid YAML: {}. {}", name, error.mark.line + 1, error.msg,
           advice_on(yaml));
  }
  Flattener flattener(name, folder, true, yaml.size());
  bool found = false;
  for (const YAML::Node& document : documents) {
    if (document.IsNull()) continue;
    if (!document.IsMap() || std::exchange(found, true)) {
      refuse("{}:{}: a config is one YAML document of 'key: value' lines", name,
             document.Mark().line + 1);
    }
    flattener.add_map("", document, 0);
    drop_templates(document, flattener);
  }
  return flattener.settings;
}

Paths& config_folders() {
  static const fs::path prefix = platform::program_folder();
  static Paths folders = {prefix / "../share/tapeformer/configs",
                          prefix / "configs"};  // installed, or as built
  return folders;
}

fs::path find_config(const fs::path& name, const fs::path& folder) {
  fs::path given = (folder / name).lexically_normal();
  if (std::error_code ignored; fs::exists(given, ignored) && !fs::is_directory(given)) return given;
  for (const fs::path& shipped : config_folders()) {
    for (const char* extension : {"", ".yaml"}) {
      fs::path file = (shipped / name) += extension;
      if (name.is_relative() && is_file(file)) return fs::canonical(file);
    }
  }
  return given;
}

Settings read_settings(const fs::path& file) { return read_chain(find_config(file), {}); }

Settings parse_overrides(const std::vector<std::string>& arguments) {
  Settings all;
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    if (equals == std::string::npos) {
      refuse("command line: '{}' is not a setting. Write key.path=value", argument);
    }
    Flattener flattener("command line", {}, false, argument.size());
    const std::string key = argument.substr(0, equals), value = argument.substr(equals + 1);
    try {
      flattener.add(key, takes_text(key) ? text_as_typed(value) : YAML::Load(value), "command line",
                    1);
    } catch (const YAML::Exception& error) {
      refuse("command line: the value in '{}' is not valid YAML: {}", argument, error.msg);
    }
    all.insert(all.end(), flattener.settings.begin(), flattener.settings.end());
  }
  return all;
}

void apply_settings(const Settings& settings, Config& config) {
  const std::vector<Key> keys = built_in_keys_of(config);
  for (const Setting& setting : settings) {
    if (const auto key = std::ranges::find(keys, setting.key, &Key::name); key != keys.end()) {
      const Owners before = owners_in(config);
      apply_setting(setting, *key, config);
      drop_keys_of_replaced(before, config);
    } else if (!owners_of(setting.key).empty()) {
      config.own_settings.push_back(setting);
    } else {
      refuse_unless_empty_section(setting, config);
    }
  }
  bind_own_keys(config);
}

Config stored_config(const std::string& yaml, const std::string& name) {
  return stored_config(parse_settings(yaml, name, {}));
}

Config stored_config(const Settings& settings) {
  Config config;
  config.data.deduplicate = false;  // a run from before this key kept its duplicates
  const std::vector<Key> keys = built_in_keys_of(config);
  Settings built_in, own;
  for (const Setting& setting : settings) {
    const bool is_built_in = std::ranges::count(keys, setting.key, &Key::name) > 0;
    (is_built_in ? built_in : own).push_back(setting);
  }
  apply_settings(built_in, config);
  for (const Setting& setting : own) {
    if (!restore_own_key(setting, config)) refuse_unless_empty_section(setting, config);
  }
  config.validate();
  config.origins.clear();
  return config;
}

void apply_settings(const Settings& settings, Request& request) {
  apply_settings(settings, static_cast<Config&>(request));
  for (const Setting& setting : settings) {
    request.given.insert(setting.key);
    // A budget opens the sizes to choice, and null, as in a run's config.yaml, is no budget.
    if (setting.key == "train.minutes" && setting.value.is_null()) request.given.erase(setting.key);
  }
}

Request load_config(const fs::path& file, const std::vector<std::string>& overrides) {
  Request config;
  apply_settings(read_settings(file), config);
  apply_settings(parse_overrides(overrides), config);
  if (config.init_from.empty()) config.validate();  // else once its architecture is known
  return config;
}

}  // namespace tapeformer
