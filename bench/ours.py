"""drno's side of the model rows. Each time includes rendering the prompts and writing to the store."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from drno.core import store
from drno.core.items import Corpus, Item
from drno.core.model import Model
from drno.core.passes import Job, compute, residuals
from drno.core.pictures import Picture
from drno.core.prompts import Prompt
from drno.core.queries import Query, chat, query
from drno.evaluation.evaluator import evaluate
from drno.evaluation.lab import Lab
from drno.evaluation.policy import Policy
from drno.evaluation.scores import p_true
from drno.evaluation.tuner import tune

from .sides import Done, Name, clock


@cache
def loaded(name: Name) -> Model:
    "The model, after one pass to warm it up."
    model = Model(name.model, dtype=name.dtype, device_map=name.device)
    image = Picture.of(Image.new("RGB", (64, 64))) if model.sees else None
    compute(model, [Job(Query(chat(model, "Ready?", image), image))])
    return model


@cache
def peak_rate(dtype: torch.dtype, device: str) -> float:
    "The machine's best FLOP/s over a few large matrix products."
    rates, shapes = [], [(1024, 960, 2560), (1024, 2560, 960), (2048, 2048, 2048)]
    for rows, inner, columns in shapes if device == "cpu" else [(8192, 8192, 8192)]:
        x, w = (torch.randn(n, inner, dtype=dtype, device=device) for n in (rows, columns))
        for _ in range(5):
            start = clock()
            torch.nn.functional.linear(x, w)
            rates.append(2 * rows * inner * columns / (clock() - start))
    return max(rates)


def case(function: Callable[..., Done]) -> Callable[..., Callable[[], Done]]:
    "Load the model untimed. Note the time spent in its linear layers, and their floor at the machine's peak rate."

    @wraps(function)
    def prepare(model: Name, **arguments: Any) -> Callable[[], Done]:
        ready = loaded(model)
        rate, notes = peak_rate(ready.dtype, model.device), {"floor": 0.0, "linear": 0.0}

        def before(*_: Any) -> None:
            notes["linear"] -= time.perf_counter()

        def after(linear: torch.nn.Linear, _: Any, output: torch.Tensor) -> None:
            notes["linear"] += time.perf_counter()
            notes["floor"] += 2 * linear.in_features * output.numel() / rate

        def timed() -> Done:
            with ExitStack() as stack:
                for linear in (m for m in ready.hf.modules() if isinstance(m, torch.nn.Linear)):
                    stack.enter_context(linear.register_forward_pre_hook(before))
                    stack.enter_context(linear.register_forward_hook(after))
                done = function(ready, **arguments)
            done.notes |= notes | {"rate": rate}
            if model.device != "cpu":  # its layers return before they have run
                del done.notes["linear"]
            return done

        return timed

    return prepare


@case
def activations(model: Model, items: Sequence[Item], layers: Sequence[int]) -> Done:
    h = residuals(model, [Job(query(model, item, Prompt(bare=True))) for item in items], layers)
    return Done(len(items), h.float().numpy())


@case
def sweep(model: Model, items: Sequence[Item], policies: Sequence[Policy]) -> Done:
    table = evaluate(model, {str(i): policy for i, policy in enumerate(policies)}, items)
    return Done(len(table), np.concatenate(list(table["probabilities"])) if items[0].options else list(table["reply"]))


@case
def tuning(model: Model, items: Sequence[Item], policies: Sequence[Policy]) -> Done:
    tune(Lab(model, Corpus(), Corpus(items), policies[0].prompt), policies)
    return Done(len(items) * len(policies))


@case
def scores(model: Model, items: Sequence[Item], prompt: Prompt) -> Done:
    table = evaluate(model, {"none": Policy(prompt)}, items)
    p_true(model, prompt, items, list(table["reply"]))
    return Done(len(items), table[["logprob", "entropy"]].to_numpy())


def whole_run(model: Name, data: Path | None, limit: int | None) -> Callable[[], Done]:
    "What `drno run --methods drno` does, from loading the model to the report. Its work is a plain loop's passes."

    def timed() -> Done:
        from drno.app.study import Study

        study = Study(data, model.model, dtype=model.dtype, device_map=model.device, limit=limit)
        study.compare("drno").save(store.home().parent / "out")
        lab = study.lab
        return Done(len(lab.mine) + len(lab.trials["drno"]) * len(lab.validation) + len(study.test))

    return timed
