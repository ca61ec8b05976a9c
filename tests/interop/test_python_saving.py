"""From Python, whatever ends a run saves it first, and every weight that it uses is saved."""

import signal
import subprocess
import sys
import types

import pytest
import tapeformer
from package import TINY, own_folders, train, weights  # noqa: F401
from tapeformer import nn

ENDLESS = {"train.steps": 10**9, "train.checkpoint_every": 0, "train.eval_every": 0, "train.threads": 1}
SIGNALLED = f"""
import os, signal, sys, threading, time, tapeformer
text, call, number, handled = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4] == "True"
signal.signal(number, (lambda *_: os._exit(7)) if handled else signal.SIG_DFL)
def send(log):
    while not (os.path.exists(log) and os.path.getsize(log)):
        time.sleep(0.01)
    os.kill(os.getpid(), number)
threading.Thread(target=send, args=["seed=1/metrics.jsonl"], daemon=True).start()
if call == "train":
    tapeformer.train({TINY}, {ENDLESS}, "seed=1", data=text, hooks={{"decoder.output": lambda x: None}})
else:
    tapeformer.sweep({{"set": {TINY}, "grid.seed": [1]}}, {ENDLESS}, ".", data=text)
"""


@pytest.fixture
def short_text(tmp_path):
    (tmp_path / "short.txt").write_text("the cat sat on the mat. " * 100)
    return tmp_path / "short.txt"


@pytest.mark.parametrize(
    ("call", "number", "handled"),
    [
        ("train", signal.SIGTERM, False),
        ("train", signal.SIGHUP, False),
        ("train", signal.SIGUSR1, False),
        ("train", signal.SIGTERM, True),
        ("sweep", signal.SIGTERM, False),
        ("sweep", signal.SIGHUP, True),
    ],
)
def test_a_signal_saves_and_then_has_its_usual_effect(short_text, call, number, handled):
    arguments = map(str, [short_text, call, int(number), handled])
    done = subprocess.run([sys.executable, "-c", SIGNALLED, *arguments], capture_output=True, text=True)
    assert done.returncode == (7 if handled else -number), done.stderr
    run = tapeformer.Run("seed=1")
    assert run.summary["steps"] == run.metrics[-1]["step"] > 0 and weights(run)


def test_a_signal_that_the_caller_ignores_does_not_stop_the_run(short_text):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run = train(short_text, callbacks=lambda _: signal.raise_signal(signal.SIGHUP))
    finally:
        assert signal.signal(signal.SIGHUP, before) == signal.SIG_IGN
    assert run.summary["status"] == "completed"


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_an_error_in_a_block_saves_the_finished_steps(short_text, error):
    steps = []

    @tapeformer.block("slips")
    class Slips(nn.Module):
        def __init__(self, config):
            self.ffn = nn.FeedForward(config)

        def forward(self, x):
            if len(steps) == 6:
                raise error
            return x + self.ffn(x)

    with pytest.raises(error):
        train(short_text, {"model.block": "slips"}, "a", callbacks=steps.append)
    assert tapeformer.Run("a").summary["steps"] == 6
    steps.clear()
    resumed = train(short_text, {"model.block": "slips"}, "a", resume=True)
    assert weights(resumed) == weights(train(short_text, {"model.block": "slips"}))


def test_a_layer_that_no_checkpoint_would_hold_is_refused(short_text):
    class Block(nn.Module):
        def __init__(self, config, use):
            self.ffn, self.use = nn.FeedForward(config), use
            self.hidden = types.SimpleNamespace(norm=nn.Norm(config))

        def forward(self, x):
            return self.use(self, x + self.ffn(x))

    for use in [
        lambda _, x: nn.Linear(32, 32)(x),
        lambda _, x: nn.Linear(32, 32).initialize()(x),
        lambda _, x: x + nn.Embedding(1, 32)([0]),
        lambda block, x: block.hidden.norm(x),
    ]:
        tapeformer.block("late")(lambda config, use=use: Block(config, use))
        with pytest.raises(tapeformer.Error, match="Make it in __init__"):
            train(short_text, {"model.block": "late"})
    tapeformer.block("late")(lambda config: Block(config, lambda _, x: nn.Dropout(0.1)(x)))
    assert train(short_text, {"model.block": "late"}).summary["status"] == "completed"


def test_a_runs_config_can_be_trained_from_anywhere(short_text):
    run = train(short_text)
    assert run.config["data.path"] == str(short_text)
    assert weights(tapeformer.train(run.config, quiet=True)) == weights(run)
