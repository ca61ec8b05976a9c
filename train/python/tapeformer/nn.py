"""Layers, and the Module that holds them.

A module's layers and parameters are its attributes, or lie in lists or dicts that are. They are named after those:
`self.up = Linear(64, 256)` has the parameters "up.weight" and "up.bias".
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from . import _core, ops
from ._core import Var
from ._settings import flattened, parsed
from ._weights import Weights
from .ops import _running

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = [
    "Attention",
    "Block",
    "Cache",
    "Config",
    "Dropout",
    "Embedding",
    "Experts",
    "FeedForward",
    "Linear",
    "Module",
    "Norm",
    "Parameter",
    "Residual",
    "Rope",
    "Stream",
    "attention_mask",
    "token_ids",
    "token_mask",
    "token_positions",
]

_seeds = itertools.count(1)
_PLACE_IN_STACK = ("layer", "cross_attention", "output_gain")
_Declare = Callable[["Module", _core.Scope, str], None]  # declares a member, in a scope and under a name
_Self = TypeVar("_Self", bound="Module")


class Config:
    """A model's settings, as attributes: `width`, `heads`, `ffn_width`, `dropout` and the other keys under `model`.

    `head_size`, `kv_heads` and `ffn_width` always have their values, even if they follow from other keys.

    A block is given one, which also has the block's own keys; its `layer`, counted from 0; `cross_attention`, if it has
    an encoder to read; and `output_gain`, which scales the initial weights of the matrices that write to the stream.

    Config(width=64, heads=4) is a new one, and Config(other, ffn_width=128) a changed copy.
    """

    def __init__(self, base: Config | _core.LayerConfig | None = None, /, **settings: Any) -> None:
        own = base._config if isinstance(base, Config) else base
        self._config: _core.LayerConfig = _core.LayerConfig(flattened(settings, "model."), own)

    @cached_property
    def _values(self) -> dict[str, Any]:
        own = {"model." + name: value for name, value in self._config.own_keys().items()}
        return parsed(self._config.yaml()) | own

    def __getattr__(self, name: str) -> Any:
        if name in _PLACE_IN_STACK:
            return getattr(self._config, name)
        if name.startswith("_") or "model." + name not in self._values:
            raise AttributeError(f"a config has no key model.{name}")
        _core.note_key_read(name)
        return self._values["model." + name]


class Parameter:
    """Weights of a module's own, which start as `value`, or else as normal draws with the deviation `std`.

    Once the module has its weights, the attribute that held this holds their Var. The group is "matrix",
    "embedding", "head" or "vector", which decides the learning rate and the weight decay. By default a parameter
    with two axes is a matrix, and any other a vector. A step updates only those rows of a `lazy` one that have a
    gradient, unless Muon takes it.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        *,
        value: float | None = None,
        std: float = 0.02,
        group: str | None = None,
        lazy: bool = False,
    ) -> None:
        self._lazy = lazy
        self._shape = [shape] if isinstance(shape, int) else list(shape) or [1]
        self._group = group or ("matrix" if len(self._shape) == 2 else "vector")
        self._drawn, self._scale = (True, std) if value is None else (False, value)

    def _declare(self, parent: _core.Scope, name: str) -> _core.Parameter:
        return parent.parameter(name, self._shape, self._group, self._drawn, self._scale, self._lazy)


class Module(Weights):
    """A part of a network. A subclass makes its layers in `__init__`, and defines `forward`.

    The outermost module draws all the weights when it is first used, or when `initialize` is called.
    """

    _root: _core.Parameters | None = None
    _placed = False
    _scope: _core.Scope  # its name in the model, once it is placed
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

    def _declare(self, parent: _core.Scope, name: str) -> list[Any]:
        """Returns all that it declared."""
        seen: dict[int, Any] = {}
        waiting: list[tuple[Any, Any, _core.Parameter]] = []
        self._declare_within(parent, name, seen, waiting)
        self._waiting = waiting
        return list(seen.values())

    def _declare_within(self, parent: _core.Scope, name: str, seen: dict[int, Any], waiting: list[Any]) -> None:
        """`seen` has what is declared already, so that a layer under two names is shared."""
        if self._placed:
            raise _core.Error(
                f"the {type(self).__name__} at '{name}' has weights already. Make it in __init__, and use it only "
                "through the outermost module"
            )
        self._placed = True
        seen[id(self)] = self

        def declare(member: Module, within: _core.Scope, path: str) -> None:
            if id(member) not in seen:
                member._declare_within(within, path, seen, waiting)

        self._make(parent, name, declare, seen)
        scope = self._scope = parent.child(name)
        for path, holder, key in list(_members(vars(self), "")):
            member = holder[key]
            if isinstance(member, Parameter):
                if id(member) not in seen:
                    seen[id(member)] = member._declare(scope, path)
                waiting.append((holder, key, seen[id(member)]))
            else:
                declare(member, scope, path)

    def _make(self, parent: _core.Scope, name: str, declare: _Declare, seen: dict[int, Any]) -> None:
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

    def _make(self, parent: _core.Scope, name: str, declare: _Declare, seen: dict[int, Any]) -> None:
        method, arguments = self._recipe
        self._layer: _core.Layer = getattr(parent, method)(name, *arguments)

    def _has_weights(self) -> bool:
        return self._recipe[0] not in ("dropout", "rope")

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
    """A norm over the last axis: the config's own kind, at the model's width or at `width`. Norm(64) is a LayerNorm."""

    def __init__(self, config: Config | int, *, width: int | None = None) -> None:
        settings = _settings_of(Config(width=config, heads=1) if isinstance(config, int) else config)
        super().__init__("norm", settings, width)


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


class Experts(_Layer):
    """A mixture of `config.experts` FFNs, on [batch, length, width]. In a run, it adds its load-balancing loss."""

    def __init__(self, config: Config) -> None:
        super().__init__("experts", _settings_of(config))


class Rope(_Layer):
    """Rotary positions on [batch, length, heads, even size], by each token's true place, also while generating.

    It uses the layer's `rope_base`, `rope_scaling` and `rope_fraction`, and returns x unless
    model.positions is "rope".
    """

    def __init__(self, config: Config) -> None:
        super().__init__("rope", _settings_of(config))


class Cache(_Layer):
    """Remembers a value for each token: from [batch, length, ...] to [batch, earlier + length, ...].

    While generating, it stores x and puts the earlier tokens' values before it, with zeros for padding. Otherwise it
    returns x. Call it once in each pass.
    """

    def __init__(self) -> None:
        super().__init__("cache")


class Dropout(_Layer):
    """Zeroes a share of its input, and scales up the rest: in a block while it trains, and elsewhere under a Tape."""

    def __init__(self, rate: float) -> None:
        if not 0 <= rate < 1:
            raise _core.InputError(f"a dropout rate is at least 0 and under 1, and not {rate}")
        super().__init__("dropout", rate)


class Embedding(Module):
    """A table, from ids [...] to their rows [..., width]. A step updates only the rows that it used of a `lazy` one."""

    def __init__(self, rows: int, width: int, *, std: float = 0.02, lazy: bool = False) -> None:
        self.weight: Any = Parameter((rows, width), std=std, group="embedding", lazy=lazy)

    def forward(self, ids: ArrayLike) -> Var:
        return ops.embedding(self.weight, ids)


class Stream:
    """The residual stream, [batch, length, width]: the `x` of a block that has a Residual or a Block.

    Use it as you would a Var. Handing it straight from one Residual to the next is faster, because each addition then
    runs in one kernel with the next norm.
    """

    __array_priority__ = 100

    def __init__(self, stream: _core.Stream) -> None:
        self._stream = stream

    def _as_var(self) -> Var:
        return self._stream.value()

    @property
    def carried(self) -> list[Var]:
        """What the block before this one passed to `carrying`. It is empty in the first block."""
        return self._stream.parts()[:-1]

    def carrying(self, values: Sequence[Var]) -> Stream:
        """This stream, with values of any shape for the next block to read as `carried`. Return it from forward.

        Gradients flow back through them, also with `train.recompute`. `model.residual: attention` carries its own.
        """
        return Stream(_core.Stream.of([*values, self._as_var()]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._as_var(), name)


def _as_in_var(name: str) -> Callable[..., Any]:
    return lambda stream, *arguments, **options: getattr(stream._as_var(), name)(*arguments, **options)


for _name in vars(Var).keys() - vars(Stream).keys() - {"__new__", "__hash__"}:
    if _name.startswith("__") and callable(getattr(Var, _name)):
        setattr(Stream, _name, _as_in_var(_name))


def _for_engine(module: Module) -> Callable[[_core.Stream], Any]:
    def run(stream: _core.Stream) -> Any:
        result = module(Stream(stream))
        return result._stream if isinstance(result, Stream) else result

    return run


class _OnStream(Module):
    """One of the engine's layers that wrap sub-layers in residual connections."""

    _layer: _core.StreamLayer

    def forward(self, x: Stream | Var | ArrayLike) -> Any:
        return Stream(self._layer.on_stream(x._stream)) if isinstance(x, Stream) else self._layer.on_var(x)

    def _has_weights(self) -> bool:
        return True


def _sublayer_maker(layer: Module | None, declare: _Declare) -> Callable[[_core.Scope, str], _core.Layer] | None:
    """What the engine calls to declare `layer` in the place of one of its own."""
    if layer is None:
        return None
    if not isinstance(layer, Module):
        raise TypeError(f"a sub-layer is an nn.Module, such as nn.Attention(config), not a {type(layer).__name__}")

    def make(parent: _core.Scope, name: str) -> _core.Layer:
        declare(layer, parent, name)
        has_output_site = isinstance(layer, Attention | FeedForward | Experts)
        if has_output_site and type(layer).__module__ == __name__:
            return layer._layer  # type: ignore[attr-defined, no-any-return]
        return parent.sublayer(name, layer, has_output_site)

    return make


class Residual(_OnStream):
    """A sub-layer inside its norms, its dropout and its residual connection: x + layer(Norm(x)) by default.

    It follows the config's `norm_placement`, `residual`, `dropout` and `base_layers`. `layer` maps
    [batch, length, width] to the same shape. Its parameters take the Residual's name, so
    `self.ffn = Residual(config, FeedForward(config))` has "ffn.norm.weight" and "ffn.up.weight", as the standard block
    does. Make a block's Residuals in the order that they run.
    """

    def __init__(self, config: Config, layer: Module) -> None:
        self._settings, self.layer = _settings_of(config), layer

    def _make(self, parent: _core.Scope, name: str, declare: _Declare, seen: dict[int, Any]) -> None:
        place = sum(isinstance(member, Residual) for member in seen.values()) - 1
        self._layer = parent.residual(name, self._settings, place, _sublayer_maker(self.layer, declare))


class Block(_OnStream):
    """The standard block, from [batch, length, width] to the same shape, with either sub-layer replaced if you like.

    `attention` and `ffn` are modules of that shape too. They get the norms, the residual connections and the
    diagnostics of those that they replace.
    """

    def __init__(self, config: Config, *, attention: Module | None = None, ffn: Module | None = None) -> None:
        self._settings, self.attention, self.ffn = _settings_of(config), attention, ffn

    def _make(self, parent: _core.Scope, name: str, declare: _Declare, seen: dict[int, Any]) -> None:
        makers = _sublayer_maker(self.attention, declare), _sublayer_maker(self.ffn, declare)
        self._layer = parent.block(name, self._settings, *makers)


def token_ids() -> Var:
    """In a block's forward: integers of [batch, length], the tokens that it reads now, for an Embedding of its own."""
    return _core.token_ids()


def token_positions() -> Var:
    """In a block's forward: integers of [batch, length], each token's place in its own sequence."""
    return _core.token_positions()


def token_mask() -> Var:
    """In a block's forward: [batch, length, 1], with 1 for a token and 0 for padding."""
    return _core.token_mask()


def attention_mask() -> Var:
    """In a block's forward: [batch, length, earlier + length], a mask of the keys that each query may see."""
    return _core.attention_mask()
