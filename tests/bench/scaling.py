"""Time a training step on more and more threads, up to the machine's physical cores.

The thread counts take turns, and each time is the median of the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

PROGRAM = Path(__file__).resolve().parents[2] / "build/tapeformer"


def print_scaling(program: list[str], workloads: list[str], rounds: int, counts: list[int] | None = None) -> None:
    def bench(workload: str, threads: int) -> dict[str, Any]:
        command = [*program, "bench", f"bench/{workload}", "--json", "--seconds", "1", f"train.threads={threads}"]
        done = subprocess.run(command, stdout=subprocess.PIPE)
        if done.returncode != 0:
            sys.exit(done.returncode)  # the program has said why
        return dict(json.loads(done.stdout.splitlines()[-1]))

    if not counts:
        cores = bench("tiny", 0)["threads"]
        counts = sorted({min(2**power, cores) for power in range(cores.bit_length() + 1)})
    else:
        counts = sorted({bench("tiny", count)["threads"] for count in counts})  # those that the machine allows
    print("| Workload | " + " | ".join(f"{count} thread{'s' * (count > 1)}, ms" for count in counts) + " |")
    print("|---" * (len(counts) + 1) + "|")
    for workload in workloads:
        times = [[bench(workload, count)["step_ms"] for count in counts] for _ in range(rounds)]
        medians = [statistics.median(column) for column in zip(*times, strict=True)]
        cells = [f"{median:.1f} ({medians[0] / median:.2f}×)" for median in medians]
        print(f"| {workload} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="./run bench scaling", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["tiny", "deep", "small", "recipe"], help="of configs/bench")
    parser.add_argument("--threads", type=int, nargs="+", help="these counts, such as more than the physical cores")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    print_scaling([str(PROGRAM)], args.workloads, args.rounds, args.threads)
