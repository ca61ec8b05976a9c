import random
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MIXED_TEXT = (
    "It's 2024: they'll pay $1,234.50 -- won't they?\n\n  Привет,  мир!\tΓειά σου κόσμε. 你好，世界。 "
    'مرحبا 🙂👍🏽 e\u0301 \u180e x\u00a0y \u0085 "quoted" back\\slash   \n'
)


def run(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, (done.stdout[-3000:] + done.stderr[-3000:]).decode(errors="replace")
    return done.stdout.decode(errors="replace")


def tapeformer(*arguments):
    return run(ROOT / "build/tapeformer", *arguments)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """Lines of words from several scripts, in a seeded random order."""
    choose = random.Random(1)
    words = MIXED_TEXT.split(" ") + ["".join(choose.choices("etaoinshr", k=choose.randint(2, 7))) for _ in range(300)]
    path = tmp_path_factory.mktemp("data") / "text.txt"
    lines = (" ".join(choose.choices(words, k=choose.randint(1, 4))) for _ in range(3000))
    path.write_text(MIXED_TEXT + "\n".join(lines), encoding="utf-8")
    return path
