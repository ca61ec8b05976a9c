"""The kit: one file with all that ./run gpu needs on a machine with no network. Run this to pack it."""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
KIT = ROOT / "dist/gpu-kit.tar.gz"
LIMIT = 64 << 20  # for the kit and the checkout's files together, which travel to that machine as one

# They have the same places in a kit as in a build folder.
PROGRAM = "tapeformer"
PLUGIN = "libtapeformer_cuda.so"
TESTS = "tests/cuda/gpu_tests_plain"
COMPARE_STEP = "tests/cuda/compare_step"
SANITIZER = "sanitizer/compute-sanitizer"

SYSTEM_LIBRARIES = {"libc", "libm", "libdl", "libpthread", "libstdc++", "libgcc_s"}
SOURCES = ["core", "autograd", "nn", "optim", "train", "tests/core", "tests/cuda", ".setup"]
SOURCE_SUFFIXES = {".cpp", ".h", ".cu", ".cuh", ".proto", ".txt", ".cmake", ".py", ".sh"}


class KitError(Exception):
    """Why a kit cannot be made or used."""


def output_of(*command: str | Path) -> str:
    """Empty if the command is missing or fails."""
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def current_commit() -> str:
    return output_of("git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*").strip() or "unknown"


def digest_of_sources(root: Path) -> str:
    """Of all that is built into a kit. A copy of the checkout may have no .git, so a commit would not do."""
    files = [*root.glob("CMakeLists.txt"), *root.glob("tests/*.*")]
    files += [file for folder in SOURCES for file in (root / folder).rglob("*")]
    digest = hashlib.sha256()
    for file in sorted(files):
        if file.suffix in SOURCE_SUFFIXES and file.parent != root / "tests/cuda/contact":
            digest.update(bytes(file.relative_to(root)) + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def add_programs(build: Path, folder: Path) -> None:
    for name in ("lib", "tests/cuda"):
        (folder / name).mkdir(parents=True)
    shutil.copy(build / PLUGIN, folder)
    for name in (PROGRAM, TESTS, COMPARE_STEP):
        subprocess.run(["strip", "-o", folder / name, build / name], check=True)
        for words in map(str.split, output_of("ldd", build / name).splitlines()):
            if words[1] == "=>" and words[0].split(".so")[0] not in SYSTEM_LIBRARIES:
                shutil.copy(words[2], folder / "lib" / words[0])


def download(folder: Path, *arguments: str) -> None:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
    subprocess.run([*pip, "--only-binary=:all:", "--dest", folder, *arguments], check=True)


def add_package(folder: Path) -> None:
    """The wheel, and its one dependency that a machine with PyTorch lacks. Left in dist/, it would travel twice."""
    for minor in range(10, 15):
        download(folder / "wheels", f"--python-version=3.{minor}", "nanobind-backend<2")
    for wheel in KIT.parent.glob("tapeformer-*.whl"):
        shutil.move(wheel, folder / "wheels")


def add_sanitizer(folder: Path) -> None:
    """From NVIDIA's wheel. That of CUDA 13.0 lacks the helpers with which it starts a program."""
    place = (folder / SANITIZER).parent
    place.mkdir()
    with tempfile.TemporaryDirectory() as downloads:
        download(Path(downloads), "nvidia-cuda-sanitizer-api>=13.5,<14")
        with zipfile.ZipFile(next(Path(downloads).iterdir())) as wheel:
            for member in map(Path, wheel.namelist()):
                if member.parent.name in ("compute-sanitizer", "licenses"):
                    (place / member.name).write_bytes(wheel.read(str(member)))
                    (place / member.name).chmod(0o755)


def write_kit(folder: Path, kit: Path, room: int, root: Path = ROOT) -> None:
    """Stamps the folder and packs it, without the sanitizer if that takes it over `room` bytes."""
    stamp = {"commit": current_commit(), "sources": digest_of_sources(root)}
    (folder / "stamp.json").write_text(json.dumps(stamp))
    partial = kit.with_suffix(".partial")
    kit.unlink(missing_ok=True)
    for left_out in ([], ["--exclude=./sanitizer"]):
        subprocess.run(["tar", "-czf", partial, *left_out, "-C", folder, "."], check=True)
        size = partial.stat().st_size
        if size <= room:
            partial.rename(kit)
            remark = ", without compute-sanitizer, which does not fit" if left_out else ""
            print(f"{kit} has {size / 2**20:.1f} MiB, for commit {stamp['commit']}{remark}")
            return
    partial.unlink()
    raise KitError(f"the kit would take {size / 2**20:.1f} MiB, and has room for {room / 2**20:.1f}")


def unpack(kit: Path, folder: Path, root: Path = ROOT) -> str:
    """Returns its commit."""
    if not kit.exists():
        raise KitError(f"there is no {kit}")
    if subprocess.run(["tar", "-xzf", kit, "--no-same-owner", "-C", folder]).returncode != 0:
        raise KitError(f"{kit} is damaged")
    stamp = json.loads((folder / "stamp.json").read_text())
    if stamp["sources"] != digest_of_sources(root):
        raise KitError(f"{kit} is stale: the sources have changed since it was packed at {stamp['commit']}")
    (folder / TESTS).with_name(PLUGIN).symlink_to(folder / PLUGIN)
    for program in (PROGRAM, TESTS):  # each looks for these beside itself
        (folder / program).with_name("configs").symlink_to(root / "configs")
    return str(stamp["commit"])


def pack() -> None:
    tracked = (ROOT / name for name in output_of("git", "ls-files", "-z").split("\0"))
    room = LIMIT - sum(file.stat().st_size for file in tracked if file.is_file())
    with tempfile.TemporaryDirectory() as work:
        add_programs(ROOT / "build", Path(work))
        add_package(Path(work))
        try:
            add_sanitizer(Path(work))
        except subprocess.CalledProcessError:
            print("warning: pip could not get compute-sanitizer, so the kit lacks it", file=sys.stderr)
        write_kit(Path(work), KIT, room)


if __name__ == "__main__":
    try:
        pack()
    except (KitError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
