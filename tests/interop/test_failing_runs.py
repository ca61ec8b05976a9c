"""Why a run failed: its spike scores, its sharpness, and the first measure to leave its range."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tapeformer
import torch
import torch_model
from conftest import ROOT
from conftest import tapeformer as command
from package import TINY, own_folders, train, weights  # noqa: F401
from small_models import sentences
from tapeformer import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

SMALL = {"model.width": 16, "model.context": 8, "train.eval_every": 0, "train.threads": 1, "train.sample_tokens": 0}


@pytest.fixture
def book():
    Path("book.txt").write_text(" ".join(sentences(300)))
    return "book.txt"


class Planted:
    """Multiplies the values at a site, in some steps of a run."""

    def __init__(self, site, factor, steps):
        self.step = 1
        self.options = {"hooks": {site: lambda x: x * factor if self.step in steps else None}, "callbacks": self.count}

    def count(self, metrics):
        self.step = metrics["step"] + 1


def spike_score(values):
    def is_spike(t):
        window = values[t - min(1000, t // 2) : t]
        return abs(values[t] - np.mean(window)) >= 7 * np.std(window, ddof=1)

    return 100 * np.mean([is_spike(t) for t in range(40, len(values))])


def test_spike_scores_count_every_step_and_survive_a_resume(book):
    settings, spikes = SMALL | {"model.layers": 1, "model.final_norm": False, "train.steps": 150}, {7, 52, 131}
    logged = train(book, settings, "logged", **Planted("decoder.output", 300, spikes).options)
    scores = {f"{name}_spike_score": spike_score([m[name] for m in logged.metrics]) for name in ("loss", "grad_norm")}
    assert scores["loss_spike_score"] == pytest.approx(100 * 2 / 110)
    assert {name: logged.summary[name] for name in scores} == pytest.approx(scores)
    assert "1.82%" in (logged.folder / "report.html").read_text()

    settings["train.log_every"], fault = 50, Planted("decoder.output", 300, spikes)
    assert train(book, settings, "cut", stop_after=30, **fault.options).summary["loss_spike_score"] is None
    train(book, settings, "cut", resume=True, stop_after=129, **fault.options)
    resumed = train(book, settings, "cut", resume=True, **fault.options)
    assert [resumed.summary[name] for name in scores] == [logged.summary[name] for name in scores]


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_sharpness_is_the_largest_eigenvalue_of_the_exact_hessian(placement):
    text = "abcacbbca"  # one window, so that every batch is known
    Path("text.txt").write_text(text)
    settings = SMALL | {
        "model": {"layers": 1, "width": 4, "ffn_width": 6, "init": "fan_in", "norm_placement": placement},
        "optimizer": {"name": "adam", "lr": 1e-2, "eps": 1e-4, "weight_decay": 0, "clip_norm": 0},
        "train": {"steps": 3, "keep_every": 1},
        "diagnostics": {"every": 3, "sharpness": True},
    }
    del settings["model.width"]
    run = train("text.txt", settings, validation="text.txt")
    config = {key.removeprefix("model."): value for key, value in run.config.items()}
    ids = run.model.encode(text)
    batch = [{"tokens": ids[:-1], "targets": ids[1:], "source": [], "positions": []}]
    shapes = {name: x.shape for name, x in run.model.parameters().items()}

    def loss(flat):
        parts = flat.split([int(np.prod(shape)) for shape in shapes.values()])
        named = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        with sdpa_kernel(SDPBackend.MATH):
            return torch_model.Model(config, named).loss(batch, {"label_smoothing": 0, "z_loss": 0})

    def weights_at(step):
        arrays = tapeformer.load(run.folder / f"step-{step}.ckpt").parameters()
        return torch.cat([torch.tensor(arrays[name]).double().flatten() for name in shapes])

    beta = run.config["optimizer.betas"][1]
    squares = [torch.autograd.functional.jacobian(loss, weights_at(step)) ** 2 for step in range(3)]
    v = sum((1 - beta) * beta ** (2 - step) * square for step, square in enumerate(squares)) / (1 - beta**3)
    hessian = torch.autograd.functional.hessian(loss, weights_at(3), vectorize=True)
    scales = (v.sqrt() + 1e-4).rsqrt()
    ours = run.diagnostics[-1]
    assert ours["sharpness"] == pytest.approx(torch.linalg.eigvalsh(hessian)[-1].item(), rel=5e-3)
    preconditioned = scales[:, None] * hessian * scales
    assert ours["adam_sharpness"] == pytest.approx(torch.linalg.eigvalsh(preconditioned)[-1].item(), rel=5e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.dropout": 0.1, "train.precision": "bf16", "train.micro_batch_size": 2},
        {"model.block": "speedrun", "optimizer.name": "muon", "train.recompute": True},
    ],
    ids=str,
)
def test_sharpness_changes_nothing_that_a_run_learns(book, settings, monkeypatch):
    monkeypatch.setenv("TAPEFORMER_EMULATE_BF16", "1")
    settings = SMALL | settings | {"diagnostics.every": 5}
    measured = train(book, settings | {"diagnostics.sharpness": True}, "on")
    assert weights(measured) == weights(train(book, settings, "off"))
    assert [line["sharpness"] > 0 for line in measured.diagnostics] == [True] * 3
    assert ("adam_sharpness" in measured.diagnostics[0]) == ("optimizer.name" not in settings)
    assert "eigenvalue, log scale" in (measured.folder / "report.html").read_text()


@pytest.mark.parametrize("key, value", [("model.experts", 2), ("diagnostics.every", 0)])
def test_sharpness_is_refused_where_it_cannot_be_measured(book, key, value):
    with pytest.raises(tapeformer.InputError, match=rf"diagnostics\.sharpness .*{key}"):
        train(book, {"diagnostics.sharpness": True, key: value})


@pytest.mark.parametrize(
    "site, factor, expected",
    [
        ("decoder.blocks.2.ffn.output", np.nan, (13, 2, "stream_rms")),
        ("decoder.blocks.1.ffn.output", 1e5, (20, 1, "branch_ratio")),
        ("decoder.blocks.0.attention.output", 1e10, (20, 0, "stream_rms")),
        ("decoder.blocks.2.output", 1e-9, (20, 2, "stream_rms")),
        ("decoder.output", np.inf, (13, None, "log_z")),
    ],
)
def test_a_fault_that_a_hook_plants_is_named(book, site, factor, expected):
    settings = SMALL | {"model.layers": 4, "train.steps": 30, "diagnostics.every": 10}
    run = train(book, settings, **Planted(site, factor, range(13, 99)).options)
    assert tuple(run.first_fault[key] for key in ("step", "layer", "measure")) == expected
    step, layer, measure = expected
    place = "the head" if layer is None else f"layer {layer}"
    assert f"{measure} in {place}, at step {step}:" in (run.folder / "report.html").read_text()


class NoGradient(nn.Module):
    """Layer 2 hands back almost none of its gradient."""

    def __init__(self, config):
        self.block, self.is_faulty = nn.Block(config), config.layer == 2

    def forward(self, x):
        constant = tapeformer.Var(x.numpy())
        return self.block(constant + 1e-6 * (x - constant) if self.is_faulty else x)


def test_a_fault_in_a_users_block_is_named(book):
    tapeformer.block("no_gradient")(NoGradient)
    run = train(book, SMALL | {"model.block": "no_gradient", "model.layers": 4})
    assert [run.first_fault[key] for key in ("step", "layer", "measure")] == [1, 1, "grad_norm"]


def test_the_terminal_and_a_sweep_name_the_fault_of_too_high_a_rate_and_no_other(book):
    Path("tiny.json").write_text(json.dumps(TINY))
    quick = SMALL | {"schedule.warmup_steps": 0, "train.steps": 100, "diagnostics.every": 5}
    plan = {"base": "tiny.json", "set": quick, "grid": {"optimizer.lr": [1e-7, 1e-2, 3]}}
    Path("plan.json").write_text(json.dumps(plan))
    command("sweep", "plan.json", f"data.path={book}", "--out", "sweep")
    slow, healthy, fast = tapeformer.Sweep("sweep", "").runs
    assert [run.summary["outcome"] for run in (slow, healthy, fast)] == ["stalled", "trained", "stalled"]
    assert slow.first_fault is None and healthy.first_fault is None
    assert "left their ranges" in (slow.folder / "report.html").read_text()
    assert "range" not in (healthy.folder / "report.html").read_text()
    sentence = "was update_ratio in layer 0, at step 1:"
    page = Path("sweep/report.html").read_text()
    assert "<td>1</td><td>layer 0</td><td>update_ratio</td>" in page
    words = ["train", fast.folder / "config.yaml", "--out", "again"]
    done = subprocess.run([ROOT / "build/tapeformer", *words], capture_output=True, text=True)
    assert sentence in "".join(done.stderr.splitlines()[-3:])


def test_token_similarity_is_the_mean_cosine_within_a_sequence(book):
    seen = []
    hooks = {"decoder.blocks.1.output": lambda x: seen.append(x.numpy())}
    run = train(book, SMALL | {"train.steps": 1, "train.batch_size": 3}, hooks=hooks)
    units = seen[0] / np.linalg.norm(seen[0], axis=-1, keepdims=True)
    cosines = (units @ units.transpose(0, 2, 1))[:, ~np.eye(8, dtype=bool)]
    assert run.diagnostics[0]["token_similarity"][1] == pytest.approx(cosines.mean(), abs=1e-5)
