"""Objectives written in Python."""

import csv
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tapeformer
import torch
import torch_model
from conftest import ROOT
from package import TINY, own_folders, python, weights  # noqa: F401
from tapeformer import Batch, Example, InputError, Var, nn, ops

SECTION = (ROOT / "docs/extending.md").read_text().split("## Your own objective")[1].split("\n## ")[0]
DISTILL, DPO, FOCAL, _ = re.findall(r"```python\n(.*?)```", SECTION, re.S)
TEXT = " ".join(f"Hello {i * i % 97} say yes no" for i in range(400))
PAIRS = [
    {"prompt": f"say {i * i}", "chosen": "yes" + " yes" * (i % 3), "rejected": "no " * (1 + i % 4)} for i in range(40)
]
QUICK = {"train.threads": 1, "train.steps": 6, "schedule.warmup_steps": 0}
PLAIN_SGD = {"optimizer.name": "sgd", "optimizer.momentum": 0, "optimizer.weight_decay": 0, "optimizer.clip_norm": 0}
COPY = """
import tapeformer
from tapeformer import ops

@tapeformer.objective("copy", base="next_token")
class Copy(tapeformer.Objective):
    def token_loss(self, logits, chunk):
        return ops.cross_entropy(logits, chunk.targets)
"""


def train(settings, out=None, data=None, **options):
    return tapeformer.train(TINY, QUICK | settings, out, data=data or [TEXT], quiet=True, **options)


def register(name, base="next_token", keys=None, **members):
    return tapeformer.objective(name, base=base, keys=keys)(type("Mine", (tapeformer.Objective,), members))


def without(record, *names):
    return {name: value for name, value in record.items() if name not in names and not name.startswith("train_")}


@pytest.fixture
def dpo():
    """The class of the docs, and settings that tune a small chat model with it."""
    scope = {"__name__": "docs"}
    exec(DPO.split("\nsettings =")[0], scope)
    chats = [
        {"prompt": f"Hello {row['prompt']}", "completion": row[side]}
        for row in PAIRS
        for side in ("chosen", "rejected")
    ]
    train({"objective.kind": "chat", "model.context": 96}, "runs/chat", chats)
    return scope["Dpo"], {
        "init_from": "runs/chat",
        "objective.kind": "my_dpo",
        "objective.beta": 0.5,
        "model.context": 96,
    }


def test_the_dpo_of_the_docs_runs_and_its_model_needs_no_class(dpo):
    Path("preferences.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PAIRS))
    assert python(DPO.replace("my_dpo", "dpo")).splitlines()[0].startswith("1.0")  # in place of the built-in one
    first = next(line for line in tapeformer.Run("runs/chat-1").metrics if line["step"] == 1)
    assert (first["loss"], first["margin"]) == pytest.approx((math.log(2), 0), abs=1e-2)
    python(
        "import tapeformer; model = tapeformer.load('runs/chat-1'); model.save('a.ckpt');"
        "model.chat('Hello', tokens=3); model.predict(['Hello'], tokens=2); tapeformer.export('a.ckpt', 'hf', 'hf');"
        "assert tapeformer.load('a.ckpt').config['objective.beta'] in (0.2, '0.2');"
        "tapeformer.report(['runs/chat', 'runs/chat-1'])"
    )
    assert tapeformer.load("hf").config["objective.kind"] == "chat"


def test_the_distillation_of_the_docs_runs_in_a_sweep():
    Path("book.txt").write_text(TEXT)
    Path("quickstart").write_text(json.dumps(TINY | {"train": {"steps": 3, "batch_size": 4, "precision": "f32"}}))
    train({}, "runs/book", "book.txt")
    table = python(DISTILL)
    assert "alone" in table and "taught" in table and "failed" not in table
    summaries = [json.loads(file.read_text()) for file in Path("runs/distill").rglob("summary.json")]
    assert len(summaries) == 6 and sum("val_kl" in each and "val_objective" in each for each in summaries) == 3
    assert "The lowest validation loss" in Path("runs/distill/report.html").read_text()
    with pytest.raises(AssertionError, match="code of the objective 'my_distill' has changed"):
        python(DISTILL.replace("self.temperature**2", "self.temperature"))


def test_the_cpp_of_the_docs_is_that_of_the_tested_project():
    source = "".join((ROOT / "tests/examples/own_objectives/objectives.cpp").read_text().split())
    for part in re.search(r"```cpp\n(.*?)```", SECTION, re.S)[1].split("...\n"):
        assert "".join(part.split()) in source


@pytest.mark.parametrize(
    "cut", [{}, {"train.micro_batch_size": 3, "train.recompute": True}, {"train.micro_batch_tokens": 150}]
)
def test_dpo_has_the_losses_and_gradients_of_pytorch(dpo, cut):
    cls, settings = dpo
    seen, example = [], cls.example
    cls.example = lambda self, row: seen.append(example(self, row)) or seen[-1]
    settings |= (
        PLAIN_SGD | cut | {"train.steps": 2, "train.batch_size": 8, "optimizer.lr": 0.05, "schedule.decay": "constant"}
    )
    run = train(settings, "run", PAIRS[:8], validation=PAIRS[8:10])

    start = {name: torch.tensor(value) for name, value in tapeformer.load("runs/chat").parameters().items()}
    config = {key.removeprefix("model."): value for key, value in run.config.items() if key.startswith("model.")}
    ours = {name: value.clone().requires_grad_() for name, value in start.items()}

    def log_prob(parameters, example):
        batch = [{"tokens": example.tokens, "targets": example.targets, "source": [], "prefix": 0, "positions": []}]
        mean = torch_model.Model(config, parameters).loss(batch, {"label_smoothing": 0, "z_loss": 0})
        return -mean * sum(target != -1 for target in example.targets)

    assert run.model.decode([target for target in seen[0][0].targets if target != -1]).startswith("yes")
    for line in run.metrics[-2:]:
        rewards = torch.stack(
            [torch.stack([log_prob(ours, e) - log_prob(start, e) for e in pair]) for pair in seen[:8]]
        )
        margins = 0.5 * (rewards[:, 0] - rewards[:, 1])
        loss = -torch.nn.functional.logsigmoid(margins).mean()
        assert (line["loss"], line["margin"]) == pytest.approx((loss.item(), margins.mean().item()), abs=1e-4)
        gradients = torch.autograd.grad(loss, list(ours.values()))
        ours = {
            name: (ours[name] - 0.05 * step).detach().requires_grad_()
            for name, step in zip(ours, gradients, strict=True)
        }
    for name, value in tapeformer.load("run/last.ckpt").parameters().items():
        moved = (ours[name] - start[name]).detach()
        assert (torch.tensor(value) - start[name] - moved).norm() <= 2e-3 * moved.norm() + 1e-6, name


@pytest.mark.parametrize("vocabulary", [30, 17_000])
def test_log_probs_have_the_gradients_of_pytorch_in_one_chunk_and_two(vocabulary):
    model = tapeformer.Model({"model": {"layers": 1, "heads": 1, "width": 8, "context": 200, "vocab_size": vocabulary}})
    random = np.random.default_rng(1)
    batch = Batch(Example(*random.integers(-1, vocabulary, (2, length)).clip([[0], [-1]])) for length in (200, 120))
    assert batch.lengths.tolist() == [200, 120] and (batch.targets[1, 120:] == -1).all()
    scales = random.normal(size=(2, 200)).astype(np.float32)
    with tapeformer.Tape() as tape:
        log_probs = model.log_probs(batch)
        loss = (log_probs * scales).sum()
    tape.backward(loss)

    config = {key.removeprefix("model."): value for key, value in model.config.items() if key.startswith("model.")}
    leaves = {name: torch.tensor(value).requires_grad_() for name, value in model.parameters().items()}
    logits = torch.stack(
        [
            torch_model.Model(config, leaves).logits({"tokens": row.tolist(), "source": [], "positions": []})
            for row in batch.tokens
        ]
    )
    targets = torch.from_numpy(batch.targets.astype(np.int64))
    theirs = -torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, ignore_index=-1, reduction="none")
    np.testing.assert_allclose(log_probs.numpy(), theirs.detach(), atol=1e-4)
    (theirs * torch.from_numpy(scales)).sum().backward()
    for name, variable in model.variables().items():
        assert (torch.from_numpy(variable.grad) - leaves[name].grad).norm() <= 1e-4 * leaves[name].grad.norm() + 1e-6, (
            name
        )


@pytest.mark.parametrize("rank", [0, 2])
def test_the_initial_model_is_the_same_after_resuming(dpo, rank):
    settings = dpo[1] | {"lora.rank": rank, "model.dropout": 0.1, "optimizer.lr": 1e-2}
    whole = train(settings, "whole", PAIRS)
    train(settings, "parts", PAIRS, stop_after=3)
    shutil.copytree("parts", "later")
    parts = train(settings, "parts", PAIRS, resume=True)
    assert weights(parts) == weights(whole) and whole.summary["val_margin"] > 0.1
    scores = whole.model.evaluate()
    assert scores["margin"] == pytest.approx(whole.summary["val_margin"], abs=1e-3) and "perplexity" not in scores
    assert (whole.summary["main_metric"], whole.summary["outcome"]) == ("accuracy", "trained")
    if rank == 0:
        shutil.copy("whole/last.ckpt", "runs/chat/best.ckpt")
        with pytest.raises(InputError, match="has changed since the run began"):
            train(settings, "later", PAIRS, resume=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_copy_of_next_token_gives_the_same_run(ranks):
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"] if ranks > 1 else []
    launcher += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"] if launcher else []
    if launcher and not shutil.which("mpirun"):
        pytest.skip("there is no MPI")
    Path("book.txt").write_text(TEXT)
    Path("tiny.yaml").write_text(json.dumps(TINY))
    Path("mine.py").write_text(COPY + "import tapeformer.__main__\ntapeformer.__main__.main()")
    start = [*launcher, sys.executable, "mine.py", "train", "tiny.yaml", "data.path=book.txt", "train.threads=1"]
    start += ["model.dropout=0.1", "diagnostics.every=3", "train.micro_batch_size=1"]
    for words in (
        "--out ours",
        "objective.kind=copy --out copy --stop-after 5",
        "objective.kind=copy --out copy --resume",
    ):
        done = subprocess.run([*start, *words.split()], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    ours, copy = tapeformer.Run("ours"), tapeformer.Run("copy")
    assert [without(line, "tokens_per_s", "val_objective") for line in copy.metrics] == [
        without(line, "tokens_per_s") for line in ours.metrics
    ]
    assert copy.summary["val_objective"] == pytest.approx(ours.summary["val_loss"], abs=1e-5)
    assert copy.diagnostics == ours.diagnostics and weights(copy) == weights(ours)
    assert copy.model.generate("Hello", 20) == ours.model.generate("Hello", 20)


def test_rows_of_your_own_with_values_and_another_model_as_a_constant(capfd):
    teacher = train({"data.tokenizer": "byte"}, "teacher").model
    made, kept = [], []

    def example(self, row):
        ids = self.encode(row["text"])
        return Example(ids[:-1], ids[1:], values={"reward": row["reward"]}) if row["reward"] else None

    def loss(self, model, batch):
        kept[:] = model, batch
        constants = teacher.log_probs(batch), teacher(batch), teacher([1, 2]), model.initial(batch)
        assert not any(constant.requires_grad for constant in constants)
        first, second = model.log_probs(batch), model.log_probs(batch)
        apart = np.abs(first.numpy() - second.numpy()).sum(-1) > 0
        return -(first + second).sum(-1) * batch.values["reward"], {"reward": batch.values["reward"], "apart": apart}

    members = {"example": example, "loss": loss, "__init__": lambda self, config: made.append(self)}
    register("weighted", columns=("text", "reward"), **members)
    rows = [{"text": f"row {i} " * (9 if i == 7 else 2), "reward": 2 * (i % 10 != 0)} for i in range(40)]
    settings = {"objective.kind": "weighted", "data.tokenizer": "byte", "model.dropout": 0.2}
    run = tapeformer.train(TINY, QUICK | settings, "run", data=rows, validation=[{"text": "last", "reward": 1}])
    said = "".join(capfd.readouterr())
    assert "skipped 4 rows" in said and "left out 1 row" in said and len(made) == 1
    assert (run.metrics[0]["reward"], run.metrics[0]["apart"], run.summary["val_apart"]) == (2, 1, 0)
    assert run.summary["outcome"] == "unjudged"
    assert "are not ranked" in tapeformer.report([run, "teacher"])._repr_html_()
    shown = tapeformer.preview(TINY, settings, data=rows)
    assert shown["columns"] == {"text": "text", "reward": "reward"} and shown["examples"][0].startswith("r⟦ow")

    model, batch = kept
    with pytest.raises(InputError, match="only during that call"):
        model.log_probs(batch)
    assert teacher.log_probs(batch).shape == batch.targets.shape
    with pytest.raises(InputError, match="inside an objective's `loss`"):
        _ = teacher.initial


def test_the_base_pairs_lays_out_answers_for_two_stacks():
    register(
        "again",
        "pairs",
        columns=("source", "target"),
        example=lambda self, row: self.answer(row["source"], row["target"]),
    )
    rows = [{"source": row["prompt"], "target": row["chosen"]} for row in PAIRS]
    settings = {"model.family": "encoder_decoder", "data.tokenizer": "byte", "train.batch_size": 8}
    own, base = (
        train(settings | {"objective.kind": kind}, kind, rows[:8], validation=rows[8:]) for kind in ("again", "pairs")
    )
    assert own.summary["val_loss"] == pytest.approx(base.summary["val_loss"], abs=1e-4)


def cross_entropy(self, logits, chunk):
    return ops.cross_entropy(logits, chunk.targets)


def test_a_key_that_nothing_reads_is_refused():
    register("lazy", keys={"weight": 1.0}, token_loss=cross_entropy)
    for key in ("z_loss", "label_smoothing", "mask_rate", "weight"):
        with pytest.raises(InputError, match=f"lazy never reads objective.{key}"):
            train({"objective.kind": "lazy", f"objective.{key}": 0.25}, "run")
    register(
        "late",
        __init__=lambda self, config: setattr(self, "config", config),
        token_loss=lambda self, logits, chunk: cross_entropy(self, logits, chunk) * (1 + self.config.z_loss),
    )
    register("same", main_metric="accuracy")
    for kind in ("late", "same"):
        assert train({"objective.kind": kind, "objective.z_loss": 0.25}, kind).summary["status"] == "completed"


def test_a_run_resumes_only_on_its_base_and_without_the_class_is_scored_by_that():
    rows = [{"source": row["prompt"], "target": row["chosen"]} for row in PAIRS]
    settings = {"objective.kind": "moved", "data.tokenizer": "byte", "model.context": 64}
    cls = register("moved", "pairs", columns=("source", "target"), example=lambda self, row: self.answer("a", "b"))
    train(settings, "run", rows, stop_after=2)
    tapeformer.objective("moved", base="chat")(cls)
    with pytest.raises(InputError, match="base was pairs and is now chat"):
        train(settings, "run", rows, resume=True)
    Path("rows.jsonl").write_text(json.dumps(rows[0]))
    command = [sys.executable, "-m", "tapeformer", "eval", "run", "--data", "rows.jsonl"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "moved is not registered, so its base, pairs, scores the model" in done.stderr


def test_a_loss_that_the_objective_adds_is_the_same_however_the_step_is_cut():
    def added(self, model, batch):
        losses = -model.log_probs(batch).mean(-1)
        ops.add_loss(losses.mean(), 2)
        return losses

    register("added", loss=added)
    register("tripled", loss=lambda self, model, batch: -3 * model.log_probs(batch).mean(-1))
    wanted = train({"objective.kind": "tripled"}, "tripled").metrics[0]
    for size in (1, 3):
        line = train({"objective.kind": "added", "train.micro_batch_size": size}, f"cut{size}").metrics[0]
        assert (line["grad_norm"], line["auxiliary_loss"]) == pytest.approx(
            (wanted["grad_norm"], 2 * line["loss"]), rel=1e-4
        )


@pytest.mark.parametrize(("name", "yes", "no"), [("a.csv", "True", "False"), ("a.tsv", "TRUE", "false")])
def test_a_table_gives_numbers_and_bools_and_keeps_what_was_typed(name, yes, no, capfd):
    header = ("code", "answer", "good", "reward", "mixed")
    cells = [(f"{i:03}", f"{i}.50", yes if i % 2 else no, f"{i - 3}", "x" if i == 39 else "1") for i in range(40)]
    with open(name, "w", newline="") as file:
        lacking = [("098", "1", yes, "NaN", "1"), ("099", "1", yes, "", "1")]
        csv.writer(file, delimiter="," if name == "a.csv" else "\t").writerows([header, *cells, *lacking])
    seen = {}

    def example(self, row):
        typed = cells[int(row["code"])]
        assert tuple(f"{row[column]}" for column in header) == typed
        assert self.encode(row["answer"]) == self.encode(typed[1])
        assert self.answer(row["good"], row["answer"]) == self.answer(typed[2], typed[1])
        seen[row["code"]] = (row["answer"], bool(row["good"]), row["reward"], row["mixed"])
        return self.answer(row["code"], row["answer"])

    register("typed", "pairs", columns=header, example=example, loss=lambda s, model, b: -model.log_probs(b).sum(-1))
    tapeformer.train(TINY, QUICK | {"objective.kind": "typed", "model.context": 64}, "run", data=name)
    assert seen == {f"{i:03}": (i + 0.5, i % 2 == 1, i - 3, cells[i][4]) for i in range(40)}
    said = "".join(capfd.readouterr())
    assert "left out 2 rows with no reward" in said and "(unjudged)" in said and "guessing" not in said


def test_a_classifiers_own_loss_keeps_the_bases_metrics():
    exec(FOCAL, {"__name__": "docs", "tapeformer": tapeformer, "ops": ops})
    register("plain", "classify", loss=lambda s, model, batch: ops.cross_entropy(model(batch), batch.targets[:, 0]))
    register("by_token", "classify", token_loss=cross_entropy)
    rows = [{"text": f"{'ab'[i % 2]} {i}", "label": "ab"[i % 2]} for i in range(60)]
    base, plain, focal = (
        train({"objective.kind": kind, "model.family": "encoder"}, kind, rows).summary
        for kind in ("classify", "plain", "focal")
    )
    assert plain["main_metric"] == focal["main_metric"] == "accuracy" and focal["val_loss"] < plain["val_loss"]
    assert (plain["val_accuracy"], plain["val_loss"]) == pytest.approx((base["val_accuracy"], base["val_loss"]), 1e-4)
    with pytest.raises(InputError, match="Define `loss`"):
        train({"objective.kind": "by_token", "model.family": "encoder"}, data=rows)


def holding(make):
    return {"__init__": lambda self, config: setattr(self, "own", make()), "token_loss": cross_entropy}


def with_a_late_weight(self, logits, chunk):
    self.kept = logits
    return cross_entropy(self, logits * vars(self).setdefault("late", Var([1.0], requires_grad=True)), chunk)


ROWS = {"columns": ("text",), "example": lambda self, row: Example([1, 2], [2, 3])}
MISTAKES = {
    "Did you mean `token_loss`": {"token_losses": cross_entropy},
    "Did you mean `main_metric`": {"token_loss": cross_entropy, "main_metrics": "accuracy"},
    "`compute_loss`, which a run does not call": ROWS | {"compute_loss": cross_entropy},
    "overrides nothing": {},
    "self.own of the objective 'wrong' has weights": holding(lambda: Var([1.0], requires_grad=True)),
    "self.own.0 of the objective 'wrong' has weights": holding(lambda: [nn.Linear(2, 2)]),
    "self.late of the objective 'wrong' has weights": {"token_loss": with_a_late_weight},
    "return that from token_loss": {"token_loss": lambda self, x, chunk: ops.add_loss(x.mean()) or x.sum(-1)},
    "Keep one": {"loss": cross_entropy, "token_loss": cross_entropy},
    "both `columns` and `example`": {"columns": ("text",)},
    r"must return a Var of \[\d+\], with one loss for each target": {"token_loss": lambda s, x, c: x.sum()},
    "with one loss for each row": {"loss": lambda self, model, batch: model.log_probs(batch)},
    "has no gradient": {"loss": lambda self, model, batch: tapeformer.Var(model.log_probs(batch).numpy()).sum(-1)},
    "must depend on its logits": {"token_loss": lambda self, x, chunk: tapeformer.Var(x.numpy()).sum(-1)},
    "the metric 'a' must be": {"token_loss": lambda self, x, chunk: (x.sum(-1), {"a": 1.0})},
    "cannot be called 'lr'": {"token_loss": lambda self, x, chunk: (x.sum(-1), {"lr": x.sum(-1)})},
    "gives no metric of that name": {"main_metric": "reward"},
    "baseline_loss is the base's": {"baseline_loss": 1.0},
    "It reads a tapeformer.Batch": {"loss": lambda self, model, batch: model.generate("Hello")},
    "the other model has 256 tokens": {"token_loss": lambda self, x, chunk: chunk.logits(tapeformer.load("bytes"))},
    "outside the vocabulary": ROWS | {"example": lambda self, row: Example([1, 9999], [2, 3])},
    "one target for each": ROWS | {"example": lambda self, row: Example([1, 2], [2])},
    "only `loss` takes more than one": ROWS | {"example": lambda self, row: (Example([1], [2]),) * 2},
    "only the bases chat and pairs": ROWS | {"example": lambda self, row: self.answer("a", "b")},
    "none to learn from": ROWS | {"example": lambda self, row: None},
    "encode works only inside": ROWS | {"__init__": lambda self, config: self.encode("a") and None},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    if "other model" in message:
        train({"data.tokenizer": "byte", "train.steps": 1}, "bytes")
    with pytest.raises(InputError, match=message):
        register("wrong", **MISTAKES[message])
        train({"objective.kind": "wrong"}, data=TEXT.split("say"))
