#include "nn/block_registry.h"

#include <fmt/ranges.h>

#include <map>
#include <mutex>

#include "core/check.h"
#include "nn/speedrun.h"

namespace tapeformer {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, RegisteredBlock> blocks;
};

// Never destroyed: a block's maker may hold objects of an interpreter that has ended by then.
Registry& registry() {
  static Registry* const instance = new Registry;
  return *instance;
}

void add_block(const std::string& name, RegisteredBlock block) {
  declare_keys(KeyOwner::kBlock, name, block.traits.keys);
  declare_version(KeyOwner::kBlock, name, block.traits.version);
  const std::lock_guard lock(registry().mutex);
  std::swap(registry().blocks[name], block);  // the old one is destroyed after the lock is released
}

bool add_built_in_blocks() {
  static std::once_flag once;
  std::call_once(once, [] {
    add_block(ModelConfig().block, {make_block<Block>, {.cache = true, .first_only = true}});
    add_block("speedrun", {speedrun_block, speedrun_traits()});
  });
  return true;
}

// As the program starts, since a config may name their keys before any model is made.
[[maybe_unused]] const bool kBuiltInBlocksAreAdded = add_built_in_blocks();

}  // namespace

void register_block(const std::string& name, BlockMaker make, const BlockTraits& traits) {
  check(!name.empty() && name != ModelConfig().block && make,
        "register_block: needs a maker, and a name other than '{}'", name);
  add_built_in_blocks();
  add_block(name, {std::move(make), traits});
}

RegisteredBlock find_block(const std::string& name) {
  add_built_in_blocks();
  const std::lock_guard lock(registry().mutex);
  std::vector<std::string> known;
  for (const auto& [registered, block] : registry().blocks) {
    if (registered == name) return block;
    known.push_back(registered);
  }
  throw ConfigError(
      {"model.block"},
      fmt::format(
          "model.block is '{0}', but this program has no block of that name (it has: {1}). A "
          "model stores its block's name and no code, so use a program that registers '{0}'. In "
          "Python, import the module that has its @tapeformer.block, and then call the package's "
          "functions, such as tapeformer.load or tapeformer.layers. In C++, call register_block",
          name, fmt::join(known, ", ")));
}

}  // namespace tapeformer
