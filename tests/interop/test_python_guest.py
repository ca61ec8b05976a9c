"""The package shares a process with other people's code, and must never crash it."""

import contextlib
import gc
import operator
import random
import re
import threading

import nbclient
import nbformat
import numpy as np
import pytest
import tapeformer
from conftest import ROOT
from package import own_folders, python, train  # noqa: F401
from tapeformer import Tape, Var, nn, ops

SMALL = {"model": {"layers": 1, "heads": 2, "width": 8, "context": 8, "vocab_size": 10}}
CAUGHT = (tapeformer.Error, TypeError, ValueError, IndexError, MemoryError)


def test_wrong_arguments_raise_and_never_crash(text_file):
    choose = random.Random(1)
    model, pair = train(text_file).model, tapeformer.Model(SMALL | {"model.family": "encoder_decoder"})
    config = nn.Config(width=4, heads=2, positions="rope")
    shapes = [(), (1,), (4,), (2, 4), (4, 4), (1, 2, 4), (2, 2, 4), (1, 2, 2, 2), (2, 3, 1, 4), (1,) * 6]
    junk = [None, "they", "", b"x", "\ud800", -1, 0, 1, 2, 2**31, -(2**70), 0.5, np.nan, np.inf, 1j, True, object()]
    junk += [[], [[]], [1, [2]], [None], ["a", [1]], {}, {1: 2}, (), ..., slice(1, 0), slice(None, None, 2), (0, ...)]
    junk += [np.zeros((0, 4)), np.zeros((1,) * 7), np.full(2, 2**40), np.full((2, 2), -5), np.arange(99), config]
    sites = ["decoder.blocks.0.output", "*", "*.pattern", "decoder.blocks.9.input", "head.logits", "", "[", 3]

    def value():
        shape = choose.choice(shapes)
        return choose.choice(
            [
                lambda: choose.choice(junk),
                lambda: Var(np.ones(shape), requires_grad=True),
                lambda: Var(np.ones(shape), requires_grad=True),
                lambda: np.full(shape, choose.choice([0, 1, 3, 9, -1])),
            ]
        )()

    functions = [getattr(ops, name) for name in ops.__all__ if name not in ("custom", "gradient_error")]
    functions += [operator.add, operator.matmul, operator.truediv, Var, Var.__getitem__, Var.__pow__, Var.item]
    functions += [Var.reshape, Var.transpose, Var.sum, Var.mean, Var.__len__, tapeformer.Optimizer, tapeformer.load]
    functions += [nn.Attention(config), nn.Attention(config, cross=True), nn.FeedForward(config), nn.Norm(4)]
    functions += [nn.Linear(4, 2), nn.Embedding(4, 2), nn.Dropout(0.5), model, model.decode, model.encode]
    functions += [
        model.embed,
        model.fill,
        model.translate,
        ops.custom(lambda *x: (value(), lambda _: value())),
        lambda x: model.generate(x, 2),
        lambda x: model.generate("a", 2, temperature=x),
        lambda x: model.assign({"decoder.final_norm.bias": x}),
        lambda x: model.activations(x, choose.choice(sites)),
        lambda x: model([1, 2], hooks={choose.choice(sites): lambda _: x}),
        lambda x, y: pair(x, decoder_ids=y),
        lambda x, y: nn.Linear(x, y)([1.0]) if max(np.size(x), np.size(y)) == 1 and x != 2**31 != y else None,
        lambda x: tapeformer.Model(SMALL | {choose.choice(["model.window", "model.heads", "seed"]): x}),
    ]
    worked = 0
    for _ in range(20_000):
        with contextlib.suppress(*CAUGHT), Tape() as tape:
            result = choose.choice(functions)(*(value() for _ in range(choose.choice([1, 1, 2, 2, 3]))))
            worked += 1
            if isinstance(result, Var):
                tape.backward(result.sum())
    assert 2_000 < worked < 18_000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([10]), "the id 10 is not one of the 10 tokens"),
        (lambda model: model.logits([0.5]), "whole numbers"),
        (lambda model: model.logits([1] * 9), "model.context is 8"),
        (lambda model: model.logits("text"), "no tokenizer"),
        (lambda model: model.activations([1], "decoder.blocks.1.output"), "no site decoder.blocks.1.output"),
        (lambda model: model.logits([1], hooks={"*.ffn.output": lambda x: x[0]}), "returned the shape"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(CAUGHT, match=message):
        call(tapeformer.Model(SMALL))


def test_objects_may_be_dropped_in_any_order():
    for seed in range(20):
        model = tapeformer.Model(SMALL)
        with Tape() as tape:
            loss = model([1, 2, 3], hooks={"*.ffn.output": lambda x: x * 2}).sum()
        held = [model, tape, loss, tapeformer.Optimizer(model), model.variables(), model.parameters()]
        del model, tape, loss
        random.Random(seed).shuffle(held)
        while held:
            held.pop()
            gc.collect(0)
            kinds = {type(each): each for each in held}
            with contextlib.suppress(KeyError, tapeformer.Error):
                kinds[Tape].backward(kinds[Var])
            with contextlib.suppress(KeyError, tapeformer.Error):
                assert kinds[tapeformer.Optimizer].step() > 0
    outer, inner = Tape().__enter__(), Tape().__enter__()
    with pytest.raises(tapeformer.Error, match="after those opened within it"):
        outer.__exit__()
    inner.__exit__()
    outer.__exit__()


def test_other_threads_run_while_it_trains(text_file):
    started, seen = threading.Event(), threading.Event()
    watcher = threading.Thread(target=lambda: (started.wait(), seen.set()))
    watcher.start()
    run = train(text_file, {"train.steps": 100_000}, callbacks=lambda _: started.set() or not seen.is_set())
    assert run.summary["status"] == "interrupted"


BESIDE_TORCH = """
import importlib, multiprocessing, signal, sys
for name in sys.argv[1:3]:
    importlib.import_module(name)
import numpy, tapeformer, torch
torch.set_num_threads(2)
handlers = [signal.getsignal(number) for number in range(1, 32)]
settings = {"data.path": sys.argv[3], "train.steps": 3}
first = tapeformer.train("quickstart", settings)
tapeformer.train("quickstart", settings | {"train.threads": 1})
model = tapeformer.load(first)
text = model.generate("they", 20)
assert (torch.full([1 << 20], 1e-38) * 0.01).min() > 0 and numpy.float32(1e-38) * numpy.float32(0.01) > 0
assert torch.get_num_threads() == 2 and handlers == [signal.getsignal(number) for number in range(1, 32)]
assert (torch.ones(300, 300) @ torch.ones(300, 300)).min() == 300
assert tapeformer.train("quickstart", settings).summary["val_loss"] == first.summary["val_loss"]
child = multiprocessing.get_context("fork").Process(target=model.logits, args=(["they" * 10] * 8,))
child.start()
child.join(60)
assert child.exitcode == 0
unfinished = model.stream("they", 10**9)
next(unfinished)
print(first.summary["val_loss"], ascii(text))
"""


def test_it_works_beside_pytorch_in_either_order(text_file):
    first = python(BESIDE_TORCH, "torch", "tapeformer", text_file)
    assert first == python(BESIDE_TORCH, "tapeformer", "torch", text_file)


def test_importing_it_loads_no_large_library():
    loaded = python("import sys, tapeformer; print(*sys.modules)").split()
    assert not {"numpy", "torch", "tokenizers", "huggingface_hub", "jinja2", "pyarrow", "yaml"} & set(loaded)


def execute(name):
    notebook = nbformat.read(ROOT / "docs/notebooks" / name, as_version=4)
    nbclient.NotebookClient(notebook, timeout=900).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return "".join(output.get("text") or output["data"].get("text/html", "") for output in outputs)


def test_the_notebook_shows_that_only_post_norm_needs_a_warm_up():
    shown = execute("own_block.ipynb")
    losses = [float(loss) for loss in re.findall(r"warm-up +\d+  (\d\.\d+) ", shown)]
    pre, post, parallel = (without - with_warm_up for without, with_warm_up in np.reshape(losses, (3, 2)))
    assert post > 0.2 > max(pre, parallel)
    assert '<progress value="6" max="6"' in shown and "<iframe" in shown


def test_the_notebook_finds_gpt2s_induction_heads():
    shown = execute("induction_heads.ipynb")
    scores = dict(re.findall(r"head (\S+) scores (\S+)", shown))
    assert scores.keys() == {"5.5", "6.9", "7.10", "5.1", "7.2"} and min(map(float, scores.values())) > 0.8
    whole, without, control = map(float, re.findall(r": +(\d+\.\d+)\n", shown)[-3:])
    assert without > 2 * max(whole, control)


@pytest.mark.large
def test_the_notebook_gets_a_better_assistant_at_each_stage():
    shown = execute("assistant.ipynb")
    stages, scores = zip(*re.findall(r"After (\w+), (\d+)% are right", shown), strict=True)
    base, chat, dpo, grpo = map(int, scores)
    assert stages == ("pretraining", "chat", "DPO", "GRPO") and "<iframe" in shown
    assert base + 15 < chat < dpo - 15 and dpo < grpo and grpo >= chat + 30


def test_the_examples_of_the_docs_run(text_file, tmp_path):
    (tmp_path / "book.txt").write_text("Once upon " + text_file.read_text("utf-8"), "utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S))
    assert python(code.replace("300}", "20}") + "print(loss.item() < 0.05)").endswith("True\n")
