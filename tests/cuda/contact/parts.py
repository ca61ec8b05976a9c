"""The parts of ./run gpu. The numbers given to `run` are limits in seconds."""

import importlib.metadata
import json
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import kit
from record import FAILED, Part, Row, Skip

BATCHES = {"tiny": 12, "gpt2": 64, "deep": 8, "small": 64, "long": 8}
ON_GPU = "train.device=cuda"
SMALL_MODEL = ["model.layers=1", "model.heads=2", "model.width=32", "model.context=16", "train.batch_size=2"]


def with_cuda(*command: str | Path, first: str = "") -> list[str]:
    """CUDA's libraries may be PyTorch's, or those of a toolkit."""
    folders = [first, os.environ.get("LD_LIBRARY_PATH"), f"{sysconfig.get_path('purelib')}/nvidia/cu13/lib"]
    path = ":".join(filter(None, [*folders, "/usr/local/cuda/lib64"]))
    return ["env", f"LD_LIBRARY_PATH={path}", *map(str, command)]


@dataclass
class Session:
    """What the parts use, and what they learn for those that follow."""

    programs: Path  # a build folder or an unpacked kit
    scratch: Path
    small: bool
    text: Path | None
    stamp: dict[str, Any]  # goes into every JSON file
    wheel: list[str] | None = None  # its command, where that stands in for the program
    lacks_card: bool = False
    kernels: list[str] = field(default_factory=list)
    checked: bool = False  # every kernel has agreed with its reference
    step_ms: dict[str, float] = field(default_factory=dict)

    @property
    def tapeformer(self) -> list[str]:
        return self.wheel or self.with_libraries(self.programs / kit.PROGRAM)

    def with_libraries(self, *command: str | Path) -> list[str]:
        """Only our own programs get the kit's libraries, which could break the machine's."""
        return with_cuda(*command, first=str(self.programs / "lib"))

    def sizes(self, batch: int | None = None) -> list[str]:
        if self.small:
            return [*SMALL_MODEL, "model.vocab_size=67"]
        return [f"train.batch_size={batch}"] if batch else []

    def marked(self, figure: float) -> str:
        return f"{figure:.2f}" + ("" if self.checked else " (unchecked)")

    def bench(self, workload: str, *options: str) -> list[str]:
        return [*self.tapeformer, "bench", f"bench/{workload}", "--json", f"--seconds={int(not self.small)}", *options]

    def doctor(self, *options: str) -> list[str]:
        return [*self.tapeformer, "doctor", ON_GPU, "--json", *options]

    def sanitizer(self) -> str | None:
        """The machine's own comes first, as it suits the driver."""
        packed = self.programs / kit.SANITIZER
        return shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin:{packed.parent}")

    def install_package(self, part: Part) -> list[str] | None:
        """Returns the command of the kit's wheel, if that could be installed."""
        site = self.scratch / "site"
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        places = [f"--find-links={self.programs / 'wheels'}", f"--target={site}"]
        if not site.exists() and not part.run("install", [*pip, *places, "tapeformer", "nanobind-backend"], 20).passed:
            return None
        return with_cuda(f"PYTHONPATH={site}", sys.executable, "-m", "tapeformer")


def number(value: float | None, style: str) -> str:
    """JSON has null for what is not finite."""
    return "not finite" if value is None else format(value, style)


def step_ms(row: Row) -> float | None:
    return float(row.results[-1]["step_ms"]) if row.passed else None


def python_packages() -> dict[str, str]:
    wanted = ("torch", "triton", "numpy", "nvidia-cublas", "nvidia-cuda-runtime")
    found = {package.metadata["Name"] or "": package.version for package in importlib.metadata.distributions()}
    return {name: version for name, version in sorted(found.items()) if name.replace("_", "-").startswith(wanted)}


def machine(session: Session, part: Part) -> None:
    def lines_of(*command: str | Path) -> list[str]:
        row = part.attempt("", command, 10)
        return row.lines if row.passed else []

    for command in (["uname", "-a"], ["lscpu"], ["free", "-g"], ["nvidia-smi"]):
        lines_of(*command)
    own = lines_of(*session.tapeformer, "--version")
    if not own and (session.programs / "wheels").exists():
        part.say("The kit's program does not start here, so its wheel takes that place.")
        session.wheel = session.install_package(part)
        own = lines_of(*session.tapeformer, "--version")
    plugin = part.environment.get("TAPEFORMER_CUDA_PLUGIN", session.programs / kit.PLUGIN)
    linked = lines_of(*with_cuda("ldd", plugin))
    cuda = [line.strip().split(" (0x")[0] for line in linked if "libcu" in line or "not found" in line]
    packages = [f"{name} {version}" for name, version in python_packages().items()]
    cards = lines_of("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader")
    if cards:
        session.stamp["card"], session.stamp["driver"], _ = cards[0].rsplit(", ", 2)
    session.stamp["libraries"] = [*own, *cuda, f"Python {sys.version.split()[0]}", *packages]
    part.findings = {"cards": cards, "compute-sanitizer": session.sanitizer()}
    for name, value in {**session.stamp, **part.findings}.items():
        if name != "card":
            part.say(f"{name}: " + ("\n    ".join(value) if value and isinstance(value, list) else str(value or None)))

    opened = part.run("open the card", session.doctor("--list"), 20)
    session.lacks_card = opened.exit_status in (2, 127)  # after a crash or a hang, the parts still try
    if opened.passed:
        session.stamp["card"], session.kernels = opened.results[0]["device"], opened.results[0]["kernels"]
    part.say(f"card: {session.stamp['card']}")


def kernels(session: Session, part: Part) -> None:
    """A kernel that ends or hangs its process is named, and a new process checks those after it."""
    precisions = ("f32", "bf16")
    checks: dict[tuple[str, str], dict[str, Any]] = {}
    left = session.kernels
    while True:
        only = [f"--only={name}" for name in left] if checks else []
        name = f"from {left[0]}" if only else "all"
        row = part.run(name, session.doctor(f"--keep={part.arrays}", *only), 20)
        checks |= {(check["kernel"], check["precision"]): check for check in row.results}
        missing = [(name, precision) for name in left for precision in precisions if (name, precision) not in checks]
        if not missing or row.seconds == 0:
            break
        name, precision = missing[0]
        checks[name, precision] = {"kernel": name, "precision": precision, "passed": False, "fault": row.status}
        left = left[left.index(name) + 1 :]
        if not left:
            break

    def cell(check: dict[str, Any] | None) -> str:
        if check is None or "fault" in check:
            return "not reached" if check is None else check["fault"].upper()
        return f"{number(check['error'], '.1e')} {'ok' if check['passed'] else 'WRONG ' + check['worst']}"

    names = session.kernels or dict.fromkeys(name for name, _ in checks)
    table = ([name, *(cell(checks.get((name, precision))) for precision in precisions)] for name in names)
    part.say_table(["Kernel", *(f"Error in {precision}" for precision in precisions)], table)
    part.findings["wrong"] = [check for check in checks.values() if not check["passed"]]
    if part.name == "kernels":
        session.checked = all(row.passed for row in part.rows)


def speed(session: Session, part: Part) -> None:
    part.findings["checked"] = session.checked
    table = []
    for workload, batch in BATCHES.items():
        row = part.run(workload, session.bench(workload, ON_GPU, *session.sizes(batch)), 25)
        if time := step_ms(row):
            table.append([workload, "" if session.small else str(batch), session.marked(time)])
            if part.name == "speed":
                session.step_ms[workload] = time
    part.say_table(["Workload", "Batch", "Step, ms"], table)


def profile(session: Session, part: Part) -> None:
    part.findings["checked"] = session.checked
    for workload, batch in BATCHES.items():
        part.run(workload, session.bench(workload, ON_GPU, "--profile", *session.sizes(batch)), 25)


def gradients(session: Session, part: Part) -> None:
    table = []
    for workload, batch in {"long": 2, "gpt2": 16}.items():
        command = session.with_libraries(session.programs / kit.COMPARE_STEP, part.arrays / workload)
        for step in part.run(workload, [*command, f"bench/{workload}", ON_GPU, *session.sizes(batch)], 60).results:
            worst = step["gradients"][0]
            table.append([
                f"{workload} in {step['precision']}", number(step["loss"], ".5f"), number(step["cpu_loss"], ".5f"),
                f"{number(worst['error'], '.1e')}, {worst['parameter']}", "yes" if step["repeats"] else "NO",
                "ok" if step["passed"] else "WRONG",
            ])  # fmt: skip
    part.say_table(["Step", "Loss", "The CPU's", "Largest error of a gradient", "Repeats", "Verdict"], table)


def run_tests(session: Session, part: Part, name: str, chosen: str, *tool: str) -> None:
    command = session.with_libraries(*tool, session.programs / kit.TESTS, f"--gtest_filter={chosen}")
    only_one = {"GTEST_TOTAL_SHARDS": "1000", "GTEST_SHARD_INDEX": "2"} if session.small else {}
    row = part.run(name, command, 30, **only_one)
    if row.passed and "[  PASSED  ] 0 tests." in row.lines:
        row.status = FAILED


def tests(session: Session, part: Part) -> None:
    """In several processes, since a GPU fails every call after a fault."""
    groups = {"f32 kernels": "*KernelTest*/f32", "bf16 kernels": "*KernelTest*/bf16", "trainings": "*GpuTraining*"}
    groups["the rest"] = "-" + ":".join([*groups.values(), "GpuProgram*"])  # those need the emulator
    for name, chosen in groups.items():
        run_tests(session, part, name, chosen)


def sanitizer(session: Session, part: Part) -> None:
    program = session.sanitizer()
    if program is None:
        raise Skip("there is no compute-sanitizer")
    for tool in ("memcheck", "racecheck"):
        options = [f"--tool={tool}", "--error-exitcode=1", "--print-limit=50"]
        run_tests(session, part, tool, "*KernelTest*", program, *options)


def loss(session: Session, part: Part) -> None:
    text = session.text or session.scratch / "text.txt"
    if not text.exists():
        files = sorted([*kit.ROOT.glob("docs/*.md"), *kit.ROOT.glob("train/*/*.cpp")])
        text.write_bytes(b"".join(file.read_bytes() for file in files)[: 1000 if session.small else 1 << 20])
    settings = [f"data.path={text}", "train.eval_every=0", *([*SMALL_MODEL, "train.steps=3"] if session.small else [])]
    rows, losses = {}, {}
    for device in ("cuda", "cpu"):
        folder = session.scratch / (f"{part.name}-cuda" if device == "cuda" else "cpu")
        command = [*session.tapeformer, "train", "shakespeare", *settings, f"train.device={device}", f"--out={folder}"]
        rows[device] = part.run(device, command, 40)
        if rows[device].passed:
            losses[device] = json.loads((folder / "summary.json").read_text())["val_loss"]
    part.findings["val_loss"] = losses
    part.say(f"validation loss: {losses}")
    if len(losses) == 2 and abs(losses["cuda"] - losses["cpu"]) > 0.03:
        rows["cuda"].status = FAILED
        part.say("the losses are more than 0.03 apart")


def package(session: Session, part: Part) -> None:
    """The wheel has its own builds of the program and of the plug-in."""
    if not (session.programs / "wheels").exists():
        raise Skip("only a kit has the wheel")
    if "numpy" not in python_packages():
        raise Skip("the wheel needs NumPy")
    if command := session.install_package(part):
        part.run("kernels", [*command, "doctor", ON_GPU, "--json"], 20)


def cores(session: Session, part: Part) -> None:
    most = part.run("count the cores", session.bench("tiny", *SMALL_MODEL), 15)
    if not most.passed:
        return
    cores = most.results[-1]["threads"]
    counts = sorted({min(2**power, cores) for power in range(cores.bit_length() + 1)})
    table = []
    for workload in ("tiny", "deep", "small"):
        commands = {count: session.bench(workload, f"train.threads={count}", *session.sizes()) for count in counts}
        times = [step_ms(part.run(f"{workload} on {count}", command, 20)) for count, command in commands.items()]
        part.findings.setdefault("step_ms", {})[workload] = dict(zip(counts, times, strict=True))
        gains = [f" ({times[0] / time:.2f}×)" if time and times[0] else "" for time in times]
        cells = [f"{time:.1f}{gain}" if time else "" for time, gain in zip(times, gains, strict=True)]
        table.append([workload, *cells])
    part.say_table(["Workload", *(f"{count} thread{'s' * (count > 1)}, ms" for count in counts)], table)


def against_pytorch(limit: float, *mode: str) -> Callable[[Session, Part], None]:
    def compare(session: Session, part: Part) -> None:
        if session.small:
            raise Skip("it has no small sizes")
        if "torch" not in python_packages():
            raise Skip("there is no PyTorch")
        probe = [sys.executable, "-c", "import torch; raise SystemExit(0 if torch.cuda.is_available() else 9)"]
        if part.attempt("", probe, 30).exit_status == 9:
            raise Skip("PyTorch sees no card")
        part.findings["checked"] = session.checked
        table = []
        for workload, batch in BATCHES.items():
            options = ["--device=cuda", "--precision=bf16", f"--batch={batch}", "--seconds=1", *mode]
            command = [sys.executable, "tests/bench/torch_step.py", workload, *options]
            if theirs := step_ms(part.run(workload, command, limit)):
                ours = session.step_ms.get(workload)
                table.append([workload, f"{theirs:.2f}", session.marked(theirs / ours) if ours else ""])
        part.say_table(["Workload", "PyTorch's step, ms", "Times as fast as that"], table)

    return compare


class Plan(NamedTuple):
    run: Callable[[Session, Part], None]
    seconds: int  # that are kept for it, of the default 570. It also gets what earlier parts have left
    uses_the_card: bool  # through our back end
    summary: str


PARTS = {
    "machine": Plan(machine, 30, False, "what the machine has; it always runs"),
    "kernels": Plan(kernels, 40, True, "each kernel against its reference"),
    "speed": Plan(speed, 60, True, "the time of a step"),
    "profile": Plan(profile, 40, True, "the time of each call in a step"),
    "gradients": Plan(gradients, 70, True, "the loss and each gradient of long and gpt2, against the CPU's"),
    "tests": Plan(tests, 60, True, "the tests of kernels, trainings and recipes"),
    "sanitizer": Plan(sanitizer, 50, True, "the tests of kernels under compute-sanitizer"),
    "loss": Plan(loss, 35, True, "a whole run of shakespeare.yaml, against the CPU's"),
    "package": Plan(package, 15, True, "the kernels of the kit's wheel"),
    "cores": Plan(cores, 45, False, "the CPU on more and more cores"),
    "pytorch": Plan(against_pytorch(30), 50, False, "PyTorch's eager step"),
    "compiled": Plan(against_pytorch(150, "--compile", "--cuda-graphs"), 75, False, "its compiled step"),
}
