#include "train/config/config_file.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <sstream>

#include "core/check.h"
#include "train/config/config_keys.h"
#include "train/io/files.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLargestFile = 1 << 20;
constexpr size_t kLongestExtendsChain = 32;
// These two bound what aliases can multiply a small file into.
constexpr int kDeepestNesting = 6;
constexpr size_t kMostValues = 10'000;

bool is_file(const fs::path& path) {
  std::error_code ignored;  // a name that the system refuses is no file either
  return fs::is_regular_file(path, ignored);
}

class Flattener {
 public:
  Flattener(std::string name, fs::path folder, bool has_lines)
      : name_(std::move(name)), folder_(std::move(folder)), has_lines_(has_lines) {}

  void add(const std::string& key, const YAML::Node& value, const std::string& origin, int depth) {
    if (const auto [first, fresh] = seen_.emplace(key, origin); !fresh) {
      refuse("{}: {} is set twice, first at {}. Keep one", origin, key, first->second);
    }
    const RawValue raw = read(value, origin, depth);
    if (value.IsMap() && value.size() > 0) return add_map(key + ".", value, depth);
    settings.push_back({key, raw, origin});
  }

  void add_map(const std::string& prefix, const YAML::Node& map, int depth) {
    for (const auto& entry : map) {
      const std::string origin =
          has_lines_ ? fmt::format("{}:{}", name_, entry.first.Mark().line + 1) : name_;
      add(prefix + entry.first.Scalar(), entry.second, origin, depth + 1);
    }
  }

  Settings settings;

 private:
  RawValue read(const YAML::Node& value, const std::string& origin, int depth) {
    if (depth > kDeepestNesting || ++values_ > kMostValues) {
      refuse("{}: a config may nest {} levels deep and hold {} values", origin, kDeepestNesting,
             kMostValues);
    }
    RawValue raw{.is_list = value.IsSequence(), .folder = folder_};
    if (value.IsScalar()) raw.items.push_back(value.Scalar());
    for (size_t i = 0; raw.is_list && i < value.size(); ++i) {
      if (value[i].IsMap())
        refuse("{}: a list here holds values, and not 'key: value' pairs", origin);
      raw.elements.push_back(read(value[i], origin, depth + 1));
      if (value[i].IsScalar()) raw.items.push_back(value[i].Scalar());
    }
    return raw;
  }

  std::string name_;
  fs::path folder_;
  bool has_lines_;
  std::map<std::string, std::string> seen_;
  size_t values_ = 0;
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

std::vector<YAML::Node> load_documents(const std::string& yaml) {
  std::istringstream stream(yaml);
  YAML::Parser parser(stream);
  for (ProgressCheck progress; parser.HandleNextDocument(progress);) {
  }
  return YAML::LoadAll(yaml);
}

Settings read_chain(const fs::path& file, Paths chain) {
  Settings own = parse_settings(read_file(file, kLargestFile), file.string(), file.parent_path());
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

}  // namespace

Settings parse_settings(const std::string& yaml, const std::string& name, const fs::path& folder) {
  std::vector<YAML::Node> documents;
  try {
    documents = load_documents(yaml);
  } catch (const YAML::Exception& error) {
    refuse(
        "{}:{}: this is not valid YAML: {}. Check the quotes, brackets and indentation (spaces, "
        "not tabs)",
        name, error.mark.line + 1, error.msg);
  }
  Flattener flattener(name, folder, true);
  bool found = false;
  for (const YAML::Node& document : documents) {
    if (document.IsNull()) continue;
    if (!document.IsMap() || std::exchange(found, true)) {
      refuse("{}:{}: a config is one YAML document of 'key: value' lines", name,
             document.Mark().line + 1);
    }
    flattener.add_map("", document, 0);
  }
  return flattener.settings;
}

Paths& config_folders() {
  static const fs::path prefix = fs::read_symlink("/proc/self/exe").parent_path();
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
    Flattener flattener("command line", {}, false);
    try {
      flattener.add(argument.substr(0, equals), YAML::Load(argument.substr(equals + 1)),
                    "command line", 1);
    } catch (const YAML::Exception& error) {
      refuse("command line: the value in '{}' is not valid YAML: {}", argument, error.msg);
    }
    all.insert(all.end(), flattener.settings.begin(), flattener.settings.end());
  }
  return all;
}

void apply_settings(const Settings& settings, Config& config) {
  const std::vector<Key> keys = keys_of(config);
  for (const Setting& setting : settings) {
    if (const auto key = std::ranges::find(keys, setting.key, &Key::name); key != keys.end()) {
      try {
        if (setting.value.elements.size() > setting.value.items.size())
          refuse("a list here holds plain values only");
        key->read(setting.value);
      } catch (const InputError& error) {
        refuse("{}: {}: {}", setting.origin, setting.key, error.what());
      }
      config.origins[setting.key] = setting.origin;
      continue;
    }
    std::vector<std::string> names;
    bool is_section = false;
    for (const Key& key : keys) {
      names.push_back(key.name);
      is_section |= key.name.starts_with(setting.key + ".");
      if (setting.key.starts_with(key.name + ".")) {
        refuse("{}: {}: expected {}, but found a mapping", setting.origin, key.name, key.accepts);
      }
    }
    if (is_section && setting.value.is_null()) continue;  // all its lines are commented out
    if (is_section) {
      refuse("{}: {} is a section. Put 'key: value' lines under it, indented", setting.origin,
             setting.key);
    }
    refuse("{}: unknown key '{}'.{} 'tapeformer keys' lists them all", setting.origin, setting.key,
           suggestion(setting.key, names));
  }
}

Config load_config(const fs::path& file, const std::vector<std::string>& overrides) {
  Config config;
  apply_settings(read_settings(file), config);
  apply_settings(parse_overrides(overrides), config);
  if (config.init_from.empty()) config.validate();  // else once its architecture is known
  return config;
}

}  // namespace tapeformer
