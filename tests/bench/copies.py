"""Time copies of the standard block and of next_token, registered from outside, in turn with the built-in ones."""

import argparse
import statistics
import sys

from compare import ROOT, measure

PYTHON_COPIES = """
import tapeformer
from tapeformer import __main__, nn, ops

@tapeformer.block("copied", cache=True)
class Copied(nn.Module):
    def __init__(self, config):
        self.attention = nn.Residual(config, nn.Attention(config))
        self.ffn = nn.Residual(config, nn.FeedForward(config))

    def forward(self, x):
        return self.ffn(self.attention(x))

@tapeformer.objective("my_next_token", base="next_token")
class MyNextToken(tapeformer.Objective):
    def token_loss(self, logits, chunk):
        return ops.cross_entropy(logits, chunk.targets)

__main__.main()
"""
BLOCK, OBJECTIVE = "model.block=copied", "objective.kind=my_next_token"
COPIES = {
    "Block, C++": ([str(ROOT / "build/tests/own_blocks")], BLOCK),
    "Objective, C++": ([str(ROOT / "build/tests/examples/own_objectives/objectives")], OBJECTIVE),
    "Block, Python": ([sys.executable, "-c", PYTHON_COPIES], BLOCK),
    "Objective, Python": ([sys.executable, "-c", PYTHON_COPIES], OBJECTIVE),
}


def slowdown(program: list[str], setting: str, workload: str, args: argparse.Namespace) -> float:
    """The median, over the rounds, of a copy's step over that of the built-in one in the same program."""
    built_in = [*program, "bench", str(ROOT / f"configs/bench/{workload}.yaml"), "--json"]
    return float(
        statistics.median(
            measure([*built_in, setting], args.seconds)["step_ms"] / measure(built_in, args.seconds)["step_ms"]
            for _ in range(args.rounds)
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench copies", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["tiny", "deep"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.5, help="to time each side in each round")
    args = parser.parse_args()
    print("| Times as long |", " | ".join(args.workloads), "|\n" + "|---" * (1 + len(args.workloads)) + "|")
    for name, (program, setting) in COPIES.items():
        ratios = [f"{slowdown(program, setting, workload, args):.2f}" for workload in args.workloads]
        print(f"| {name} |", " | ".join(ratios), "|", flush=True)


if __name__ == "__main__":
    main()
