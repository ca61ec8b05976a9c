"""Blocks written in Python, and how they reach a sweep's workers."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from typing import TypeVar

from . import _core, nn

_Maker = TypeVar("_Maker", bound=Callable[[nn.Config], nn.Module])
_registered: dict[str, Callable[[nn.Config], nn.Module]] = {}


def block(name: str) -> Callable[[_Maker], _Maker]:
    """Lets the setting {"model.block": name} stand for an nn.Module of your own, in this process and its sweeps.

        @tapeformer.block("parallel")
        class Parallel(nn.Module):
            def __init__(self, config):
                self.norm, self.attention, self.ffn = nn.Norm(config), nn.Attention(config), nn.FeedForward(config)

            def forward(self, x):  # [batch, length, width], in and out
                h = self.norm(x)
                return x + self.attention(h) + self.ffn(h)

    A checkpoint stores only the name, so register the block again before loading one.
    """
    if not isinstance(name, str):
        raise TypeError('a block needs a name, as in @tapeformer.block("parallel")')

    def register(maker: _Maker) -> _Maker:
        def make(scope: _core.Scope, config: _core.LayerConfig) -> nn.Module:
            module = maker(nn.Config(config))
            if not isinstance(module, nn.Module):
                raise TypeError(f"the block '{name}' must be an nn.Module, and not a {type(module).__name__}")
            module._declare(scope, "")
            return module

        _core.register_block(name, make)
        _registered[name] = maker
        return maker

    return register


@contextlib.contextmanager
def worker_command() -> Iterator[list[str]]:
    """The command of a worker that has this process's blocks. They travel in an open file that has no name."""
    from .__main__ import own_command

    if not _registered:
        yield [*own_command(), "cell"]
        return
    import cloudpickle

    with tempfile.TemporaryFile() as file:
        cloudpickle.dump(_registered, file)
        file.flush()
        os.set_inheritable(file.fileno(), True)
        yield [*own_command(f"from tapeformer._blocks import receive; receive({file.fileno()}); "), "cell"]


def receive(descriptor: int) -> None:
    for name, maker in pickle.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0)).items():
        block(name)(maker)
