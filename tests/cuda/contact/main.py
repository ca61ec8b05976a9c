"""Every check and benchmark that needs a real GPU. It goes on after any failure, and saves all that it learns."""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import kit
from parts import PARTS, Plan, Session
from record import FAILED, OUT_OF_TIME, PASSED, SKIPPED, UNFINISHED, Part, Skip, say, unused_name, write_json, write_zip

ALL_SECONDS = sum(plan.seconds for plan in PARTS.values())


def read_arguments() -> argparse.Namespace:
    listing = "".join(f"  {name:10} {plan.summary}\n" for name, plan in PARTS.items())
    parser = argparse.ArgumentParser(
        prog="./run gpu",
        description=__doc__,
        epilog=f"parts, in their order:\n{listing}\n./run gpu pack makes a kit, for a machine with no network.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="only these")
    parser.add_argument("--out", metavar="FOLDER", type=Path, help="for the results (runs/gpu-DATE-TIME)")
    parser.add_argument("--zip", metavar="FILE", type=Path, help="also keep them in this one file, of at most 16 MiB")
    parser.add_argument("--minutes", type=float, default=ALL_SECONDS / 60, help="for all the parts (%(default)s)")
    parser.add_argument("--text", metavar="FILE", type=Path, help="about 1 MB, for the part loss (our own sources)")
    parser.add_argument("--build", metavar="FOLDER", type=Path, help="use this build's programs as they are")
    parser.add_argument("--small", action="store_true", help="to rehearse: tiny sizes, and one test of each group")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. The parts are {', '.join(PARTS)}")
    if not 0 < args.minutes < 1e6:
        parser.error("--minutes must be above 0, and under a million")
    if args.build and not (args.build / kit.PROGRAM).is_file():
        parser.error(f"--build: there is no {args.build / kit.PROGRAM}. Make it with ./run gpu build")
    if args.text and not args.text.is_file():
        parser.error(f"--text: {args.text} is not a file")
    if args.zip and (args.zip.suffix != ".zip" or args.zip.is_dir()):
        parser.error("--zip must name a file that ends in .zip")
    args.out = (args.out or Path(time.strftime("runs/gpu-%Y%m%d-%H%M%S"))).absolute()
    try:
        for folder in (args.out, (args.zip or args.out).parent):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {error.filename}: {error.strerror}")
    return args


class Contact:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.end = time.monotonic() + 60 * args.minutes
        self.parts: list[Part] = []
        # Time on a card is dear, so nothing that an earlier command saved is written over.
        self.earlier = unused_name(args.out, "earlier-{}")
        if args.zip and args.zip.exists():
            args.zip.rename(unused_name(args.zip.parent, f"{args.zip.stem}-earlier-{{}}.zip"))
        self.stamp = {"commit": kit.current_commit(), "card": None, "driver": None, "libraries": None}
        programs = args.build.absolute() if args.build else self.find_programs(scratch)
        text = args.text and args.text.absolute()
        self.session = Session(programs, scratch, args.small, text, self.stamp)
        # The part kernels takes the place of the check of first use, which would refuse all the others.
        self.environment = {**os.environ, "TAPEFORMER_CUDA_UNCHECKED": "1"}

    def find_programs(self, scratch: Path) -> Path:
        """The kit if it is of these sources, or else a new build, whose time does not count."""
        unpacked = scratch / "kit"
        unpacked.mkdir()
        try:
            self.stamp["commit"] = kit.unpack(kit.KIT, unpacked)
            return unpacked
        except kit.KitError as reason:
            part = self.begin("build", dict(os.environ))
            part.say(f"{reason}, so the programs are built here")
        built = part.run("build", [kit.ROOT / "run", "gpu", "build"], 3600)
        part.status = built.status
        self.save(part)
        self.end += built.seconds * built.passed
        return kit.ROOT / "build" if built.passed else scratch / "not-built"

    def begin(self, name: str, environment: dict[str, str]) -> Part:
        part = Part(name, self.args.out, self.stamp, environment)
        part.move_to(self.earlier)
        self.parts.append(part)
        say(f"\n== {name}")
        part.write(f"commit {self.stamp['commit']}, on {self.stamp['card']}")
        self.save(part)
        return part

    def save(self, part: Part) -> None:
        part.save()
        names = ["build", *(name + ending for name in PARTS for ending in ("", "-eager"))]
        saved = [each for name in names if (each := Part(name, self.args.out, {}, {})).json.exists()]
        statuses = {each.name: json.loads(each.json.read_text())["status"] for each in saved}
        overview = self.args.out / "overview.json"
        write_json(overview, {**self.stamp, "parts": statuses})
        if self.args.zip:
            write_zip(self.args.zip, self.args.out, [overview, *(file for each in saved for file in each.files())])

    def carry_out(self, plan: Plan, part: Part, deadline: float) -> None:
        part.deadline, part.patience = deadline, max(1, 60 * self.args.minutes / ALL_SECONDS)
        try:
            if plan.uses_the_card and self.session.lacks_card:
                raise Skip("our back end has no card")
            plan.run(self.session, part)
            statuses = {row.status for row in part.rows}
            part.status = next((status for status in (FAILED, OUT_OF_TIME) if status in statuses), PASSED)
        except Skip as reason:
            part.status, part.findings["reason"] = SKIPPED, str(reason)
            part.say(f"skipped: {reason}")
        except Exception:  # even a fault of this script must cost only one part
            part.status = FAILED
            part.say(traceback.format_exc())
        finally:
            self.save(part)

    def run(self) -> None:
        """No part takes the time that is kept for those after it."""
        chosen = {name: plan for name, plan in PARTS.items() if name in ["machine", *(self.args.parts or PARTS)]}
        kept = sum(plan.seconds for plan in chosen.values())
        scale = 60 * self.args.minutes / kept
        for name, plan in chosen.items():
            kept -= plan.seconds
            deadline = self.end - scale * kept
            Part(f"{name}-eager", self.args.out, {}, {}).move_to(self.earlier)
            part = self.begin(name, self.environment)
            self.carry_out(plan, part, deadline)
            if plan.uses_the_card and part.status in (FAILED, OUT_OF_TIME) and time.monotonic() < deadline:
                again = self.begin(f"{name}-eager", {**self.environment, "TAPEFORMER_CUDA_EAGER": "1"})
                again.already_passed = {row.name: row for row in part.rows if row.passed}
                self.carry_out(plan, again, deadline)

    def conclude(self) -> bool:
        say(f"\n== The results are in {self.args.out}")
        for part in self.parts:
            faulty = ", ".join(row.name for row in part.rows if not row.passed)
            say(f"{part.name:16} {part.status:12} {part.findings.get('reason', faulty)}".rstrip())
        return not any(part.status in (FAILED, OUT_OF_TIME, UNFINISHED) for part in self.parts)


def main() -> int:
    args = read_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            contact = Contact(args, Path(scratch))
            contact.run()
        except KeyboardInterrupt:
            say(f"\nstopped. The results so far are in {args.out}")
            return 130
        return 0 if contact.conclude() else 1


if __name__ == "__main__":
    sys.exit(main())
