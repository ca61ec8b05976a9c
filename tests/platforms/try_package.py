"""Uses an installed package as a new user would, from an empty folder. It needs nothing but the package."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tapeformer

LINE = "the quick brown fox jumps over the lazy dog\n"


def main():
    Path("book.txt").write_text(LINE * 300)
    subprocess.run([sys.executable, "-m", "tapeformer", "doctor"], check=True)

    settings = {"data.path": "book.txt", "model.layers": 2, "model.context": 32, "train.steps": 150}
    run = tapeformer.train("quickstart-modern", settings, out="run", quiet=True)
    assert "brown fox jumps" in run.model.generate("the quick", 30, temperature=0)
    tapeformer.export(run, "gguf", "book.gguf")
    tapeformer.export(run, "hf", "hf")
    assert abs(tapeformer.load("hf").logits("the") - run.model.logits("the")).max() < 1e-4

    plan = {"base": "quickstart-modern", "grid": {"seed": [1, 2]}}
    assert len(tapeformer.sweep(plan, settings | {"train.steps": 5}, out="sweep", quiet=True).runs) == 2

    # An exception crosses from our C++ to Python, and one of the user's crosses back through it.
    for error, action in [
        (tapeformer.InputError, lambda: tapeformer.load("nowhere")),
        (ZeroDivisionError, lambda: run.model.logits("the", hooks={"decoder.output": lambda x: 1 / 0})),
    ]:
        try:
            action()
        except error:
            continue
        raise AssertionError(f"no {error.__name__}")
    print(f"tapeformer {tapeformer.__version__} works")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        main()
