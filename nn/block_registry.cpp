#include "nn/block_registry.h"

#include <fmt/ranges.h>

#include <map>
#include <mutex>

#include "core/check.h"

namespace tapeformer {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, BlockMaker> blocks = {
      {ModelConfig().block, [](const auto&... arguments) { return Block(arguments...); }}};
};

// Never destroyed: a block's maker may hold objects of an interpreter that has ended by then.
Registry& registry() {
  static Registry* const instance = new Registry;
  return *instance;
}

}  // namespace

void register_block(const std::string& name, BlockMaker make) {
  check(!name.empty() && name != ModelConfig().block && make,
        "register_block: needs a maker, and a name other than '{}'", name);
  const std::lock_guard lock(registry().mutex);
  registry().blocks[name].swap(make);
}

BlockMaker find_block(const std::string& name) {
  const std::lock_guard lock(registry().mutex);
  std::vector<std::string> known;
  for (const auto& [registered, make] : registry().blocks) {
    if (registered == name) return make;
    known.push_back(registered);
  }
  throw ConfigError(
      {"model.block"},
      fmt::format(
          "model.block is '{0}', but this program has no block of that name (it has: {1}). A "
          "model stores its block's name and no code, so use a program that registers "
          "'{0}' with register_block",
          name, fmt::join(known, ", ")));
}

}  // namespace tapeformer
