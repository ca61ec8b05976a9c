"""Rewards written in Python. They are called as TRL calls them."""

from __future__ import annotations

import functools
import inspect
import math
import re
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from . import _core, _registry
from ._cells import Cells, row_of

RewardFunction: TypeAlias = Callable[..., Iterable[float | None]]
# One function, or several whose scores are added. A pair gives a function its weight.
Rewards: TypeAlias = RewardFunction | Sequence[RewardFunction | tuple[RewardFunction, float]]
_Weighted: TypeAlias = tuple[tuple[RewardFunction, float], ...]

_BUILT_IN = ("exact", "number", "pattern")
_latest: dict[str, _Weighted] = {}


def _name_of(function: RewardFunction) -> str:
    """As a config and a log can hold it."""
    while isinstance(function, functools.partial):
        function = function.func
    name = re.sub(r"[^a-z0-9]+", "_", getattr(function, "__name__", type(function).__name__).lower()).strip("_")
    return name if name[:1].isalpha() and name not in (*_BUILT_IN, "null", "std") else f"own_{name}"


def _scores(function: RewardFunction, arguments: dict[str, Any]) -> list[float]:
    """With NaN where it does not apply. A function without **kwargs gets only what it names."""
    name, count = _name_of(function), len(arguments["completions"])
    parameters = inspect.signature(function).parameters.values()
    for each in parameters:
        is_needed = each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        if is_needed and each.name not in arguments:
            raise _core.InputError(
                f"the reward '{name}' takes `{each.name}`, which is no column of the data. It is called by keyword, "
                f"and can take: {', '.join(arguments)}"
            )
    if not any(each.kind == each.VAR_KEYWORD for each in parameters):
        arguments = {each.name: arguments[each.name] for each in parameters if each.name in arguments}
    result = function(**{key: list(value) if isinstance(value, list) else value for key, value in arguments.items()})
    rule = f"the reward '{name}' must return a list with a number, or None, for each of the {count} completions"
    try:
        if isinstance(result, str | dict):
            raise TypeError
        scores = [None if score is None else float(score) for score in result]
    except (TypeError, ValueError) as error:
        raise _core.InputError(f"{rule}. It gave {result!r:.80}") from error
    if len(scores) != count:
        raise _core.InputError(f"{rule}. It gave {len(scores)}")
    for score in scores:
        if score is not None and not math.isfinite(score):
            raise _core.InputError(
                f"the reward '{name}' gave {score}, and a reward cannot be NaN or infinite. "
                "Return a number, or None for an answer to which it does not apply"
            )
    return [math.nan if score is None else score for score in scores]


def _call(
    functions: _Weighted,
    answers: list[tuple[Cells, str, list[int]]],
    roles: dict[str, list[str]],
    step: int,
    steps: int,
) -> tuple[list[float], dict[str, tuple[float, float]]]:
    """The reward of each answer and, if it has several parts, the sum and the count of each part."""
    rows = [row_of(cells) for cells, _, _ in answers]
    columns = {role: [row.get(role) for row in rows] for role in {*roles, *(role for row in rows for role in row)}}
    # A column that fills a role, as "question" does the prompt's, also goes by its own name.
    arguments: dict[str, Any] = {names[0]: columns[role] for role, names in roles.items() if len(names) == 1} | columns
    arguments["prompts"] = arguments.pop("prompt")
    arguments["completions"] = [
        [{"role": "assistant", "content": text}] if isinstance(prompt, list) else text
        for prompt, (_, text, _) in zip(arguments["prompts"], answers, strict=True)
    ]
    arguments["completion_ids"] = [ids for _, _, ids in answers]
    arguments["trainer_state"] = types.SimpleNamespace(global_step=max(0, step - 1), max_steps=steps)
    arguments = dict(sorted(arguments.items()))

    terms: list[list[float]] = [[] for _ in answers]
    parts: dict[str, tuple[float, float]] = {}
    for index, (function, weight) in enumerate(functions):
        applying = [(i, score) for i, score in enumerate(_scores(function, arguments)) if not math.isnan(score)]
        for i, score in applying:
            terms[i].append(weight * score)
        name = f"reward_{_name_of(function)}"
        parts[f"{name}_{index + 1}" if name in parts else name] = sum(score for _, score in applying), len(applying)
    parts = {name: part for name, part in parts.items() if part[1] > 0}
    return [sum(own) if own else math.nan for own in terms], parts if len(functions) > 1 else {}


def _register(name: str, functions: _Weighted) -> None:
    declare = functools.partial(_core.register_reward, name, functools.partial(_call, functions))
    if _latest.get(name) != functions:  # the same functions keep their digest, whatever they have logged since
        _registry.register("reward", name, functions, functools.partial(_register, name, functions), declare)
    _latest[name] = functions


def register_rewards(given: Rewards) -> str:
    """Returns the name by which objective.reward chooses them."""
    listed = given if isinstance(given, list | tuple) else [given]
    pairs: list[Any] = [each if isinstance(each, tuple) else (each, 1.0) for each in listed]
    if not pairs or not all(len(pair) == 2 and callable(pair[0]) for pair in pairs):
        raise TypeError("a reward is a function, or a list of functions or of (function, weight) pairs")
    if any(inspect.iscoroutinefunction(function) for function, _ in pairs):
        raise TypeError("a reward cannot be async. Call asyncio.run in a plain function")
    for function, weight in pairs:
        if not math.isfinite(float(weight)):
            raise _core.InputError(f"the weight of the reward '{_name_of(function)}' cannot be NaN or infinite")
    name = "+".join(_name_of(function) for function, _ in pairs)
    _register(name, tuple((function, float(weight)) for function, weight in pairs))
    return name


_Function = TypeVar("_Function", bound=RewardFunction)


def reward(function: _Function) -> _Function:
    """Lets the setting {"objective.reward": its name} choose a function, in this process and its sweeps.

        @tapeformer.reward
        def brief(completions, **kwargs):
            return [-len(text) / 100 for text in completions]

    It is called by keyword, with a list in each of `prompts`, `completions`, `completion_ids` and the data's other
    columns, and with `trainer_state`. A completion is a text, or a list of one message if its prompt is messages. It
    returns a number for each, or None where it does not apply. `train(..., reward=f)` does the same for one run.
    """
    if getattr(function, "__name__", "") in _BUILT_IN:
        raise _core.InputError(f"the reward '{function.__name__}' is built in. Give yours another name")
    register_rewards(function)
    return function
