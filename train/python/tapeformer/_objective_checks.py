"""Mistakes in an objective's class that would otherwise let a run train on something else, without a word."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from . import _core, nn
from ._core import Var

_LOSSES = ("loss", "token_loss")
_ATTRIBUTES = ("main_metric", "baseline_loss")


def own_members(cls: type, base: type) -> dict[str, object]:
    """What a class and its parents define, apart from `base`."""
    owners = [owner for owner in reversed(cls.__mro__) if owner not in base.__mro__]
    return {name: value for owner in owners for name, value in vars(owner).items()}


def _refuse_near_misses(objective: str, names: Collection[str], known: Collection[str]) -> None:
    for wanted in known:
        if wanted not in names and (near := difflib.get_close_matches(wanted, list(names), 1, 0.8)):
            raise _core.InputError(
                f"the objective '{objective}' has `{near[0]}`, which a run does not use. Did you mean `{wanted}`? "
                "If not, give it a name that is less like that one"
            )


def check_class(objective: str, members: Mapping[str, object]) -> None:
    """Refuses a misspelt name, and a class that changes nothing."""
    has_loss = any(name in members for name in _LOSSES)
    names = [name for name in members if name == "__init__" or not (name.startswith("__") and name.endswith("__"))]
    _refuse_near_misses(objective, names, ("__init__", "example", "columns", *_ATTRIBUTES))
    if has_loss:
        return
    _refuse_near_misses(objective, names, _LOSSES)
    for name, member in members.items():
        if callable(member) and ("loss" in name.lower() or name in ("forward", "__call__")):
            raise _core.InputError(
                f"the objective '{objective}' has `{name}`, which a run does not call. Name it `loss` or `token_loss`"
            )
    if not any(name in members for name in ("example", "columns", *_ATTRIBUTES)):
        raise _core.InputError(
            f"the objective '{objective}' overrides nothing, so it would train as its base does. "
            "Define `loss`, `token_loss` or `example`"
        )


def check_instance(objective: str, instance: object, members: Mapping[str, object], *, has_run: bool) -> None:
    """Refuses weights that the objective holds, since no optimizer has them, and a misspelt attribute."""
    held = {**members, **vars(instance)}
    if not has_run:
        _refuse_near_misses(objective, held, _ATTRIBUTES)
    for name in _weights_in(held, "self.", has_run, set()):
        raise _core.InputError(
            f"{name} of the objective '{objective}' has weights, which would never learn: only the run's model does. "
            "Put them in a block of your own, or keep a constant as an array or as x.detach()"
        )


def _weights_in(
    holder: dict[Any, Any] | list[Any] | tuple[Any, ...], prefix: str, has_run: bool, seen: set[int]
) -> Iterator[str]:
    if id(holder) in seen:
        return
    seen.add(id(holder))
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, Var):
            # A loss may keep what it has computed. Of those Vars, only a leaf has a gradient.
            if value.requires_grad and (not has_run or value.grad is not None):
                yield f"{prefix}{key}"
        elif isinstance(value, nn.Module):
            if value.variables() if value._root is not None else value._placed or value._has_weights():
                yield f"{prefix}{key}"
        elif isinstance(value, nn.Parameter):
            yield f"{prefix}{key}"
        elif isinstance(value, dict | list | tuple):
            yield from _weights_in(value, f"{prefix}{key}.", has_run, seen)
