"""What the tests of the Python package share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tapeformer

TINY = {
    "model": {"layers": 2, "heads": 2, "width": 32, "context": 32},
    "train": {"steps": 12, "batch_size": 4, "eval_every": 4, "log_every": 1, "precision": "f32"},
}


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(tapeformer.__file__).parents[1]), prepend=os.pathsep)


def train(data, settings=None, out=None, **options):
    return tapeformer.train(TINY, settings, out, data=data, quiet=True, **options)


def weights(run):
    return {name: array.tobytes() for name, array in tapeformer.load(run.folder / "last.ckpt").parameters().items()}


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
