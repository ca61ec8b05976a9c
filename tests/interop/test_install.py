"""The package and the library, used from outside the checkout."""

import re
import shutil
import subprocess

import pytest
from conftest import ROOT, run


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run("cpack", "--config", ROOT / "build/CPackConfig.cmake", "-B", folder)
    (deb,) = folder.glob("*.deb")
    run("dpkg-deb", "--extract", deb, folder / "root")
    return deb, folder / "root/usr"


def build_examples(folder, option):
    shutil.copytree(ROOT / "tests/examples", folder / "source")
    run("cmake", "-G", "Ninja", "-S", folder / "source", "-B", folder / "build", option)
    run("cmake", "--build", folder / "build")
    assert "0 tests failed out of 3" in run("ctest", "--test-dir", folder / "build")


def test_the_deb_names_its_libraries_and_trains_a_shipped_config(package, text_file, tmp_path, monkeypatch):
    deb, prefix = package
    depends = run("dpkg-deb", "--field", deb, "Depends")
    for library in ("libdnnl", "libhwy", "libprotobuf", "libyaml-cpp", "libopenmpi"):
        assert library in depends
    monkeypatch.chdir(tmp_path)
    program = prefix / "bin/tapeformer"
    assert re.search(r"oneDNN \d.*Highway \d.*Protocol Buffers \d.*yaml-cpp \d", run(program, "--version"))
    (tmp_path / "mine.yaml").write_text("extends: quickstart\ntrain: {steps: 3}")
    for config in (["quickstart", "train.steps=3"], ["mine.yaml"]):
        folder = run(program, "train", *config, f"data.path={text_file}").strip()
        assert run(program, "sample", folder, "--prompt", "they", "--tokens", 5).startswith("they")
    assert "124,439,808" in run(program, "info", "models/gpt2-small")


def test_examples_build_with_find_package(package, tmp_path):
    build_examples(tmp_path, f"-DCMAKE_PREFIX_PATH={package[1]}")


def test_a_project_of_its_own_sweeps_its_block_against_pre_and_post_norm(package, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/examples/parallel_block", tmp_path / "source")
    monkeypatch.chdir(tmp_path / "source")
    run("cmake", "-G", "Ninja", "-B", "build", f"-DCMAKE_PREFIX_PATH={package[1]}")
    run("cmake", "--build", "build")
    (tmp_path / "text.txt").write_text("a line that any block can learn in a few steps\n" * 200)
    settings = [f"data.path={tmp_path / 'text.txt'}", "model.layers=2", "train.steps=60", "seed=1"]
    assert run("build/parallel", "sweep", "sweep.yaml", *settings, "--out", "sweep").count("1 trained") == 6
    page = (tmp_path / "source/sweep/report.html").read_text()
    assert all(f">{arm}<" in page for arm in ("pre", "post", "parallel"))


@pytest.mark.large
def test_examples_build_with_fetch_content(tmp_path):
    build_examples(tmp_path, f"-DTAPEFORMER_REPOSITORY={ROOT.as_uri()}")


def test_missing_libraries_are_named_at_once_with_the_command_that_installs_them(tmp_path):
    hidden = ["-DCMAKE_IGNORE_PATH=/usr/include;/include", "-DSKBUILD=2"]
    done = subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT, "-B", tmp_path, *hidden], capture_output=True, text=True)
    assert done.returncode != 0 and done.stderr.count("CMake Error") == 1
    assert re.search(r"sudo apt-get install libdnnl-dev .* libzstd-dev\n", done.stderr)
    assert re.search(r"create -n tapeformer python pip cxx-compiler binutils .* zstd -c conda-forge\n", done.stderr)
