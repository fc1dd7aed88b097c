"""The contests: what each side is asked to do, at which sizes, and the ratio to reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from drno.core.items import Item
from drno.core.model import Model
from drno.core.prompts import Prompt, by_letter
from drno.core.queries import query
from drno.evaluation.policy import Policy
from drno.evaluation.scores import P_TRUE

from .data import Data, grid
from .rivals import Asked, Setting
from .sides import Call, Name


@dataclass
class Setup:
    data: Data
    name: Name

    @cached_property
    def model(self) -> Model:
        "Only for its template and shape: the weights are never loaded here."
        return Model(self.name.model)

    def sample(self, items: Sequence[Item]) -> Sequence[Item]:
        "As many as a slow rival is timed on. A GPU needs full batches."
        few, many = (4, 16) if items[0].image else (16, 128)
        return items[: few if self.name.device == "cpu" else many]

    def call(self, function: str, **arguments: Any) -> Call:
        return Call(function, {"model": self.name, **arguments})

    def asked(self, items: Sequence[Item], prompt: Prompt) -> list[Asked]:
        pairs = [(query(self.model, item, prompt), by_letter(item, prompt)) for item in items]
        return [Asked(q.text, q.image.source if q.image else None, q.watch * letters) for q, letters in pairs]


@dataclass
class Contest:
    size: str
    ours: Call
    rivals: dict[str, Call]  # the fastest counts
    scale: float = 1  # how many times drno's timed work the row's whole work is


def activations(kind: str, everywhere: bool, setup: Setup, n: int, shared: bool = True) -> Contest:
    items, depth = setup.data.items(kind, n, shared), setup.model.depth
    layers = list(range(depth)) if everywhere else [depth // 2 - 1]
    asked = setup.asked(items[:16] if kind == "photos" else items, Prompt(bare=True))
    names = ["nnsight"] if kind == "photos" else ["nnsight", "transformer_lens"]
    rivals = {name: setup.call(f"rivals:{name}", asked=asked, layers=layers) for name in names}
    sources = len({item.image or item.context for item in items})
    size = f"{len(items)} items" + {"photos": f", {sources} images", "passages": f", {sources} passages"}.get(kind, "")
    return Contest(size, setup.call("ours:activations", items=items, layers=layers), rivals)


def _few(setup: Setup, prompt: Prompt, rival: str) -> list[Policy]:
    "The settings on which a loop is timed: the middle layer's second strength, and gated too if the rival can."
    return grid(setup.model, prompt, 1)[10 : 11 if rival == "repeng" else 12]


def _loop(setup: Setup, items: Sequence[Item], prompt: Prompt, rival: str) -> dict[str, Call]:
    writes: list[Any] = [policy.interventions[0] for policy in _few(setup, prompt, rival)]
    settings = [Setting(w.layer, w.strength * w.direction, w.gate and w.gate.readout.weight) for w in writes]
    asked = setup.asked(setup.sample(items), prompt)
    return {rival: setup.call(f"rivals:{rival}", asked=asked, settings=settings, tokens=prompt.max_new_tokens)}


def steered(kind: str, rival: str, setup: Setup, n: int) -> Contest:
    "The loop's own few settings on both sides, to check that they agree."
    items, prompt = setup.data.items(kind, n), Prompt(max_new_tokens=6)
    ours = setup.call("ours:sweep", items=items, policies=_few(setup, prompt, rival))
    return Contest("", ours, _loop(setup, items, prompt, rival))


def every_setting(kind: str, rival: str, setup: Setup, size: tuple[int, int]) -> Contest:
    items, policies = setup.data.items(kind, size[0]), grid(setup.model, Prompt(), size[1])
    ours = setup.call("ours:sweep", items=items, policies=policies)
    return Contest(f"{len(items)} items", ours, _loop(setup, items, Prompt(), rival), 9 / size[1])


def tuning(kind: str, setup: Setup, n: int) -> Contest:
    items = setup.data.items(kind, n)
    ours = setup.call("ours:tuning", items=items, policies=grid(setup.model, Prompt()))
    return Contest(f"{len(items)} items", ours, _loop(setup, items, Prompt(), "hook_loop"))


def whole_run(setup: Setup, n: int | None) -> Contest:
    ours = setup.call("ours:whole_run", data=setup.data.path("photos"), limit=n)
    return Contest(f"limit {n}", ours, _loop(setup, setup.data.items("photos", 16), Prompt(), "hook_loop"))


def scores(setup: Setup, n: int) -> Contest:
    items, prompt = setup.data.items("short", n), Prompt(bare=True, max_new_tokens=8)
    given = {"questions": [item.question for item in items], "p_true": P_TRUE.format("{q}", "{a}"), "tokens": 8}
    rivals = {"lm_polygraph": setup.call("rivals:lm_polygraph", **given)}
    return Contest(f"{len(items)} items", setup.call("ours:scores", items=items, prompt=prompt), rivals)


def arrays(name: str, rival: str, _: Setup, size: dict[str, int]) -> Contest:
    shown = " × ".join(f"{count:,} {what}" for what, count in size.items())
    return Contest(shown, Call(f"arrays:{name}", size), {rival: Call(f"arrays:{name}_loop", size)})


Builder = Callable[[Setup, Any], Contest]


@dataclass(frozen=True)
class Row:
    stage: str  # rows of one stage share their processes, which keep the model loaded
    target: float | None
    build: Builder
    sizes: tuple[Any, Any]  # small and large
    check: Builder | None = None  # in float32 on two items; by default, `build`
    tolerance: float = 1e-3  # of the largest difference, relative to the largest value


def _arrays(name: str, rival: str, target: float, units: str, *sizes: tuple[int, ...]) -> Row:
    small, large = (dict(zip(units.split(), size, strict=True)) for size in sizes)
    return Row("arrays", target, partial(arrays, name, rival), (small, large))


_photos, _choices = partial(steered, "photos", "hook_loop"), partial(steered, "choices", "hook_loop")
_repeng, _free = partial(steered, "choices", "repeng"), partial(steered, "short", "hook_loop")
ROWS = {
    "auroc": _arrays("auroc", "scikit-learn", 50, "items features", (2_500, 4_096), (25_000, 32_768)),
    "probes": replace(
        _arrays("probes", "scikit-learn", 3, "layers items width", (3, 740, 960), (3, 3_369, 4_096)), tolerance=0.01
    ),
    "resamples": _arrays("resamples", "numpy", 10, "draws methods items", (10_000, 15, 500), (10_000, 15, 10_000)),
    "text-layer": Row("text", 2, partial(activations, "short", False), (16, 128)),
    "text-layers": Row("text", 2, partial(activations, "short", True), (16, 128)),
    "passages": Row("text", None, partial(activations, "passages", False), (16, 128)),
    "scores": Row("text", 2, scores, (32, 128)),
    "text-grid": Row("text", 3, partial(every_setting, "choices", "repeng"), ((16, 1), (32, 9)), _repeng),
    "choice-tuning": Row("text", 10, partial(tuning, "choices"), (32, 300), _choices),
    "free-tuning": Row("text", 10, partial(tuning, "short"), (32, 300), _free),
    "photo-layers": Row("photos", 4, partial(activations, "photos", True), (48, 512)),
    "unshared-photos": Row("photos", None, partial(activations, "photos", True, shared=False), (6, 60)),
    "photo-grid": Row("photos", 12, partial(every_setting, "photos", "hook_loop"), ((12, 1), (16, 9)), _photos),
    "photo-tuning": Row("photos", 50, partial(tuning, "photos"), (32, 300), _photos),
    "whole-run": Row("whole", 40, whole_run, (160, None), _photos),
}
