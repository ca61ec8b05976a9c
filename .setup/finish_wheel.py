"""Puts into a wheel the shared libraries that it needs, and the licences of all that it holds.

Usage: finish_wheel.py WHEEL FOLDER. The libraries are those of this Python's conda environment, or else Debian's.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Code of their packages is compiled into the extension, so no library shows them.
HEADERS = ["CLI/CLI.hpp", "fast_float/fast_float.h", "fmt/format.h", "hwy/highway.h", "nlohmann/json.hpp"]
HEADERS += ["yaml-cpp/yaml.h", "nanobind/nanobind.h"]
CONDA_RECORDS = Path(sys.prefix, "conda-meta")

Licences = Iterator[tuple[str, Path]]  # each with its package's name


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def from_pip(file: str) -> Licences:
    for package in importlib.metadata.distributions():
        files = package.files or []
        if any(path.match(file) for path in files):
            texts = (path for path in files if re.search("licen[cs]|third-party", str(path), re.IGNORECASE))
            yield from ((package.name, Path(path.locate())) for path in texts)


def from_conda(file: str) -> Licences:
    for record in CONDA_RECORDS.glob("*.json"):
        package = json.loads(record.read_text("utf-8"))
        if any(Path(path).match(file) for path in package["files"]):
            texts = [*Path(package["extracted_package_dir"], "info/licenses").rglob("*")]
            texts += [Path(sys.prefix, path) for path in package["files"] if path.startswith("share/licenses/")]
            yield from ((package["name"], path) for path in texts if path.is_file())


def from_debian(file: str) -> Licences:
    package = run("dpkg-query", "--search", f"*/{file}").split(":")[0]
    notice = Path("/usr/share/doc", package, "copyright")
    yield package, notice
    commons = Path("/usr/share/common-licenses").iterdir()
    yield from ((package, path) for path in commons if str(path) in notice.read_text("utf-8"))


def copy_licences(file: str, folder: Path) -> None:
    licences = list(from_pip(file)) or list(from_conda(file) if CONDA_RECORDS.exists() else from_debian(file))
    if not licences:
        sys.exit(f"found no licence for {file}")
    for package, text in licences:
        (folder / package).mkdir(exist_ok=True)
        shutil.copyfile(text, folder / package / text.name)


def add_libraries(wheel: Path, folder: str) -> None:
    if sys.platform == "darwin":
        run("delocate-wheel", "--wheel-dir", folder, wheel)
    else:
        os.environ["AUDITWHEEL_LD_LIBRARY_PATH"] = f"{sys.prefix}/lib"
        nvidias = ["--exclude", "libcublas*", "--exclude", "libcudart*"]  # tapeformer[cuda] brings these
        run("auditwheel", "repair", *nvidias, "--wheel-dir", folder, wheel)


def main() -> None:
    wheel, out = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as work:
        add_libraries(wheel, work)
        run(sys.executable, "-m", "wheel", "unpack", "--dest", work, *Path(work).glob("*.whl"))
        (root,) = (path for path in Path(work).iterdir() if path.is_dir())
        (licences,) = root.glob("*.dist-info/licenses")
        libraries = [*root.glob("tapeformer.libs/*"), *root.glob("tapeformer/.dylibs/*")]
        for file in HEADERS + [re.sub(r"-[0-9a-f]{8}\.so.*", ".so*", path.name) for path in libraries]:  # less its hash
            copy_licences(file, licences)
        out.mkdir(exist_ok=True)
        run(sys.executable, "-m", "wheel", "pack", "--dest-dir", out, root)


if __name__ == "__main__":
    main()
