"""Time whole commands on Tiny Shakespeare, in turn with PyTorch.

fast:   configs/shakespeare-fast.yaml on five seeds, against PyTorch's 2,000 steps of `tiny`.
best:   the same for configs/shakespeare-best.yaml.
warmup: configs/experiments/warmup.yaml against torch_stability.py, one run on each core.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def timed(*command: object) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([str(word) for word in command], capture_output=True, check=True, text=True)
    return time.perf_counter() - start, done.stdout


def recipe(name: str, text: Path, scratch: Path) -> None:
    print(
        "| Seed | Validation loss | Seconds | PyTorch's 2,000 steps, seconds | Times as fast |\n|---|---|---|---|---|"
    )
    for seed in range(101, 106):
        _, line = timed(sys.executable, ROOT / "tests/bench/torch_step.py", "tiny", "--seconds", 2)
        theirs = 2 * json.loads(line)["step_ms"]
        settings = [ROOT / f"configs/shakespeare-{name}.yaml", f"data.path={text}", f"seed={seed}"]
        ours, _ = timed(ROOT / "build/tapeformer", "train", *settings, "--out", scratch / str(seed))
        loss = json.loads((scratch / str(seed) / "summary.json").read_text())["val_loss"]
        print(f"| {seed} | {loss:.3f} | {ours:.2f} | {theirs:.0f} | {theirs / ours:.1f} |")


def warmup(text: Path, scratch: Path) -> None:
    sweep = [ROOT / "configs/experiments/warmup.yaml", f"data.path={text}", "--out", scratch]
    ours, table = timed(ROOT / "build/tapeformer", "sweep", *sweep)
    peer = [sys.executable, ROOT / "tests/bench/torch_stability.py", text]
    cells = [
        [*peer, "--placement", placement, "--warmup-steps", steps, "--seed", seed]
        for placement in ("pre", "post", "deepnorm")
        for steps in (0, 150)
        for seed in range(1, 6)
    ]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        lines = [line for _, line in pool.map(lambda cell: timed(*cell), cells)]
    theirs = time.perf_counter() - start
    print(table, *lines, f"{ours:.0f} s against PyTorch's {theirs:.0f} s: {ours / theirs:.0%}", sep="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["fast", "best", "warmup"])
    parser.add_argument("text", type=Path, help="Tiny Shakespeare's input.txt")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.what == "warmup":
            warmup(args.text, Path(scratch))
        else:
            recipe(args.what, args.text, Path(scratch))


if __name__ == "__main__":
    main()
