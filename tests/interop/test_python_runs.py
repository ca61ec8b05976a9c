"""Runs from Python, against the command."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import tapeformer
from conftest import run as run_command
from conftest import tapeformer as command
from package import TINY, own_folders, train, weights  # noqa: F401
from small_models import sentences
from tapeformer import nn


@tapeformer.block("again")
class Again(nn.Module):
    """The standard block, with its names."""

    def __init__(self, config):
        self.attention, self.ffn = nn.Attention(config), nn.FeedForward(config)
        self.attention.norm, self.ffn.norm = nn.Norm(config), nn.Norm(config)
        self.cross_attention = nn.Attention(config, cross=True) if config.cross_attention else None
        if self.cross_attention:
            self.cross_attention.norm = nn.Norm(config)

    def forward(self, x):
        for layer in filter(None, (self.attention, self.cross_attention, self.ffn)):
            x = x + layer(layer.norm(x))
        return x


def test_train_gives_the_commands_bits_and_so_does_the_packages_command(text_file):
    settings = {"data.path": text_file, "train.steps": 10, "model.dropout": 0.1, "optimizer.betas": (0.8, 0.9)}
    run = tapeformer.train("quickstart", settings, out=Path("python"))
    words = [f"data.path={text_file}", "train.steps=10", "model.dropout=0.1", "optimizer.betas=[0.8,0.9]"]
    command("train", "quickstart", *words, "--out", "command")
    run_command(sys.executable, "-m", "tapeformer", "train", "quickstart", *words, "--out", "module")
    for other in map(tapeformer.Run, ("command", "module")):
        assert weights(run) == weights(other)
        assert run.summary["val_loss"] == other.summary["val_loss"] == run.metrics[-1]["val_loss"]
    sample = command("sample", "command", "--prompt", "they", "--tokens", 40, "--seed", 3)
    assert sample == "they" + run.model.generate("they", 40, seed=3) + "\n"
    assert sample == "they" + "".join(run.model.stream("they", 40, seed=3)) + "\n"
    assert run.config["optimizer.betas"] == [0.8, 0.9]


def test_rows_of_any_kind_train_as_their_file_does(text_file, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    texts = text_file.read_text("utf-8").split("\n")[:600]
    Path("rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    expected = weights(train("rows.jsonl"))
    dicts = [{"text": text, "id": np.int64(1)} for text in texts]
    for rows in (texts, iter(texts), np.array(texts), dicts, pandas.DataFrame(dicts)):
        assert weights(train(rows)) == expected
    train(texts, out="halves", stop_after=5)
    assert weights(train(texts, out="halves", resume=True)) == expected
    for wrong, message in (({"train": texts}, "Pick one of"), ([b"x"], "row 0"), (["a", {"text": object()}], "row 1")):
        with pytest.raises(TypeError, match=message):
            train(wrong)


def test_samples_are_on_the_run_and_an_error_in_one_loses_nothing(text_file):
    settings = {"train.sample_prompts": ["they", ""], "model.block": "again"}
    run = train(text_file, settings)
    assert [(line["step"], line["prompt"]) for line in run.samples[:3]] == [(4, "they"), (4, ""), (8, "they")]
    assert run.samples[-1]["text"] == tapeformer.load(run.folder / "last.ckpt").generate("", 32)

    @tapeformer.block("never_one_token")
    class NeverOneToken(Again):
        def forward(self, x):
            assert tuple(x.shape[:2]) != (1, 1)
            return super().forward(x)

    failing = train(text_file, {"train.sample_prompts": "t", "model.block": "never_one_token"})
    assert failing.samples == [] and weights(failing) == weights(run)


def test_callbacks_see_each_step_and_can_stop_the_run(text_file):
    seen = []
    run = train(text_file, callbacks=[seen.append, lambda metrics: np.int64(metrics["step"]) < 5])
    assert (run.summary["status"], run.summary["steps"]) == ("interrupted", 5)
    assert seen == run.metrics and "val_loss" in seen[3]


@pytest.mark.parametrize("place", ["signal", "callback", "hook"])
def test_an_interruption_saves_and_raises(place, text_file):
    calls = iter(range(10**9))

    def interrupt(_):
        if next(calls) == 6:
            if place != "signal":
                raise KeyboardInterrupt
            signal.setitimer(signal.ITIMER_REAL, 0.01)  # it comes while the engine has the thread

    settings = {"train.steps": 600 if place == "signal" else 12, "train.eval_every": 0}
    options = {"hooks": {"decoder.blocks.1.input": interrupt}} if place == "hook" else {"callbacks": interrupt}
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(text_file, settings, "cut", **options)
    assert signal.signal(signal.SIGALRM, before) is signal.default_int_handler
    assert 0 < tapeformer.Run("cut").summary["steps"] < settings["train.steps"]
    assert weights(train(text_file, settings, "cut", resume=True)) == weights(train(text_file, settings))


@pytest.mark.parametrize("settings", [{}, {"train.recompute": True}, {"model.family": "encoder_decoder"}])
def test_a_block_that_repeats_the_standard_one_has_its_losses(settings, text_file):
    ours, standard = train(text_file, settings | {"model.block": "again"}), train(text_file, settings)
    assert weights(ours).keys() == weights(standard).keys()
    assert [line["loss"] for line in ours.metrics] == pytest.approx([line["loss"] for line in standard.metrics], 1e-5)
    assert ours.model.generate("they", 10, temperature=0) == standard.model.generate("they", 10, temperature=0)


def test_a_sweep_takes_a_local_block_and_stores_no_code(text_file):
    rate = 0.25

    @tapeformer.block("gated")
    class Gated(nn.Module):
        def __init__(self, config):
            self.ffn, self.drop = nn.FeedForward(config), nn.Dropout(rate)
            self.gate = nn.Parameter(config.width, value=0.5)

        def forward(self, x):
            return x + self.gate * self.drop(self.ffn(x))

    plan = {"set": TINY, "arms": {"plain": {}, "gated": {"model.block": "gated"}}, "grid": {"seed": [1, 2]}}
    sweep = tapeformer.sweep(plan, data=text_file, out="sweep")
    assert [(row["arm"], row["seed"]) for row in sweep.results] == [(a, s) for a in plan["arms"] for s in (1, 2)]
    alone = train(text_file, {"model.block": "gated", "seed": 2, "train.threads": 1})
    assert weights(sweep.runs[3]) == weights(alone) and "gated" in sweep._repr_html_()
    rate = 0
    assert weights(train(text_file, {"model.block": "gated", "seed": 2, "train.threads": 1})) != weights(alone)
    with pytest.raises(AssertionError, match="no block of that name"):
        run_command(sys.executable, "-m", "tapeformer", "sample", alone.folder)


def test_a_ramp_finds_the_limit_of_a_block_of_the_users_at_a_given_size():
    Path("book.txt").write_text(" ".join(sentences(300)))  # which it learns, as it must to have a rate
    ramp = {"schedule": {"decay": "ramp", "ramp_factor": 1e6, "warmup_steps": 0}, "optimizer.lr": 0.003}
    plan = {"set": TINY, "parameters": 8000, "arms": {"again": {"model.block": "again"}}}
    sweep = tapeformer.sweep(plan, {**ramp, "train.steps": 300, "train.eval_every": 0}, data="book.txt", quiet=True)
    (row,), (run,) = sweep.results, sweep.runs
    assert row["parameters"] == pytest.approx(8000, 0.03)
    assert row["is_lower_bound"] is False
    assert row["largest_stable_lr"] == run.metrics[row["failure_step"] - 2]["lr"]


def test_the_packages_command_sweeps(text_file):
    Path("sweep.yaml").write_text(json.dumps({"set": TINY, "grid": {"seed": [1, 2]}}))
    run_command(sys.executable, "-m", "tapeformer", "sweep", "sweep.yaml", f"data.path={text_file}", "--out", "s")
    assert tapeformer.Run("s/seed=2").summary["status"] == "completed"


def test_probe_report_and_export_give_what_the_commands_do(text_file):
    probe = tapeformer.probe("experiments/signal", {"model.width": 32}, depths=[1, 2], seeds=2)
    printed = command("probe", "experiments/signal", "model.width=32", "--depths", "1,2", "--seeds", 2, "--json")
    assert probe.results == json.loads(printed)
    runs = [train(text_file, {"seed": seed}) for seed in (1, 2)]
    tapeformer.report(runs, "python.html")
    command("report", *(run.folder for run in runs), "--out", "command.html")
    assert Path("python.html").read_bytes() == Path("command.html").read_bytes()
    command("export", runs[0].folder, "--format", "hf", "--out", "command")
    for model in (runs[0], runs[0].model):
        ours = tapeformer.export(model, "hf", "python") / "model.safetensors"
        assert ours.read_bytes() == Path("command/model.safetensors").read_bytes()


def test_mistakes_raise_our_messages():
    with pytest.raises(tapeformer.InputError, match="unknown key 'model.layer'. Did you mean 'model.layers'"):
        tapeformer.train("quickstart", {"model.layer": 2})
    with pytest.raises(ValueError, match="missing.txt"):
        tapeformer.train("quickstart", {"data.path": "missing.txt"})
    assert not Path("runs").exists()
