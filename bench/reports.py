"""Measurements with no rival. Each gives the rows of a table."""

from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from drno.core.items import Item
from drno.core.model import Model
from drno.core.passes import Job, residuals
from drno.core.prompts import Prompt
from drno.core.queries import query
from drno.evaluation.applying import _Steerer
from drno.evaluation.policy import Intervention, Policy
from drno.evaluation.readouts import Gate, Readout

from .data import Data
from .ours import loaded
from .sides import Done, Name, clock


class Stopwatch:
    "Adds up the time spent in some functions, counting calls from one to another once."

    def __init__(self) -> None:
        self.seconds, self.depth = 0.0, 0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self.depth, start = self.depth + 1, clock()
            try:
                return function(*args, **kwargs)
            finally:
                self.depth -= 1
                self.seconds += 0 if self.depth else clock() - start

        return timed


def _hook_time(policy: Policy, hf: Any, inputs: Any, tokens: int) -> tuple[float, float]:
    "Seconds of `generate` inside drno's hooks, and outside them."
    watch = Stopwatch()
    hooks: dict[str, Any] = {name: watch.around(getattr(_Steerer, name)) for name in ("begin", "tap")}
    with mock.patch.multiple(_Steerer, **hooks), policy.applied(hf):
        start = clock()
        hf.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
        return watch.seconds, clock() - start - watch.seconds


def _policies(model: Model) -> dict[str, Policy]:
    "By gate. They write at 3/8 of the depth, and read there or at 2/3."
    write, late, v = model.depth * 3 // 8, model.depth * 2 // 3, torch.ones(model.width)
    gates = {"none": None} | {
        name: Gate(Readout((layer,), v[:, None], torch.zeros(1)), temperature=100.0)
        for name, layer in {"same layer": write, "later layer": late}.items()
    }
    return {name: Policy(interventions=(Intervention(write, v, 0.1, g),), model=model) for name, g in gates.items()}


def hook(model: Name, data: Data, large: bool) -> Callable[[], Done]:
    "What `policy.applied` adds to `generate`."
    ready = loaded(model)
    items = data.items("photos" if ready.sees else "choices", (1 if ready.sees else 4) * (8 if large else 1))

    def timed() -> Done:
        rows = []
        for name, policy in _policies(ready).items():
            inputs = policy.inputs(items).to(ready.hf.device, dtype=ready.dtype)
            _hook_time(policy, ready.hf, inputs, 1)
            for tokens in (1, 16):
                inside, outside = _hook_time(policy, ready.hf, inputs, tokens)
                times = {"generate, ms": 1e3 * outside, "hook, ms": 1e3 * inside, "added, %": 100 * inside / outside}
                rows.append({"gate": name, "prompts": len(items), "new tokens": tokens} | times)
        return Done(1, rows)

    return timed


def ask(model: Name, data: Data, large: bool) -> Callable[[], Done]:
    "`policy.ask` against an unsteered `generate` of one token: five questions one by one, or a list of them."
    ready = loaded(model)
    items = data.items("photos" if ready.sees else "choices", 32 if large else 5, shared=large)
    calls, policies = [items] if large else [[item] for item in items], _policies(ready)

    def plain(asked: list[Item]) -> None:
        for start in range(0, len(asked), 16):
            inputs = policies["none"].inputs(asked[start : start + 16]).to(ready.hf.device, dtype=ready.dtype)
            ready.hf.generate(**inputs, max_new_tokens=1, do_sample=False)

    def each(answer: Callable[[list[Item]], Any]) -> float:
        watch = Stopwatch()
        answer(items[:1])
        for asked in calls:
            watch.around(answer)(asked)
        return 1e3 * watch.seconds / len(items)

    def timed() -> Done:
        shared = {"questions a call": len(calls[0]), "generate, ms each": each(plain)}
        return Done(1, [{"gate": name, **shared, "ask, ms each": each(p.ask)} for name, p in policies.items()])

    return timed


def profile(model: Name, data: Data, large: bool) -> Callable[[], Done]:
    "Where the time goes when every layer's activations are cached, by PyTorch operator."
    ready = loaded(model)
    items = data.items("photos" if ready.sees else "short", (12 if ready.sees else 128) * (4 if large else 1))

    def timed() -> Done:
        with torch.profiler.profile() as profiler:
            start = clock()
            residuals(ready, [Job(query(ready, item, Prompt(bare=True))) for item in items], range(ready.depth))
            total = clock() - start
        events, own = (
            profiler.key_averages(),
            "self_cpu_time_total" if model.device == "cpu" else "self_device_time_total",
        )
        spent = Counter({e.key: getattr(e, own) / 1e6 for e in events if e.device_type.name == "CPU"})
        shown: dict[str, float] = dict(spent.most_common(8))
        shown |= {"other operators": spent.total() - sum(shown.values()), "outside PyTorch": total - spent.total()}
        return Done(1, [{"operator": name, "share, %": 100 * seconds / total} for name, seconds in shown.items()])

    return timed
