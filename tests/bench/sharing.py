"""Time two and four runs at once, each with the default threads, against one run alone."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def seconds_for(runs: int, command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        started = [
            subprocess.Popen([*command, "--out", f"{scratch}/{run}"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            for run in range(runs)
        ]
        outputs = [process.communicate()[0] for process in started]
        for process, output in zip(started, outputs, strict=True):
            if process.returncode != 0:
                raise SystemExit(output.decode())
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench sharing", description=__doc__)
    parser.add_argument("text", type=Path, help="any text to train on")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--program", type=Path, default=ROOT / "build/tapeformer")
    args = parser.parse_args()
    command = [str(args.program), "train", str(ROOT / "configs/quickstart.yaml"), f"data.path={args.text}"]
    command += ["train.steps=60", "schedule.warmup_steps=5"]
    seconds_for(1, command)  # fills the token cache
    print("| Alone, seconds | Two, times as long | Four |\n|---|---|---|")
    for _ in range(args.trials):
        one, two, four = (seconds_for(runs, command) for runs in (1, 2, 4))
        print(f"| {one:.2f} | {two / one:.2f} | {four / one:.2f} |", flush=True)


if __name__ == "__main__":
    main()
