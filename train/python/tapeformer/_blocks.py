"""Blocks written in Python."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from . import _core, _registry, nn

_Maker = TypeVar("_Maker", bound=Callable[[nn.Config], nn.Module])


def block(name: str, *, keys: Mapping[str, Any] | None = None, cache: bool = False) -> Callable[[_Maker], _Maker]:
    """Lets the setting {"model.block": name} stand for an nn.Module of your own, in this process and its sweeps.

        @tapeformer.block("parallel", keys={"ffn_share": 1.0}, cache=True)
        class Parallel(nn.Module):
            def __init__(self, config):
                self.norm, self.attention, self.ffn = nn.Norm(config), nn.Attention(config), nn.FeedForward(config)
                self.share = config.ffn_share

            def forward(self, x):  # [batch, length, width], in and out
                h = self.norm(x)
                return x + self.attention(h) + self.share * self.ffn(h)

    It decorates a class or a function, which is called with an `nn.Config` for each layer. A checkpoint stores the name
    and the keys but no code, so register the block again before loading one.

    Args:
        name: The value of model.block.
        keys: The block's own settings and their defaults: each a bool, an int, a float, a str or a Path. A bare type
            makes one required. They become keys under `model`, and attributes of the config.
        cache: Promises that tokens meet only through nn.Attention and nn.Cache. Generation then gives the block only
            the new tokens. Otherwise it reads the whole text again for each token.
    """
    if not isinstance(name, str):
        raise TypeError('a block needs a name, as in @tapeformer.block("parallel")')
    declared = _registry.own_keys(keys)
    if taken := sorted(set(nn._PLACE_IN_STACK) & set(keys or ())):
        raise _core.InputError(f"the block '{name}' cannot have a key '{taken[0]}', since every config has one")

    def register(maker: _Maker) -> _Maker:
        def make(scope: _core.Scope, config: _core.LayerConfig) -> tuple[Callable[[Any], Any], bool, bool]:
            module = maker(nn.Config(config))
            if not isinstance(module, nn.Module):
                raise TypeError(f"the block '{name}' must be an nn.Module, and not a {type(module).__name__}")
            takes_stream = any(isinstance(member, nn._OnStream) for member in module._declare(scope, ""))
            obeys_first_only = type(module) is nn.Block and module.ffn is None
            return nn._for_engine(module) if takes_stream else module, takes_stream, obeys_first_only

        _core.register_block(name, make, declared, cache)
        _registry.register("block", name, maker, lambda: block(name, keys=keys, cache=cache)(maker))
        return maker

    return register
