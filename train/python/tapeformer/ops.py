"""The differentiable operations. Each takes Vars or arrays, and returns a Var.

Arithmetic, comparisons, `@`, `**`, indexing, `reshape`, `transpose`, `sum` and `mean` are methods of Var.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from . import _core
from ._core import (
    add_loss,
    clamp,
    concat,
    cross_entropy,
    cumsum,
    embedding,
    exp,
    gather,
    gelu,
    gelu_tanh,
    gradient_error,
    linear,
    log,
    log_sigmoid,
    log_softmax,
    maximum,
    minimum,
    norm,
    relu,
    rope,
    sigmoid,
    silu,
    softmax,
    softplus,
    sqrt,
    swiglu,
    tanh,
    top_k,
    where,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = [
    "OnnxGraph",
    "add_loss",
    "attention",
    "clamp",
    "concat",
    "cross_entropy",
    "cumsum",
    "custom",
    "embedding",
    "exp",
    "gather",
    "gelu",
    "gelu_tanh",
    "gradient_error",
    "linear",
    "log",
    "log_sigmoid",
    "log_softmax",
    "maximum",
    "minimum",
    "norm",
    "relu",
    "rope",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "sqrt",
    "swiglu",
    "tanh",
    "top_k",
    "where",
]

_ArrayFunction = Callable[..., tuple[Any, Callable[[Any], Any]]]
_Op = Callable[..., _core.Var]
_running: contextvars.ContextVar[Any] = contextvars.ContextVar("the nn.Module in its forward", default=None)


def attention(
    queries: _core.Var | ArrayLike,
    keys: _core.Var | ArrayLike,
    values: _core.Var | ArrayLike,
    *,
    causal: bool | None = None,
    scale: float | None = None,
    window: int = 0,
    mask: _core.Var | ArrayLike | None = None,
    cap: float = 0,
    keys_are_tokens: bool = True,
) -> _core.Var:
    """softmax(scale Q K' + mask) V in each head, on [batch, length, heads, head size].

    There may be fewer heads of keys than of queries, and the values may have another head size. A query that sees no
    key gives zeros.

    In a block, it never sees padding. If the keys outnumber the queries there, as they do after an nn.Cache, the
    queries are the last tokens. The module that calls it gets the hook sites `pattern`, `entropy` and `largest_score`.

    Args:
        causal: Whether a query sees only the keys up to its own. None is the model's mask in a block, and else False.
        scale: Of the scores. By default it is 1 / sqrt(head size).
        window: A query sees only the keys fewer than this many places away; 0 for all.
        mask: It broadcasts to [batch, heads, queries, keys]. One of bools or integers also hides the keys where it is
            0, and one of floats is added to the scores.
        cap: Unless it is 0, each scaled score s becomes cap * tanh(s / cap), before the mask.
        keys_are_tokens: In a block, pass False if they are something else, such as learned memories. Neither the
            model's mask nor its padding then applies.
    """
    module = _running.get()
    at = None if module is None else module._scope
    return _core.attention_in_pass(at, queries, keys, values, causal, scale, window, mask, cap, keys_are_tokens)


class OnnxGraph:
    """The graph that an export is writing, at opset 17. A custom op's `onnx` function adds its nodes to it.

    Its tensors are known by their names, and real numbers are float32. The batch size and the length are not fixed, so
    read them with a Shape node where you need them.
    """

    def __init__(self, lent: _core.LentGraph) -> None:
        self._lent = lent

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node of a standard operator, and returns the name of its first output.

        An input is a name, or a number or array, which becomes a float32 or int64 constant. An attribute is an int, a
        float, a str or a list of ints. For example: `graph.node("LeakyRelu", graph.node("Mul", x, 2.0), alpha=0.1)`.
        """
        return self.node_outputs(operator, 1, *inputs, **attributes)[0]

    def node_outputs(self, operator: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """The same, for an operator with `count` outputs, such as TopK."""
        names = [x if isinstance(x, str) else self._lent.constant(x) for x in inputs]
        plain = [(key, int(value) if isinstance(value, bool) else value) for key, value in attributes.items()]
        return self._lent.node(operator, names, plain, count)


@overload
def custom(function: _ArrayFunction, *, onnx: Callable[..., str] | None = None) -> _Op: ...
@overload
def custom(*, onnx: Callable[..., str] | None = None) -> Callable[[_ArrayFunction], _Op]: ...
def custom(function: _ArrayFunction | None = None, *, onnx: Callable[..., str] | None = None) -> Any:
    """Makes an op of a function on arrays, which returns its result and its backward function.

        @ops.custom(onnx=lambda graph, x: graph.node("Sin", x))
        def sine(x):
            return numpy.sin(x), lambda gradient: gradient * numpy.cos(x)

    The backward function returns the input's gradient, or a tuple with one for each input. Keyword arguments are
    passed on as they are, and get no gradient.

    `onnx` lets a model that uses the op be exported. It gets an `OnnxGraph`, the name of each input and the keyword
    arguments, and returns the name of the result. Without it, write a plain `@ops.custom`.
    """
    if function is None:
        return functools.partial(custom, onnx=onnx)

    @functools.wraps(function)
    def op(*inputs: Any, **options: Any) -> _core.Var:
        variables = [
            x.astype(float) if hasattr(x, "_as_var") or isinstance(x, _core.Var) else _core.Var(x) for x in inputs
        ]
        returned = function(*(x.numpy() for x in variables), **options)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise TypeError(f"{op.__name__} must return its result and its backward function")

        def form(lent: _core.LentGraph, names: list[str]) -> str:
            result = onnx and onnx(OnnxGraph(lent), *names, **options)
            if not isinstance(result, str):
                raise TypeError(f"the onnx function of {op.__name__} must return the name of its result")
            return result

        return _core.custom_op(op.__name__, variables, *returned, form if onnx else None)

    return op
