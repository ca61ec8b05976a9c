"""The general ops from Python: against PyTorch, and exported to ONNX Runtime and transformers."""

import itertools
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import tapeformer
import torch
from conftest import ROOT
from package import own_folders  # noqa: F401
from readers import error, load_transformers, onnx_logits
from tapeformer import Tape, Var, nn, ops

F = torch.nn.functional
ALLOWED = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]], bool)  # the second query sees no key
PICKS = np.random.default_rng(0).integers(0, 3, (2, 5, 2, 4))
PLACES = np.array([[4, 0, -2], [7, 7, 900]])


def attend(q, k, v, mask=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True).transpose(1, 2)


def rotate(x, places, base=10000):
    angles = torch.tensor(places)[..., None, None] * base ** -torch.tensor([0, 0.5], dtype=torch.float64)
    turned = torch.complex(x[..., :2], x[..., 2:]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


def same(function):
    return function, function


# x and y are [2, 3, 2, 4].
AGAINST_PYTORCH = [
    same(lambda x, y: (2 - x) * y / (3 + y**2) - 1 / (x * x + 1)),
    same(lambda x, y: -x[1, ..., None, 1:] * y[0, 0, 0, -1]),
    same(lambda x, y: (x * x + 1) ** 0.5 + (y * y + 1) ** -2 + y[:, -1].sum()),
    same(lambda x, y: x.reshape(6, -1).transpose(0, 1) @ y.reshape((6, 8))),
    same(lambda x, y: x[0, :, 0, :3] @ y[:, :, 0] + x[:, None, 0, :1, :3] @ y.transpose(1, 2)[0]),
    same(lambda x, y: x @ y[0, 0, 0] + (x[0, 0, :, 0] @ y).sum() + x[0, 0, 0] @ y[1, 1, 1]),
    same(lambda x, y: x[..., :0] @ y[0, :0, 0] + x * y[:, 2:1].sum() + y),
    (lambda x, y: ops.concat([ops.tanh(x[:, 3:]) * y[:, :1], x * y], 1), lambda x, y: x * y),
    same(lambda x, y: x.mean(axis=1, keepdims=True) * y.sum(0)),
    (lambda x, y: ops.softmax(x) * ops.log(ops.sigmoid(y)), lambda x, y: x.softmax(-1) * y.sigmoid().log()),
    (lambda x, y: ops.gelu(x) + ops.relu(y) * ops.tanh(x), lambda x, y: F.gelu(x) + y.relu() * x.tanh()),
    (lambda x, y: ops.swiglu(ops.concat([x, y])), lambda x, y: F.silu(x) * y),
    (lambda x, y: ops.norm(x, y[0, 0, 0]), lambda x, y: F.layer_norm(x, [4], y[0, 0, 0])),
    (lambda x, y: ops.norm(x, rms=True) + y, lambda x, y: F.rms_norm(x, [4], eps=1e-5) + y),
    (lambda x, y: ops.linear(x, y[0, 0], y[1, 0, :, 0]), lambda x, y: F.linear(x, y[0, 0], y[1, 0, :, 0])),
    (lambda x, y: ops.embedding(x[0, 0], [1, 1, 0]) * y[0, 0, 0], lambda x, y: x[0, 0][[1, 1, 0]] * y[0, 0, 0]),
    (
        lambda x, y: ops.attention(x, y, 2 * y, causal=True),
        lambda x, y: attend(x, y, 2 * y, torch.ones(3, 3, dtype=bool).tril()),
    ),
    (lambda x, y: ops.silu(x) * ops.sqrt(ops.softplus(y)), lambda x, y: F.silu(x) * F.softplus(y).sqrt()),
    (lambda x, y: ops.log_softmax(x) * ops.log_sigmoid(y), lambda x, y: x.log_softmax(-1) * F.logsigmoid(y)),
    (lambda x, y: ops.cumsum(x) * ops.cumsum(y, 1), lambda x, y: x.cumsum(-1) * y.cumsum(1)),
    (lambda x, y: ops.clamp(x, -0.5, 1) * ops.clamp(y, max=0), lambda x, y: x.clamp(-0.5, 1) * y.clamp(max=0)),
    (lambda x, y: ops.maximum(x, y[0]) * ops.minimum(x, y), lambda x, y: x.maximum(y[0]) * x.minimum(y)),
    (lambda x, y: ops.where(x > y, x, y[0]), lambda x, y: torch.where(x > y, x, y[0])),
    (lambda x, y: ops.gather(x * y, PICKS, 1), lambda x, y: (x * y).gather(1, torch.tensor(PICKS))),
    (
        lambda x, y: ops.top_k(x, 2)[0] * ops.gather(y, 3 - ops.top_k(x, 2)[1]),
        lambda x, y: x.topk(2)[0] * y.gather(-1, 3 - x.topk(2)[1]),
    ),
    same(lambda x, y: abs(x) * 2**y),
    same(lambda x, y: x * ((x < 1) & (y >= 0) | ~(x <= y)) + y * ((x > 0) == (y > 0)) * (x != 0)),
    (
        lambda x, y: ops.rope(x, PLACES, base=50) + ops.rope(y) * ops.rope(y, PLACES[0]),
        lambda x, y: rotate(x, PLACES, 50) + rotate(y, [0, 1, 2]) * rotate(y, PLACES[0]),
    ),
    (lambda x, y: ops.attention(x, y, x, mask=ALLOWED), lambda x, y: attend(x, y, x, torch.tensor(ALLOWED))),
    (
        lambda x, y: ops.attention(x, y, x, mask=(y[0, :, 0, :3] > 0).transpose()[None], causal=True),
        lambda x, y: attend(x, y, x, (y[0, :, 0, :3] > 0).T.tril()),
    ),
    (
        lambda x, y: ops.attention(x[:, 1:], y[:, :, :1], y[:, :, 1:, 1:], mask=x[0, 0, :, None, :3]),
        lambda x, y: attend(x[:, 1:], y[:, :, :1], y[:, :, 1:, 1:], x[0, 0, :, None, :3]),
    ),
    (lambda x, y: ops.attention(x, y, x[..., :3]), lambda x, y: attend(x, y, x[..., :3])),
]


@pytest.mark.parametrize(("ours", "theirs"), AGAINST_PYTORCH)
def test_ops_have_pytorchs_values_and_gradients(ours, theirs):
    arrays = np.random.default_rng(1).normal(size=(2, 2, 3, 2, 4))
    leaves = [Var(array, requires_grad=True) for array in arrays]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = theirs(*tensors)
    upstream = np.random.default_rng(2).normal(size=expected.shape)
    expected.backward(torch.tensor(upstream))
    with Tape() as tape:
        result = ours(*leaves)
        tape.backward(result, upstream)
    np.testing.assert_allclose(result, expected.detach().float().numpy(), 1e-4, 1e-5, strict=True)
    for leaf, tensor in zip(leaves, tensors, strict=True):
        np.testing.assert_allclose(leaf.grad, tensor.grad.numpy(), 1e-4, 1e-5)


def test_masks_and_indices_stay_integers():
    x = Var([1.5, -2.5, 3])
    mask = x > 0
    for result, expected in [
        (np.array([2, 2, 2]) > x, [1, 1, 0]),
        (ops.concat([1 - mask, mask * mask, [True]]), [0, 1, 0, 1, 0, 1, 1]),
        (x.astype(int), [1, -2, 3]),
        (ops.top_k(x, 2)[1].detach(), [2, 0]),
    ]:
        np.testing.assert_array_equal(result.numpy(), np.int32(expected), strict=True)
    assert (mask / 2).numpy().tolist() == [0.5, 0, 0.5]
    assert (mask.sum().item(), bool(mask[1])) == (2, False)
    assert x not in (None, "x")
    assert {x: 1}[x] == 1


def test_the_code_in_the_docs_runs():
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/ops.md").read_text(), re.S)), names)
    assert names["indices"].numpy().tolist() == [[1, 3]]
    np.testing.assert_allclose(names["mixed"][:, 3], names["v"][:, 3], 1e-5)  # a document's first token sees itself


# ---- Exports. Each function below is the update of a block, and x is [batch, length, 32].

NAMES = (f"exported_{i}" for i in itertools.count())
SMALL = {"layers": 1, "heads": 2, "width": 32, "context": 32, "vocab_size": 20}


def model_with(update, **keys):
    name = next(NAMES)

    @tapeformer.block(name)
    class Block(nn.Module):
        def __init__(self, config):
            self.norm = nn.Norm(config)

        def forward(self, x):
            return x + update(self.norm(x))

    return tapeformer.Model({"model": {**SMALL, "block": name, **keys}, "train.threads": 1})


@ops.custom(onnx=lambda graph, x, slope: graph.node("LeakyRelu", graph.node("Mul", x, 2.0), alpha=slope))
def leaky(x, slope):
    return 2 * np.where(x > 0, x, slope * x), lambda gradient: 2 * gradient * np.where(x > 0, 1, slope)


def pointwise(x):
    values, indices = ops.top_k(x, 4)
    picked = ops.gather(x, 31 - indices) * ops.log_softmax(values) + ops.sqrt(ops.softplus(values))
    masked = ops.where((x > 0) & (x != 1) | (x <= -1), ops.silu(x), ops.log_sigmoid(x.detach()))
    return ops.clamp(masked, -0.5, 1) * picked.mean(-1, keepdims=True) + leaky(x, slope=0.25) + abs(x).astype(int)


def along_the_length(x):
    batch, length, width = x.shape
    shifted = ops.concat([np.zeros((batch, 1, width)), x], 1)[:, :-1]
    running = ops.cumsum(x, 1) / (1 + Var(np.arange(length)))[:, None]
    rows = ops.tanh(x.reshape(batch * length, width)).reshape(batch, length, width)
    table = Var(np.linspace(0, 1, 32))[:length, None]
    return (
        shifted / length + running + rows * table + x[:, :8].mean(1, keepdims=True) + x[:, -8:].mean(1, keepdims=True)
    )


def with_empty_slices(x):
    shifted = ops.concat([x[:, :1] * 0, ops.tanh(x[:, :-1])], 1)
    ends = sum(part.sum(1, keepdims=True) for part in (x[:, :-7], x[:, 7:], x[:, 5:-5], x[:, -7:9]))
    return shifted + ends / 8


def with_a_shared_matrix(x):
    return np.tril(np.ones((x.shape[1],) * 2)) @ x / 8 + (x @ np.linspace(0, 1, 32))[..., None]


def with_memories(x):
    def recall(count, window):
        keys = np.random.default_rng(0).normal(size=(count, 1, 32)) + x[:, :1, None] * 0
        return ops.attention(x[:, :, None], keys, keys, window=window, keys_are_tokens=False)[:, :, 0]

    return recall(8, 0) + recall(40, 0) + recall(7, 3)


def masked_attention(x):
    batch, length, _ = x.shape
    heads, places = x.reshape(batch, length, 4, 8), Var(np.arange(length))
    documents = ops.cumsum(x[..., 0] > 0.5)
    q = ops.rope(heads, documents.astype(int), base=100)
    k = ops.rope(heads[:, :, :2], np.arange(length))
    others = (documents[:, None, :, None] == documents[:, None, None]) & (places[:, None] != places)
    within = ops.attention(q, k, heads[:, :, 2:], mask=others)
    biased = ops.attention(q, k, k, mask=-abs(places[:, None] - places), causal=True, window=5)
    narrow = ops.attention(ops.rope(heads), k, k[..., :4])
    return (within + biased + ops.concat([narrow, narrow])).reshape(batch, length, -1)


def by_the_models_masks(x):
    scores = ops.where(nn.attention_mask(), x @ x.transpose() / 8, -1e9)
    return ops.softmax(scores) @ x + ops.cumsum(x * nn.token_mask(), 1) / (1 + Var(nn.token_positions())[..., None])


def expect_the_same_logits_at_any_size(model):
    file = tapeformer.export(model, "onnx", "m.onnx", quiet=True)
    onnx.checker.check_model(file, full_check=True)
    loaded = load_transformers(tapeformer.export(model, "hf", "hf", quiet=True))
    for shape in [(1, 1), (2, 7), (4, 19), (5, 32)]:
        ids = np.random.default_rng(1).integers(0, 20, shape)
        assert error(onnx_logits(file, input_ids=ids), model.logits(ids)) < 1e-4
        assert error(loaded(torch.tensor(ids)).logits.detach().numpy(), model.logits(ids)) < 1e-4


@pytest.mark.parametrize(
    "update",
    [
        pointwise,
        along_the_length,
        with_empty_slices,
        with_a_shared_matrix,
        with_memories,
        masked_attention,
        by_the_models_masks,
    ],
)
def test_an_export_gives_a_blocks_logits_at_any_size(update):
    expect_the_same_logits_at_any_size(model_with(update))


@pytest.mark.parametrize("update", [masked_attention, by_the_models_masks])
def test_an_exported_encoders_block_does_not_see_padding(update):
    model = model_with(update, family="encoder")
    ids = np.random.default_rng(1).integers(0, 20, (2, 11))
    mask = (np.arange(11) < np.array([[11], [6]])).astype(int)
    padded = onnx_logits(tapeformer.export(model, "onnx", "m.onnx", quiet=True), input_ids=ids, attention_mask=mask)
    assert error(padded[:1], model.logits(ids[:1])) < 1e-4
    assert error(padded[1:, :6], model.logits(ids[1:, :6])) < 1e-4


@ops.custom
def exp(x):
    return np.exp2(x), lambda gradient: gradient * np.exp2(x) * np.log(2)


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (lambda x: x / np.sqrt(1.0 + np.arange(x.shape[1]))[:, None], "at the op divide"),
        (lambda x: x / x.shape[1] ** 0.5, "at the op divide"),
        (lambda x: x + x[:, : x.shape[1] // 2 + 3].sum(1, keepdims=True), "at the op slice"),
        (lambda x: x * x.numpy().max(), "at the op multiply"),
        (lambda x: ops.tanh(x) if x.shape[1] > 20 else x, "at the op tanh"),
        (lambda x: x[:, x.shape[1] // 2, None], "at the op slice"),
        (exp, "the op exp has no ONNX form"),
    ],
)
def test_a_block_that_cannot_be_recorded_is_refused_by_name(update, cause):
    model = model_with(update)
    for kind in ("onnx", "hf"):
        with pytest.raises(tapeformer.InputError, match=rf"{kind} cannot hold the block exported_\d+: {cause}"):
            tapeformer.export(model, kind, f"m.{kind}", quiet=True)
    assert not list(Path().glob("m.*"))


def test_an_onnx_form_cannot_use_a_missing_value_or_keep_its_graph():
    kept = []

    @ops.custom(onnx=lambda graph, x: kept.append(graph) or "nowhere")
    def copy(x):
        return x, lambda gradient: gradient

    with pytest.raises(tapeformer.InputError, match="op copy must return a value of the graph"):
        tapeformer.export(model_with(copy), "onnx", "m.onnx", quiet=True)
    with pytest.raises(tapeformer.Error, match="only while"):
        kept[0].node("Relu", 1.0)
