"""Puts into a wheel the shared libraries that it needs, and the licences of all that it holds.

Usage: finish_wheel.py WHEEL FOLDER. It runs on Debian and its kin, whose packages carry their licences.
"""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Their code is compiled into the extension, so no file shows them.
HEADER_PACKAGES = ["libcli11-dev", "libfmt-dev", "libhwy-dev", "nlohmann-json3-dev"]


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def package_of(library: Path) -> str:
    name = re.sub(r"-[0-9a-f]{8}\.so", ".so", library.name)  # auditwheel adds a hash
    return run("dpkg-query", "--search", f"*/{name}").split(":")[0]


def copy_licences(packages: set[str], folder: Path) -> None:
    for package in packages:
        text = Path("/usr/share/doc", package, "copyright").read_text("utf-8")
        (folder / f"{package}.txt").write_text(text, "utf-8")
        for common in Path("/usr/share/common-licenses").iterdir():
            if str(common) in text:
                shutil.copyfile(common, folder / f"{common.name}.txt")
    (licence,) = (file for file in importlib.metadata.files("nanobind") or [] if file.parent.name == "licenses")
    (folder / "nanobind.txt").write_text(licence.read_text(), "utf-8")


def main() -> None:
    wheel, out = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as work:
        nvidias = ["--exclude", "libcublas*", "--exclude", "libcudart*"]  # tapeformer[cuda] brings these
        run(sys.executable, "-m", "auditwheel", "repair", *nvidias, "--wheel-dir", work, wheel)
        run(sys.executable, "-m", "wheel", "unpack", "--dest", work, *Path(work).glob("*.whl"))
        (root,) = (path for path in Path(work).iterdir() if path.is_dir())
        (licences,) = root.glob("*.dist-info/licenses")
        copy_licences({*HEADER_PACKAGES, *map(package_of, (root / "tapeformer.libs").iterdir())}, licences)
        out.mkdir(exist_ok=True)
        run(sys.executable, "-m", "wheel", "pack", "--dest-dir", out, root)


if __name__ == "__main__":
    main()
