"""Rehearses ./run gpu under the emulator. ./run emulate runs this, and sets the variables that it needs."""

import array
import ast
import json
import os
import random
import shutil
import subprocess
import tempfile
import unittest
import zipfile
from pathlib import Path
from typing import Any

import kit
from parts import BATCHES, PARTS
from record import write_zip

BUILD = Path(os.environ["BUILD_FOLDER"])


def read_npy(file: Path) -> tuple[tuple[int, ...], list[float]]:
    header, values = file.read_bytes()[10:].split(b"\n", 1)
    return ast.literal_eval(header.decode())["shape"], list(array.array("f", values))


def largest_difference(a: Path, b: Path) -> float:
    return max(abs(x - y) for x, y in zip(read_npy(a)[1], read_npy(b)[1], strict=True))


class InFolder(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def write(self, name: str, text: str) -> Path:
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)
        return file


class Rehearsal(InFolder):
    def rehearse(self, *words: str, build: Path = BUILD, minutes: float = 100, **variables: str) -> int:
        self.write("tools/compute-sanitizer", '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"')
        self.out = self.folder / "the results"
        options = ["--small", f"--build={build}", f"--out={self.out}", f"--minutes={minutes}"]
        environment = {**os.environ, "PATH": f"{self.folder}/tools:{os.environ['PATH']}", **variables}
        done = subprocess.run([kit.ROOT / "run", "gpu", *options, *words], env=environment, stdout=subprocess.PIPE)
        self.printed = done.stdout.decode()
        return done.returncode

    def result(self, part: str) -> Any:
        return json.loads((self.out / f"{part}.json").read_text())

    def parts_that(self, status: str) -> list[str]:
        return [name for name, found in self.result("overview")["parts"].items() if found == status]

    def assert_has_every_result(self, checked: bool) -> None:
        self.assertEqual(self.parts_that("skipped"), ["package", "pytorch", "compiled"])
        for name in PARTS:
            result = self.result(name)
            self.assertEqual(result["commit"], kit.current_commit())
            self.assertIn("emulated GPU 0 (sm_80), CUDA driver", result["card"])
            self.assertIn("oneDNN", str(result["libraries"]))
            self.assertIn(result["commit"], (self.out / f"{name}.log").read_text())
        for name in ("speed", "profile"):
            times = {row["name"]: row["results"][-1]["step_ms"] for row in self.result(name)["rows"]}
            self.assertEqual([workload for workload, time in times.items() if time > 0], list(BATCHES))
            self.assertEqual(self.result(name)["checked"], checked)
        self.assertEqual("(unchecked)" in self.printed, not checked)
        self.assertGreater(self.result("cores")["step_ms"]["small"]["1"], 0)
        self.assertEqual(list(self.result("loss")["val_loss"]), ["cuda", "cpu"])

    def test_with_right_kernels_every_part_passes(self) -> None:
        self.assertEqual(self.rehearse(), 0, self.printed)
        self.assert_has_every_result(checked=True)
        self.assertEqual(list(self.out.rglob("*.npy")), [])

    def test_a_wrong_kernel_leaves_its_name_its_arrays_and_all_other_results(self) -> None:
        archive = self.folder / "all.zip"
        self.assertEqual(self.rehearse(f"--zip={archive}", TAPEFORMER_EMULATOR_BROKEN_TENSOR_CORES="1"), 1)
        self.assert_has_every_result(checked=False)
        self.assertLessEqual({"kernels", "kernels-eager", "gradients"}, set(self.parts_that("failed")))
        self.assertRegex(self.printed, r"\| attention, heads of 64 \| \S+ ok \| \S+ WRONG")
        self.assertRegex(self.printed, r"\| adam \| \S+ ok \| \S+ ok \|")

        wrong = {check["kernel"]: check for check in self.result("kernels")["wrong"]}
        self.assertEqual({(name[:9], check["precision"]) for name, check in wrong.items()}, {("attention", "bf16")})
        kept = self.out / "kernels" / wrong["attention, heads of 64"]["kept"]
        shape, packed = read_npy(kept / "input0.npy")
        self.assertEqual(shape, (1, 67, 256))
        # The first token attends only to itself, so its result is its own value.
        self.assertEqual(read_npy(kept / "expected_output.npy")[1][:64], packed[192:256])
        for name in ("output", "input0_gradient"):
            self.assertGreater(largest_difference(kept / f"{name}.npy", kept / f"expected_{name}.npy"), 0.1)

        in_f32, in_bf16 = self.result("gradients")["rows"][-1]["results"]
        self.assertEqual((in_f32["passed"], in_bf16["passed"]), (True, False))
        worst = self.out / "gradients/gpt2/bf16" / in_bf16["gradients"][0]["parameter"]
        self.assertGreater(largest_difference(Path(f"{worst}.npy"), Path(f"{worst}.expected.npy")), 0)

        files = {str(file.relative_to(self.out)): file.read_bytes() for file in self.out.rglob("*") if file.is_file()}
        with zipfile.ZipFile(archive) as packed_files:
            self.assertTrue(files == {name: packed_files.read(name) for name in packed_files.namelist()})

    def test_with_no_card_it_times_the_cpu_and_fails(self) -> None:
        self.assertEqual(self.rehearse("cores", "speed", CUDA_VISIBLE_DEVICES=""), 1)
        self.assertEqual(self.result("overview")["parts"], {"machine": "failed", "speed": "skipped", "cores": "passed"})
        self.assertIn("needs an NVIDIA GPU", self.printed)

    def test_a_second_command_into_one_folder_loses_nothing(self) -> None:
        archive = f"--zip={self.folder}/all.zip"
        self.rehearse("speed", archive, CUDA_VISIBLE_DEVICES="")
        self.assertEqual(self.rehearse("package", archive), 0)
        self.assertEqual(list(self.result("overview")["parts"]), ["machine", "speed", "package"])
        self.assertEqual(self.result("earlier-1/machine")["status"], "failed")
        self.assertEqual(self.result("machine")["status"], "passed")
        for name in ("all.zip", "all-earlier-1.zip"):
            with zipfile.ZipFile(self.folder / name) as packed:
                self.assertIn("speed.json", packed.namelist())

    def test_a_kernel_that_ends_its_process_is_named_and_the_later_ones_are_checked(self) -> None:
        """The stand-in dies at the kernel norm, unless graphs are off."""
        dies = """awk '/"kernel":"norm"/ && !ENVIRON["TAPEFORMER_CUDA_EAGER"] {exit 3} {print}'"""
        program = self.write("build/tapeformer", f'#!/bin/sh\n"{BUILD}/tapeformer" "$@" | {dies}')
        self.assertEqual(self.rehearse("kernels", build=program.parent), 1)
        self.assertEqual([check["kernel"] for check in self.result("kernels")["wrong"]], ["norm"])
        self.assertRegex(self.printed, r"\| norm \| FAILED \| not reached \|\n\| softmax \| \S+ ok")
        self.assertEqual(self.parts_that("passed"), ["machine", "kernels-eager"])

    def test_a_program_that_hangs_is_ended_and_every_part_has_its_turn(self) -> None:
        program = self.write("build/tapeformer", "#!/bin/sh\nsleep 1000")
        self.assertEqual(self.rehearse("speed", "cores", build=program.parent, minutes=0.02), 1)
        self.assertEqual(self.parts_that("out of time"), ["machine", "speed", "cores"])

    def test_the_zip_keeps_to_its_limit_by_leaving_out_arrays(self) -> None:
        files = [self.folder / name for name in ("a.npy", "b.npy", "c.log")]
        for file in files:
            file.write_bytes(random.Random(1).randbytes(10_000))
        write_zip(self.folder / "all.zip", self.folder, files, limit=25_000)
        with zipfile.ZipFile(self.folder / "all.zip") as packed:
            self.assertEqual(packed.namelist(), ["c.log", "a.npy", "left-out.txt"])


class Kit(InFolder):
    def pack(self, room: int) -> Path:
        self.write("packed/tests/cuda/program", "small")
        self.write("packed/sanitizer/program", random.Random(1).randbytes(50_000).hex())
        kit.write_kit(self.folder / "packed", self.folder / "kit.tar.gz", room, self.folder / "checkout")
        return self.folder / "kit.tar.gz"

    def unpack(self) -> Path:
        place = Path(tempfile.mkdtemp(dir=self.folder))
        self.assertEqual(kit.unpack(self.folder / "kit.tar.gz", place, self.folder / "checkout"), kit.current_commit())
        return place

    def test_it_is_stale_once_a_source_changes(self) -> None:
        self.write("checkout/core/cuda/plugin/rows.cuh", "old")
        self.pack(10**6)
        self.write("checkout/docs/gpu.md", "new")
        self.write("checkout/tests/cuda/contact/parts.py", "new")
        self.assertTrue((self.unpack() / "sanitizer").exists())
        self.write("checkout/core/cuda/plugin/rows.cuh", "new")
        self.assertRaisesRegex(kit.KitError, "is stale", self.unpack)

    def test_it_drops_the_sanitizer_to_fit_and_otherwise_fails(self) -> None:
        packed = self.pack(10**4)
        self.assertFalse((self.unpack() / "sanitizer").exists())
        self.assertRaisesRegex(kit.KitError, "has room for", self.pack, 10)
        self.assertFalse(packed.exists())


if __name__ == "__main__":
    unittest.main()
