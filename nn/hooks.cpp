#include "nn/hooks.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/check.h"

namespace tapeformer {
namespace {

bool can_be_replaced(const Site& site) { return site.role < Site::kPattern; }

// `replacement`, tied to `original` with a gradient of zero. Otherwise a hook that returns a
// constant would leave the parameters before it with no gradient at all.
Var in_place_of(const Var& original, const Var& replacement) {
  return apply_op({"hook", {replacement, original}}, replacement.value(), [](const Gradients& g) {
    g.add(0, g.output());
    if (g.wanted(1)) g.add(1, Tensor::zeros(g.output().shape()));
  });
}

}  // namespace

std::string Site::name() const {
  constexpr std::array kRoles = {"input",   "output",  "heads",         "neurons",
                                 "pattern", "entropy", "largest_score", "residual",
                                 "update",  "routing", "logits"};
  return fmt::format("{}.{}", module, kRoles.at(role));
}

Hooks& Hooks::read(std::string sites, Reader reader) {
  check(!sites.empty() && reader, "a hook needs a site's name and a function");
  hooks_.push_back({.sites = std::move(sites), .reader = std::move(reader)});
  return *this;
}

Hooks& Hooks::read(Site::Role role, Reader reader) {
  check(static_cast<bool>(reader), "a hook needs a function");
  hooks_.push_back({.role = role, .reader = std::move(reader), .met = true});
  return *this;
}

Hooks& Hooks::edit(std::string sites, Editor editor) {
  check(!sites.empty() && editor, "a hook needs a site's name and a function");
  hooks_.push_back({.sites = std::move(sites), .editor = std::move(editor)});
  return *this;
}

bool Hooks::applies(const Hook& hook, const Site& site, bool replaying) {
  if (replaying && !(hook.editor && can_be_replaced(site))) return false;
  if (hook.sites.empty()) return hook.role == site.role;
  return fnmatch(hook.sites.c_str(), site.name().c_str(), 0) == 0;
}

bool Hooks::wanted(const Site& site, bool replaying) const {
  return std::ranges::any_of(hooks_,
                             [&](const Hook& hook) { return applies(hook, site, replaying); });
}

Var Hooks::visit(const Site& site, const Var& x, bool replaying) const {
  const Var original = cast(x, DType::kF32);
  Var replacement;
  for (const Hook& hook : hooks_) {
    if (!applies(hook, site, replaying)) continue;
    hook.met = true;
    const Var current = replacement ? replacement : original;
    if (hook.reader) hook.reader(site, Var(current.value()));
    const Var result = hook.editor ? hook.editor(site, current) : Var();
    if (!result) continue;
    if (!can_be_replaced(site)) refuse("the site {} can be read, but not replaced", site.name());
    if (result.shape() != x.shape()) {
      refuse("the hook at {} returned the shape {}, in place of {}", site.name(), result.shape(),
             x.shape());
    }
    replacement = cast(result, DType::kF32);
  }
  return replacement ? cast(in_place_of(original, replacement), x.value().dtype()) : Var();
}

void Hooks::check_all_met() const {
  for (const Hook& hook : hooks_) {
    // The head runs after this check.
    if (hook.met || applies(hook, {Site::kLogits, "head"}, false)) continue;
    refuse(
        "this model has no site {}. A site is a stack, a block counted from 0, and a place in it, "
        "as in decoder.blocks.0.attention.heads. The places are input, output, attention.pattern, "
        "attention.heads, attention.output, ffn.neurons and ffn.output",
        hook.sites);
  }
}

}  // namespace tapeformer
