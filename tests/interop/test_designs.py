"""Each design of the stability lab works with the rest of the product. test_torch.py checks their formulas."""

import runpy

import numpy as np
import pytest
import tapeformer
import torch
from conftest import ROOT
from package import own_folders, train, weights  # noqa: F401
from tapeformer import Tape, nn, ops
from torch_model import Model

DESIGNS = {
    "scaled": {"model.norm_placement": "scaled"},
    "mix": {"model.norm_placement": "mix"},
    "hybrid": {"model.norm_placement": "hybrid"},
    "keel": {"model.norm_placement": "keel"},
    "dyt": {"model.norm": "dyt"},
    "rezero": {"model.norm_placement": "none", "model.layer_scale": 0},
    "hc": {"model.residual": "hc"},
    "gate": {"model.attention_gate": True},
    "caps": {"model.attention_cap": 1, "model.logit_cap": 3},
    "qk-clip": {"optimizer.qk_clip": 1},
    "moda": {"model.block": "moda"},
}


@pytest.fixture(scope="module", autouse=True)
def moda():
    runpy.run_path(ROOT / "tests/examples/moda.py")


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text("the cat sat on the mat, and the dog ran off. " * 40)
    return "book.txt"


@pytest.mark.parametrize("design", DESIGNS)
def test_a_design_resumes_recomputes_caches_and_is_diagnosed(design, book):
    settings = {**DESIGNS[design], "model.init": "xavier", "train.steps": 4, "train.threads": 1}
    whole = train(book, settings, "whole")
    train(book, settings, "cut", callbacks=[lambda metrics: metrics["step"] < 2])
    assert weights(train(book, settings, "cut", resume=True)) == weights(whole)
    again = train(book, {**settings, "train.recompute": True}, "again")
    assert again.metrics[-1]["loss"] == pytest.approx(whole.metrics[-1]["loss"], abs=1e-4)

    prompts = [whole.model.encode(text) for text in ("the cat", "a")]
    for ids, written in zip(prompts, whole.model.generate(prompts, tokens=6, temperature=0), strict=True):
        new = written[-6:]
        assert whole.model.logits(ids + new)[0, -7:-1].argmax(-1).tolist() == new

    for measure in ("stream_rms", "branch_ratio", "grad_norm", "max_attention_logit", "attention_entropy"):
        values = whole.diagnostics[0][measure]
        assert len(values) == 2 and np.isfinite(values).all(), measure


class TorchModa(Model):
    def attend(self, x, name, layer, bias, ids):
        q, k, v = self.linear(x, f"{name}.qkv").unflatten(1, (3, self.heads, -1)).unbind(1)
        self.depth = [*self.depth, (k, v)] if layer else [(k, v)]
        along = torch.einsum("qhd,khd->hqk", q, k) + bias
        down = [torch.einsum("qhd,qhd->hq", q, keys)[..., None] for keys, _ in self.depth[:-1]]
        p = (torch.cat([along, *down], -1) * self.size**-0.5).softmax(-1)
        mixed = torch.einsum("hqk,khd->qhd", p[..., : len(x)], v)
        for index, (_, values) in enumerate(self.depth[:-1]):
            mixed = mixed + p[..., len(x) + index].T[..., None] * values
        return self.linear(mixed.flatten(1), f"{name}.out")


def test_moda_has_the_loss_and_gradients_of_a_plain_version():
    sizes = {"layers": 3, "heads": 2, "width": 16, "context": 8, "vocab_size": 11, "init": "xavier"}
    model = tapeformer.Model({"model": {**sizes, "block": "moda"}, "train.precision": "f32"})
    ids = [3, 1, 4, 1, 5, 9, 2, 6]
    start = {name: torch.tensor(array, requires_grad=True) for name, array in model.parameters().items()}
    example = {"source": None, "tokens": ids[:-1], "positions": None}
    config = {key.removeprefix("model."): value for key, value in model.config.items()}
    wanted = torch.nn.functional.cross_entropy(TorchModa(config, start).logits(example), torch.tensor(ids[1:]))
    wanted.backward()

    with Tape() as tape:
        loss = ops.cross_entropy(model([ids[:-1]]), [ids[1:]]).mean()
    tape.backward(loss)
    tapeformer.Optimizer(model, "sgd", lr=1, momentum=0, weight_decay=0, clip_norm=0).step()
    assert loss.item() == pytest.approx(wanted.item(), abs=1e-5)
    for name, after in model.parameters().items():
        np.testing.assert_allclose(start[name].detach().numpy() - after, start[name].grad, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer.qk_clip": 9, "model.qk_norm": "head"}, "would undo"),
        ({"optimizer.qk_clip": 9, "model.norm_placement": "hybrid"}, "would undo"),
        ({"optimizer.qk_clip": 9, "train.freeze": "*.qkv"}, "holds fixed"),
        ({"optimizer.qk_clip": 9, "model.block": "moda"}, "not the standard Attention"),
        ({"model.norm_placement": "hybrid", "model.block": "moda"}, "has no value_norm"),
        ({"model.attention_cap": 5, "model.block": "moda"}, "ignores model.attention_cap"),
        ({"model.norm_placement": "keel", "model.residual": "hc"}, "keel scales the residual"),
        ({"model.norm_placement": "mix", "model.residual": "hc"}, "would normalise"),
        ({"model.layer_scale": 0, "model.zero_init_outputs": True}, "no block would learn"),
    ],
)
def test_a_design_is_refused_where_it_makes_no_sense(settings, words, book):
    with pytest.raises(tapeformer.InputError, match=words):
        train(book, settings)


class Wired(nn.Module):
    """Attention and FFNs, in the order of a subclass's `kinds`."""

    kinds = ()

    def __init__(self, config):
        self.parts = [nn.Residual(config, kind(config)) for kind in self.kinds]

    def forward(self, x):
        for part in self.parts:
            x = part(x)
        return x


def test_hybrid_norm_takes_a_block_only_if_its_attention_comes_first(book):
    def build(*kinds):
        tapeformer.block("wired")(type("Own", (Wired,), {"kinds": kinds}))
        return train(book, {"model.block": "wired", "model.norm_placement": "hybrid"}).model.parameters()

    for first in (nn.FeedForward, nn.Attention):
        with pytest.raises(tapeformer.InputError, match=r"parts\.1 comes later"):
            build(first, nn.Attention, nn.FeedForward)
    names = build(nn.Attention, nn.FeedForward, nn.FeedForward)
    assert [f"decoder.blocks.0.parts.{i}.norm.weight" in names for i in range(3)] == [False, True, True]


def test_only_a_run_applies_qk_clip():
    with pytest.raises(tapeformer.InputError, match="only a run"):
        tapeformer.Optimizer(nn.Linear(2, 2), qk_clip=100)


@pytest.mark.parametrize("mask", [None, np.ones((5, 5), bool)])
def test_a_block_of_ones_own_can_cap_its_scores(mask):
    q, k, v = torch.randn(3, 1, 5, 2, 4, generator=torch.Generator().manual_seed(1))
    scores = 0.8 * torch.tanh(torch.einsum("bqhd,bkhd->bhqk", q, k) / 2 / 0.8)
    wanted = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
    np.testing.assert_allclose(ops.attention(q.numpy(), k.numpy(), v.numpy(), cap=0.8, mask=mask), wanted, atol=1e-5)
