#include "autograd/ops/added_loss.h"
#include "nn/sublayers.h"

namespace tapeformer {

void Pass::add_summed_loss(const std::string& name, const Var& loss) const {
  if (auxiliary == nullptr) return;
  add_weighted_loss(loss, auxiliary->row_weight);
  if (!replaying) auxiliary->totals[name] += double{auxiliary->row_weight} * loss.value().item();
}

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
