"""Layers, and the Module that holds them.

A module's layers and parameters are its attributes, or lie in lists or dicts that are. They are named after those:
`self.up = Linear(64, 256)` has the parameters "up.weight" and "up.bias".
"""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from . import _core, ops
from ._core import Var
from ._settings import flattened, parsed
from ._weights import Weights

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = ["Attention", "Config", "Dropout", "Embedding", "FeedForward", "Linear", "Module", "Norm", "Parameter"]

_seeds = itertools.count(1)
_running: contextvars.ContextVar[Module | None] = contextvars.ContextVar("the module in its forward", default=None)
_Self = TypeVar("_Self", bound="Module")


class Config:
    """A model's settings, as attributes: `width`, `heads`, `ffn_width`, `dropout` and the other keys under `model`.

    A block is given one, which also has its `layer`, counted from 0; `cross_attention`, if it has an encoder to read;
    and `output_gain`, which scales the initial weights of the matrices that write to the stream.

    Config(width=64, heads=4) is a new one, and Config(other, ffn_width=128) a changed copy.
    """

    def __init__(self, base: Config | _core.LayerConfig | None = None, /, **settings: Any) -> None:
        own = base._config if isinstance(base, Config) else base
        self._config: _core.LayerConfig = _core.LayerConfig(flattened(settings, "model."), own)

    @cached_property
    def _values(self) -> dict[str, Any]:
        return parsed(self._config.yaml())

    def __getattr__(self, name: str) -> Any:
        if name in ("layer", "cross_attention", "output_gain"):
            return getattr(self._config, name)
        if name.startswith("_") or "model." + name not in self._values:
            raise AttributeError(f"a config has no key model.{name}")
        return self._values["model." + name]


class Parameter:
    """Weights of a module's own, which start as `value`, or else as normal draws with the deviation `std`.

    Once the module has its weights, the attribute that held this holds their Var. The group is "matrix",
    "embedding", "head" or "vector", which decides the learning rate and the weight decay. By default a parameter
    with two axes is a matrix, and any other a vector.
    """

    def __init__(
        self, shape: int | Sequence[int], *, value: float | None = None, std: float = 0.02, group: str | None = None
    ) -> None:
        self._shape = [shape] if isinstance(shape, int) else list(shape) or [1]
        self._group = group or ("matrix" if len(self._shape) == 2 else "vector")
        self._drawn, self._scale = (True, std) if value is None else (False, value)

    def _declare(self, parent: _core.Scope, name: str) -> _core.Parameter:
        return parent.parameter(name, self._shape, self._group, self._drawn, self._scale)


class Module(Weights):
    """A part of a network. A subclass makes its layers in `__init__`, and defines `forward`.

    The outermost module draws all the weights when it is first used, or when `initialize` is called.
    """

    _root: _core.Parameters | None = None
    _placed = False
    _waiting: Sequence[tuple[Any, Any, _core.Parameter]] = ()  # the places that are to hold each parameter's Var

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if not self._placed:
            self.initialize()
        if self._waiting:
            self._fetch_variables()
        outer = _running.set(self)
        try:
            return self.forward(*inputs, **options)
        finally:
            _running.reset(outer)

    def initialize(self: _Self, seed: int | None = None) -> _Self:
        """Draws the weights, from the seed and their names. By default, each network of a process has the next seed."""
        if not self._placed:
            if (outer := _running.get()) is not None and self._has_weights():
                raise _core.Error(
                    f"the forward method of {type(outer).__name__} uses a {type(self).__name__} that is not one of its "
                    "layers, so its weights would be neither trained nor saved. Make it in __init__, as an attribute "
                    "or in a list or dict that is one"
                )
            root = _core.Parameters()
            self._declare(_core.Scope(root), "")
            self._root = root
        self._parameters().initialize(next(_seeds) if seed is None else seed)
        self._fetch_variables()
        return self

    def _has_weights(self) -> bool:
        members = (holder[key] for _, holder, key in _members(vars(self), ""))
        return any(isinstance(member, Parameter) or member._has_weights() for member in members)

    def _parameters(self) -> _core.Parameters:
        if not self._placed:
            self.initialize()
        if self._root is None:
            raise _core.Error(f"this {type(self).__name__} is part of a larger module or model, which has its weights")
        return self._root

    def _fetch_variables(self) -> None:
        for holder, key, parameter in self._waiting:
            holder[key] = parameter.var
        self._waiting = ()

    def _declare(self, parent: _core.Scope, name: str) -> None:
        waiting: list[tuple[Any, Any, _core.Parameter]] = []
        self._declare_within(parent, name, {}, waiting)
        self._waiting = waiting

    def _declare_within(self, parent: _core.Scope, name: str, seen: dict[int, Any], waiting: list[Any]) -> None:
        """`seen` has what is declared already, so that a layer under two names is shared."""
        if self._placed:
            raise _core.Error(
                f"the {type(self).__name__} at '{name}' has weights already. Make it in __init__, and use it only "
                "through the outermost module"
            )
        self._placed = True
        seen[id(self)] = self
        self._make(parent, name)
        scope = parent.child(name)
        for path, holder, key in list(_members(vars(self), "")):
            member = holder[key]
            if isinstance(member, Parameter):
                if id(member) not in seen:
                    seen[id(member)] = member._declare(scope, path)
                waiting.append((holder, key, seen[id(member)]))
            elif id(member) not in seen:
                member._declare_within(scope, path, seen, waiting)

    def _make(self, parent: _core.Scope, name: str) -> None:
        """A layer of the engine's declares itself here."""


def _members(holder: Any, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    """The name, container and key of each Module and Parameter in a dict or a sequence."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        name = f"{prefix}{key}"
        if isinstance(value, Parameter) and isinstance(holder, tuple):
            raise TypeError(f"the Parameter {name} is in a tuple. Use a list")
        if isinstance(value, Module | Parameter):
            yield name, holder, key
        elif isinstance(value, dict | list | tuple):
            yield from _members(value, name + ".")
        elif isinstance(value, Var) and value.requires_grad:
            raise TypeError(f"{name} is a Var, which no optimizer would update. Make it an nn.Parameter")


class _Layer(Module):
    """One of the engine's layers. `method` is that of a Scope which makes it."""

    def __init__(self, method: str, *arguments: object) -> None:
        self._recipe = method, arguments

    def _make(self, parent: _core.Scope, name: str) -> None:
        method, arguments = self._recipe
        self._layer: _core.Layer = getattr(parent, method)(name, *arguments)

    def _has_weights(self) -> bool:
        return self._recipe[0] != "dropout"

    def forward(self, x: Var | ArrayLike) -> Var:
        return self._layer(x)


def _settings_of(config: Config) -> _core.LayerConfig:
    if not isinstance(config, Config):
        raise TypeError(f"expected an nn.Config, such as nn.Config(width=64), but got {type(config).__name__}")
    return config._config


class Linear(_Layer):
    """x W' + b, from [..., inputs] to [..., outputs]. `init` is as model.init, and `gain` scales the initial W."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True, *, init: str = "normal", gain: float = 1) -> None:
        super().__init__("linear", inputs, outputs, bias, init, gain)


class Norm(_Layer):
    """A norm over the last axis: the config's own kind, or a LayerNorm of a given width."""

    def __init__(self, config: Config | int) -> None:
        super().__init__("norm", _settings_of(Config(width=config, heads=1) if isinstance(config, int) else config))


class Attention(_Layer):
    """Multi-head attention on [batch, length, width], with the config's heads, RoPE, window and QK-norm.

    In a block it takes the model's mask, and elsewhere `causal` decides. With `cross`, it reads the encoder.
    """

    def __init__(self, config: Config, *, cross: bool = False, causal: bool = True) -> None:
        super().__init__("attention", _settings_of(config), cross, causal)


class FeedForward(_Layer):
    """The FFN, with the config's ffn_width and activation."""

    def __init__(self, config: Config) -> None:
        super().__init__("feed_forward", _settings_of(config))


class Dropout(_Layer):
    """Zeroes a share of its input, and scales up the rest: in a block while it trains, and elsewhere under a Tape."""

    def __init__(self, rate: float) -> None:
        if not 0 <= rate < 1:
            raise _core.InputError(f"a dropout rate is at least 0 and under 1, and not {rate}")
        super().__init__("dropout", rate)


class Embedding(Module):
    """A table, from ids [...] to their rows [..., width]."""

    def __init__(self, rows: int, width: int, *, std: float = 0.02) -> None:
        self.weight: Any = Parameter((rows, width), std=std, group="embedding")

    def forward(self, ids: ArrayLike) -> Var:
        return ops.embedding(self.weight, ids)
