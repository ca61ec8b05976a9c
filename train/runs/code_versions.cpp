#include "train/runs/code_versions.h"

#include "core/check.h"
#include "train/config/own_key_table.h"
#include "train/io/files.h"
#include "train/io/json.h"
#include "train/tasks/rewards.h"

namespace tapeformer {
namespace {

// Such as {"block": {"mla": "3f9a..."}}.
Json code_versions(const Config& config) {
  Json versions = Json::object();
  for (const auto& [owner, name] : owners_in(config)) {
    if (const std::string version = declared_version(owner, name); !version.empty())
      versions[owner == KeyOwner::kBlock ? "block" : "objective"][name] = version;
  }
  const auto key = config.objective.keys.find("reward");
  if (key == config.objective.keys.end()) return versions;
  if (const auto* name = std::get_if<std::string>(&key->second)) {
    if (const std::string version = find_reward(*name).value_or(Reward()).version; !version.empty())
      versions["reward"][*name] = version;
  }
  return versions;
}

Json recorded_versions(const std::filesystem::path& folder) {
  return Json::parse(start_of_file(folder / "code.json", 1 << 16), nullptr, false);
}

}  // namespace

void record_code_versions(const Config& config, const std::filesystem::path& folder) {
  const Json versions = code_versions(config);
  if (versions.empty()) return;
  const Json before = recorded_versions(folder);
  check_replaceable(
      folder / "code.json",
      before.contains("block") || before.contains("objective") || before.contains("reward"),
      "a run's record of its code");
  write_file(folder / "code.json", versions.dump() + "\n");
}

void check_same_code(const Config& config, const std::filesystem::path& folder) {
  if (start_of_file(folder / "metrics.jsonl", 1).empty()) return;
  const Json before = recorded_versions(folder), now = code_versions(config);
  for (const auto& [kind, versions] : now.items()) {
    const std::string& name = versions.begin().key();
    const Json& recorded = member(member(before, kind.c_str()), name.c_str());
    if (recorded.is_null() || recorded == versions.front()) continue;
    refuse(
        "the code of the {} '{}' has changed since {} was run. Restore it, or choose another "
        "--out, "
        "with init_from to keep the weights. If the change alters no result, delete {}",
        kind, name, folder.string(), (folder / "code.json").string());
  }
}

}  // namespace tapeformer
