"""Time this trainer and PyTorch in turn on the same cores, and print the ratios.

Each of PyTorch's modes is tried once. The fastest then alternates with the trainer, and each time is
the median over those rounds, since a shared machine's speed drifts. With --against, the other side is
an earlier commit of this project, which is built once under build/against/.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
WORKLOADS = ["tiny", "deep", "small", "long", "gpt2", "recipe", "pretrain-step"]
Result = dict[str, Any]


def measure(command: list[str], seconds: float, limit: float | None = None) -> Result:
    done = subprocess.run([*command, "--seconds", str(seconds)], capture_output=True, check=True, timeout=limit)
    return dict(json.loads(done.stdout))


def fastest_torch_command(workload: str, args: argparse.Namespace) -> list[str]:
    """Without instructions for bf16, that mode can take hours, so it gets three times f32's time."""
    timings: list[tuple[float, list[str]]] = []
    limit = None
    for precision in ["f32"] if args.f32 else ["f32", "bf16"]:
        eager = [sys.executable, str(ROOT / "tests/bench/torch_step.py"), workload, "--precision", precision]
        start = time.perf_counter()
        try:
            timings.append((measure(eager, args.seconds, limit)["step_ms"], eager))
        except subprocess.TimeoutExpired:
            print(f"  {workload}: PyTorch in {precision} is far slower here, and is left out", file=sys.stderr)
            continue
        limit = 3 * (time.perf_counter() - start)
        if not args.no_compile:
            timings.append((measure([*eager, "--compile"], args.seconds)["step_ms"], [*eager, "--compile"]))
    for step_ms, command in timings:
        print(f"  {workload}: PyTorch {' '.join(command[4:])}: {step_ms:.0f} ms", file=sys.stderr)
    return min(timings)[1]


def program_of(revision: str) -> Path:
    """The program as a commit had it. A path stands for a program that is built already."""
    if Path(revision).is_file():
        return Path(revision).resolve()
    git = ["git", "-C", str(ROOT)]
    found = subprocess.run([*git, "rev-parse", "--verify", "-q", f"{revision}^{{commit}}"], stdout=subprocess.PIPE)
    if found.returncode != 0:
        sys.exit(f"--against needs a commit of this repository or the path of a program, and {revision} is neither")
    commit = found.stdout.decode().strip()
    folder = ROOT / "build/against" / commit
    if not (folder / "build/tapeformer").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x"], input=subprocess.check_output([*git, "archive", commit]), cwd=folder, check=True)
        for step in (["--preset", "release"], ["--build", "build", "--target", "tapeformer"]):
            subprocess.run(["cmake", *step], cwd=folder, stdout=sys.stderr, check=True)
    return folder / "build/tapeformer"


def bench_command(program: Path, workload: str, args: argparse.Namespace) -> list[str]:
    settings = ["train.precision=f32"] if args.f32 else []
    return [str(program), "bench", str(ROOT / f"configs/bench/{workload}.yaml"), "--json", *settings]


def compare(workload: str, args: argparse.Namespace) -> str:
    our_command = bench_command(ROOT / "build/tapeformer", workload, args)
    if args.against:
        their_command = bench_command(program_of(args.against), workload, args)
    else:
        their_command = fastest_torch_command(workload, args)
    rounds = []
    for _ in range(args.rounds):
        own = measure(our_command, args.seconds)
        own["share"] = own["gflops"] / float(
            subprocess.check_output([ROOT / "build/tests/bare_matmul", own["precision"]])
        )
        rounds.append((own, measure(their_command, args.seconds)))
    ours, theirs = zip(*rounds, strict=True)

    def median(results: tuple[Result, ...], key: str) -> float:
        return float(statistics.median(result[key] for result in results))

    speed = median(theirs, "step_ms") / median(ours, "step_ms")
    ratios = [other["step_ms"] / own["step_ms"] for own, other in rounds]
    memory = median(ours, "peak_rss_mib") / median(theirs, "peak_rss_mib")
    mode = theirs[0]["precision"] + (", compiled" if theirs[0].get("compile") else "")
    return (
        f"| {workload} | {median(ours, 'step_ms'):.1f} ({ours[0]['precision']}) | {median(ours, 'gflops'):.0f} "
        f"| {median(ours, 'share'):.0%} | {median(theirs, 'step_ms'):.1f} ({mode}) | {speed:.2f} "
        f"| {min(ratios):.2f} to {max(ratios):.2f} | {memory:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"any of {', '.join(WORKLOADS)}; all if none")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="to time each side in each round")
    parser.add_argument("--against", metavar="COMMIT", help="compare with this commit, or program, and not PyTorch")
    parser.add_argument("--f32", action="store_true", help="hold both sides to f32")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile, which takes minutes")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(unknown)}")
    rows = [compare(workload, args) for workload in args.workloads]
    other = args.against or "PyTorch"
    print(f"| Workload | Step, ms | GFLOP/s | Of oneDNN's GEMM rate | {other}, ms ", end="")
    print("| Times as fast | In single rounds | Of its memory |")
    print("|---" * 8 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
