"""One side of a contest: a process of its own that keeps its model loaded, and times one call at a time."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).parent.parent


class Name(NamedTuple):
    "Which model to load, and how."

    model: str
    dtype: str
    device: str


@dataclass
class Call:
    "`function(**arguments)` does the untimed setting up, and returns the function to time."

    function: str  # module:name, within bench
    arguments: dict[str, Any]


@dataclass
class Done:
    "What a timed function returns."

    work: float  # in the row's unit, such as items or items × settings; times are compared per unit
    output: Any = None  # what the two sides must agree on
    notes: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    peak: int = 0  # resident bytes; on a GPU, its memory beyond the weights


@contextmanager
def resident() -> Iterator[list[int]]:
    "Samples of this process's resident memory."
    process, over = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not over.wait(0.02):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        over.set()


def gpu() -> Any:
    "`torch.cuda`, if this process is using it."
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def clock() -> float:
    "The time, once the GPU has finished what it was given."
    if cuda := gpu():
        cuda.synchronize()
    return time.perf_counter()


def measure(call: Call) -> Done:
    with tempfile.TemporaryDirectory() as os.environ["DRNO_HOME"]:  # an empty store
        timed = resolve_name(f"bench.{call.function}")(**call.arguments)
        if cuda := gpu():
            cuda.reset_peak_memory_stats()
            weights = cuda.memory_allocated()
        with resident() as samples:
            start = clock()
            done = timed()
            done.seconds, done.peak = clock() - start, max(samples)
        if cuda:
            done.peak = cuda.max_memory_allocated() - weights
            cuda.empty_cache()  # the other side needs the room
    return done


def serve() -> None:
    calls, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not get among the answers
    while calls.peek(1):
        call = pickle.load(calls)
        try:
            answer = pickle.dumps(measure(call))
        except Exception:
            answer = pickle.dumps(traceback.format_exc())
        answers.write(answer)
        answers.flush()


class Side:
    def __init__(self, python: str | Path, threads: int) -> None:
        quiet = {"TQDM_DISABLE": "1", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_TELEMETRY": "1"}
        counts = {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")}
        command = [python, "-W", "ignore", "-c", "from bench.sides import serve; serve()"]
        self.process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT, env=os.environ | quiet | counts
        )

    def __call__(self, call: Call) -> Done:
        self.process.stdin.write(pickle.dumps(call))
        self.process.stdin.flush()
        if isinstance(answer := pickle.load(self.process.stdout), str):
            raise RuntimeError(f"{call.function} failed:\n{answer}")
        return answer

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
