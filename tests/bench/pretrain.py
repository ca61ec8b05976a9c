"""Time the pretrain recipes against a recipe written by hand, configs/bench/recipe.yaml.

That one runs first. `pretrain` then gets 1/1.5 of its time as its budget, and `pretrain-best` 1/2.5. Each time is
that of the whole command, with an empty token cache. This checkout's `eval` scores all three.
"""

import argparse
import json
import tempfile
from pathlib import Path

from compare import program_of
from time_to_loss import ROOT, timed

PROGRAM = ROOT / "build/tapeformer"
TIMES_AS_FAST = {"pretrain": 1.5, "pretrain-best": 2.5}


def train(program: Path, config: str, corpus: Path, *settings: str) -> tuple[float, float]:
    """The seconds, and the bits per byte."""
    with tempfile.TemporaryDirectory() as scratch:
        data = [f"data.path={corpus}/train", f"data.validation_path={corpus}/validation"]
        command = [program, "train", ROOT / f"configs/{config}.yaml", *data, f"data.cache_folder={scratch}/cache"]
        seconds, _ = timed(*command, *settings, "--out", f"{scratch}/run")
        _, scores = timed(PROGRAM, "eval", f"{scratch}/run", "--data", corpus / "validation", "--json")
    return seconds, json.loads(scores)["bits_per_byte"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder that holds the folders train and validation")
    parser.add_argument("--against", help="a commit or a program, to run the recipe written by hand")
    args = parser.parse_args()
    theirs, bits = train(program_of(args.against) if args.against else PROGRAM, "bench/recipe", args.corpus)
    print("| Recipe | Seconds | Times as fast | Bits per byte |\n|---|---|---|---|")
    print(f"| By hand | {theirs:.0f} | 1 | {bits:.3f} |", flush=True)
    for name, aim in TIMES_AS_FAST.items():
        # A run may end a few percent after its budget, and this one must not pass its share.
        seconds, bits = train(PROGRAM, name, args.corpus, f"train.minutes={0.97 * theirs / aim / 60}")
        print(f"| `{name}` | {seconds:.0f} | {theirs / seconds:.2f} | {bits:.3f} |", flush=True)


if __name__ == "__main__":
    main()
