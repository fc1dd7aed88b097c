"""python -m bench [ROW ...] [--size small|large|both] [--data FOLDER] [--device cuda] [--random MODEL]"""

import argparse
import math
import os
import platform
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from drno.core.model import best_dtype
from drno.core.settings import DEFAULT_MODEL

from .contests import gap, line, play
from .data import FILES, Data
from .halving import halving
from .rows import ROWS, Builder, Row, Setup
from .sides import ROOT, Name, Side
from .sized import DEPTHS, sized

RIVALS = ROOT / ".venv-bench" / "bin" / "python"
REPORTS = {f"{stage}-{name}": (stage, name) for stage in ("text", "photos") for name in ("hook", "ask", "profile")}
NAMES = [*ROWS, *REPORTS, "halving"]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description="Time drno against its rivals.")
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(NAMES)}")
    add("--size", choices=["small", "large", "both"], default="small")
    add("--data", type=Path, default=os.environ.get("DRNO_DATA"), help=f"holds any of {', '.join(FILES.values())}")
    add("--repeats", type=int, default=1, help="alternate the sides this many times, and take medians")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the device's fastest")
    add("--text-model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--image-model", default=DEFAULT_MODEL)
    add("--random", choices=list(DEPTHS), help="in place of both, a model of this shape with random weights")
    add("--keep", type=Path, help="a folder in which to keep such models for later runs")
    args = parser.parse_args()
    args.dtype = args.dtype or str(best_dtype(args.device)).removeprefix("torch.")
    if unknown := set(args.rows) - set(NAMES):
        parser.error(f"no row is called {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    if args.data and not args.data.is_dir():
        parser.error(f"{args.data} is not a folder")
    if not RIVALS.exists():
        parser.error("the rivals are not installed; run bench/setup.sh")
    return args


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.data = args, Data(args.data and args.data.resolve())
        self.sizes = {"small": [0], "large": [1], "both": [0, 1]}[args.size]
        self.gaps: dict[Builder, float] = {}
        self.failed: list[str] = []
        self.heading: list[str] = []

    def show(self, rows: Sequence[Mapping[str, Any]]) -> None:
        "As Markdown, under a new heading if the columns have changed."
        for row in rows:
            if self.heading != list(row):
                self.heading = list(row)
                print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
            print(f"| {' | '.join(f'{x:.2f}' if isinstance(x, float) else str(x) for x in row.values())} |", flush=True)

    @contextmanager
    def alone(self, name: str) -> Iterator[None]:
        "A row that fails does not stop the others."
        try:
            yield
        except Exception:
            self.failed.append(name)
            print(f"{name} failed.\n{traceback.format_exc()}", file=sys.stderr, flush=True)

    @contextmanager
    def sides(self, together: bool = False) -> Iterator[Callable[[str], Side]]:
        "A process for drno, and one for each rival, so that each has its own peak memory. On a GPU, rivals share one."
        with ExitStack() as stack:

            def start(name: str) -> Side:
                python = sys.executable if name == "drno" else RIVALS
                return stack.enter_context(closing(Side(python, self.args.threads)))

            started = cache(start)
            yield lambda name: started("rivals" if name != "drno" and (together or self.args.device != "cpu") else name)

    def setup(self, stage: str, checking: bool = False) -> Setup:
        args = self.args
        model = args.text_model if stage == "text" else args.image_model
        if args.random and stage != "arrays":  # several whole copies in float32 would not fit
            model = sized(args.random, args.keep, args.device, 8 if checking else None)
        return Setup(self.data, Name(model, "float32" if checking else args.dtype, args.device))

    def check(self, stage: str, rows: Mapping[str, Row]) -> None:
        with self.sides(together=True) as side:
            for name, row in rows.items():
                if stage != "arrays" and (build := row.check or row.build) not in self.gaps:
                    with self.alone(name):
                        contest = build(self.setup(stage, checking=True), 2)
                        self.gaps[build] = gap(*play(contest, side))

    def contest(self, name: str, row: Row, setup: Setup, size: int, side: Callable[[str], Side]) -> None:
        contest = row.build(setup, row.sizes[size])
        ours, rivals = play(contest, side, self.args.repeats)
        apart = gap(ours, rivals) if row.stage == "arrays" else self.gaps.get(row.check or row.build, math.nan)
        self.show([{"row": name} | line(row, contest, ours, rivals) | {"differ by": f"{apart:.0e}" if apart else "0"}])
        if not apart <= row.tolerance:
            raise AssertionError(f"The outputs do not agree to {row.tolerance}, so this ratio does not count.")

    def stage(self, stage: str, wanted: Sequence[str]) -> None:
        rows = {name: row for name, row in ROWS.items() if name in wanted and row.stage == stage}
        reports = {name: what for name, (where, what) in REPORTS.items() if name in wanted and where == stage}
        self.check(stage, rows)
        with self.sides() as side:
            for name, size in ((name, size) for name in [*rows, *reports] for size in self.sizes):
                with self.alone(name):
                    if name in reports:
                        call = self.setup(stage).call(f"reports:{reports[name]}", data=self.data, large=bool(size))
                        self.show([{"row": name} | found for found in side("drno")(call).output])
                    else:
                        self.contest(name, rows[name], self.setup(stage), size, side)

    def run(self) -> None:
        args, wanted = self.args, self.args.rows or NAMES
        machine = platform.platform() if args.device == "cpu" else torch.cuda.get_device_name()
        print(f"{machine}, {args.threads} threads, {args.dtype}, torch {torch.__version__}")
        print(f"Data: {', '.join(self.data.name(kind) for kind in FILES)}. Times marked * are scaled from a part.")
        for stage in dict.fromkeys(row.stage for row in ROWS.values()):
            self.stage(stage, wanted)
        for size in self.sizes if "halving" in wanted else ():
            with self.alone("halving"):
                self.show(halving(self.setup("photos").name, self.data, bool(size)))
        if self.failed:
            sys.exit(f"Failed: {', '.join(dict.fromkeys(self.failed))}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        given = arguments()
        given.keep = given.keep or Path(scratch)
        Bench(given).run()
