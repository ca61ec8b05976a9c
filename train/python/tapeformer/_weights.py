"""What a Model and an nn.Module share: named parameters, and an optimizer over them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _core
from ._settings import flattened

if TYPE_CHECKING:
    import numpy
    from numpy.typing import ArrayLike, NDArray

    Array = NDArray[numpy.float32]


class Weights:
    def _parameters(self) -> _core.Parameters:
        raise NotImplementedError

    def variables(self) -> dict[str, _core.Var]:
        """Each parameter by name, as the Var that the model computes with. Its `grad` is its gradient."""
        return dict(self._parameters().variables())

    def parameters(self) -> dict[str, Array]:
        """A copy of each parameter by name. The copies are read-only, since only `assign` changes the model."""
        arrays = {name: var.numpy() for name, var in self.variables().items()}
        for array in arrays.values():
            array.flags.writeable = False
        return arrays

    def assign(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Sets the named parameters. If any name or shape is wrong, none is set."""
        own = self.variables()
        given = {name: _core.Var(values) for name, values in dict(arrays).items()}
        for name, values in given.items():
            if name not in own:
                raise _core.InputError(f"there is no parameter {name!r}. parameters() has their names")
            if values.shape != own[name].shape:
                raise _core.InputError(f"{name} has the shape {own[name].shape}, and not {values.shape}")
        for name, values in given.items():
            _core.assign(own[name], values)

    def clear_grads(self) -> None:
        """Forgets the gradients. An optimizer's step does that too."""
        self._parameters().clear_gradients()


class Optimizer:
    """Updates the parameters of a Model or an nn.Module.

    `name` is "adamw", "adam", "muon" or "sgd". The settings are a config's optimizer keys, with the same defaults:
    Optimizer(net, lr=3e-3, weight_decay=0, clip_norm=0).
    """

    def __init__(self, model: Weights, name: str = "adamw", **settings: Any) -> None:
        if not isinstance(model, Weights):
            raise TypeError(f"an Optimizer takes a Model or an nn.Module itself, and not a {type(model).__name__}")
        self._optimizer = _core.Optimizer(model._parameters(), flattened({"name": name, **settings}, "optimizer."))

    def step(self, lr_factor: float = 1) -> float:
        """Clips the gradients, updates at `lr_factor` times the learning rate, and clears the gradients.

        Returns their norm before clipping. If that is not finite, nothing has changed.
        """
        return self._optimizer.step(lr_factor)
