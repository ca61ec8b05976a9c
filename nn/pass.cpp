#include "nn/sublayers.h"

namespace tapeformer {

Site Pass::site(const Module& at, Site::Role role) const {
  const std::string_view name = at.name();
  const bool within = layer >= 0 && name.size() > block.size();
  return {role, name, stack, layer, within ? name.substr(block.size() + 1) : "", mask.key_lengths};
}

bool Pass::is_hooked(const Module& at, Site::Role role) const {
  return hooks != nullptr && hooks->wanted(site(at, role), replaying);
}

Var Pass::replacement(const Module& at, Site::Role role, const Var& x) const {
  return is_hooked(at, role) ? hooks->visit(site(at, role), x, replaying) : Var();
}

Var Pass::hook(const Module& at, Site::Role role, const Var& x) const {
  const Var replaced = replacement(at, role, x);
  return replaced ? replaced : x;
}

}  // namespace tapeformer
