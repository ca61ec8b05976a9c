"""Examples, and the batches that a model reads."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _core
from ._cells import row_of

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

    from ._weights import Array

    IdArray = NDArray[numpy.int32]


def id_array(data: bytes, *shape: int) -> IdArray:
    import numpy

    return numpy.frombuffer(data, numpy.int32).reshape(shape)


@dataclasses.dataclass
class Example:
    """One sequence, and what to predict. For the next tokens of `ids`, it is Example(ids[:-1], ids[1:]).

    Attributes:
        tokens: The ids that the model reads.
        targets: As many ids. targets[i] is predicted at tokens[i], and -1 is not scored.
        values: Numbers of your own, by name, such as a reward. The loss finds them in `Batch.values`.
        source: The ids that the encoder of an encoder-decoder reads.
        prefix: In a prefix model, how many leading tokens all see each other.
    """

    tokens: Sequence[int]
    targets: Sequence[int]
    values: Mapping[str, float] = dataclasses.field(default_factory=dict, kw_only=True)
    source: Sequence[int] = dataclasses.field(default=(), kw_only=True)
    prefix: int = dataclasses.field(default=0, kw_only=True)


@dataclasses.dataclass
class Answer:
    """What `Model.sample` wrote after a prompt.

    Attributes:
        example: The prompt and the answer, with only the answer scored.
        ids: With the end token, if it has one.
        text: Without special tokens.
        ended: Whether it ended by itself, and not at a limit.
    """

    example: Example
    ids: list[int]
    text: str
    ended: bool


def example_of(made: _core.Example) -> Example:
    return Example(made.tokens, made.targets, source=made.source, prefix=made.prefix)


def core_examples(examples: Iterable[Example]) -> list[_core.Example]:
    converted = []
    for example in examples:
        if not isinstance(example, Example):
            raise TypeError(f"expected a tapeformer.Example, and not a {type(example).__name__}")
        values = {name: [float(value)] for name, value in example.values.items()}
        converted.append(_core.Example(example.tokens, example.targets, example.source, example.prefix, values))
    return converted


class Batch:
    """Some examples, padded at their ends to one length. An objective's `loss` gets these.

    model(batch) gives all the logits, and model.log_probs(batch) those of the targets. The arrays are read-only.
    """

    def __init__(self, examples: Iterable[Example] | _core.Batch) -> None:
        self._batch = examples if isinstance(examples, _core.Batch) else _core.Batch(core_examples(examples))

    def __len__(self) -> int:
        return self._batch.rows()

    @functools.cached_property
    def tokens(self) -> IdArray:
        """int32 [batch, length]."""
        return id_array(self._batch.tokens(), len(self), -1)

    @functools.cached_property
    def targets(self) -> IdArray:
        """int32 [batch, length], with -1 where nothing is scored, as on the padding.

        On the base "classify", targets[:, 0] is each row's class, as an index into model.labels.
        """
        return id_array(self._batch.targets(), len(self), -1)

    @functools.cached_property
    def lengths(self) -> IdArray:
        """int32 [batch]: the tokens of each example, without the padding."""
        return id_array(self._batch.lengths(), -1)

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """In the first batch of an objective with `columns`: the row that `example` was given for each."""
        return [row_of(cells) for cells in self._batch.cells()]

    @functools.cached_property
    def values(self) -> dict[str, Array]:
        """float32 [batch] for each name in the examples' `values`. It is NaN for an example that lacks it."""
        import numpy

        rows = self._batch.values()
        names = sorted({name for row in rows for name in row})
        return {name: numpy.array([row.get(name, [numpy.nan])[0] for row in rows], numpy.float32) for name in names}
