"""The differentiable operations. Each takes Vars or arrays, and returns a Var.

Arithmetic, `@`, `**`, indexing, `reshape`, `transpose`, `sum` and `mean` are methods of Var.
"""

import functools
from collections.abc import Callable
from typing import Any

from . import _core
from ._core import (
    add_loss,
    attention,
    concat,
    cross_entropy,
    embedding,
    exp,
    gelu,
    gelu_tanh,
    gradient_error,
    linear,
    log,
    log_sigmoid,
    log_softmax,
    norm,
    relu,
    sigmoid,
    softmax,
    swiglu,
    tanh,
)

__all__ = [
    "add_loss",
    "attention",
    "concat",
    "cross_entropy",
    "custom",
    "embedding",
    "exp",
    "gelu",
    "gelu_tanh",
    "gradient_error",
    "linear",
    "log",
    "log_sigmoid",
    "log_softmax",
    "norm",
    "relu",
    "sigmoid",
    "softmax",
    "swiglu",
    "tanh",
]


def custom(function: Callable[..., tuple[Any, Callable[[Any], Any]]]) -> Callable[..., _core.Var]:
    """Makes an op of a function on arrays, which returns its result and its backward function.

        @ops.custom
        def sine(x):
            return numpy.sin(x), lambda gradient: gradient * numpy.cos(x)

    The backward function returns the input's gradient, or a tuple with one for each input. Keyword arguments are
    passed on as they are, and get no gradient.
    """

    @functools.wraps(function)
    def op(*inputs: Any, **options: Any) -> _core.Var:
        variables = [x if isinstance(x, _core.Var) else _core.Var(x) for x in inputs]
        returned = function(*(x.numpy() for x in variables), **options)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise TypeError(f"{op.__name__} must return its result and its backward function")
        return _core.custom_op(op.__name__, variables, *returned)

    return op
