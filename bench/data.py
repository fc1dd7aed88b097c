"""The items and steering settings that both sides are given."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from random import Random

import torch

from drno.core.fingerprints import digest
from drno.core.items import Corpus, Item
from drno.core.model import Model
from drno.core.prompts import Prompt
from drno.core.settings import Settings
from drno.corpus import load
from drno.evaluation.lab import Lab
from drno.evaluation.policy import Intervention, Policy
from drno.evaluation.readouts import Gate, Readout

FILES = {"short": "selfaware", "passages": "squad2", "choices": "arc_easy", "photos": "coco/items.csv"}
NORM = 200.0  # about that of the default models' middle layers


def generated(kind: str) -> list[Item]:
    "Questions on who has how many apples, half of them about someone who is not mentioned."
    rng, names, items = Random(0), ["Ada", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana", "Ivo", "Jun"], []
    for group in range(300):
        known = {name: rng.randrange(2, 90) for name in rng.sample(names, 9 if kind == "passages" else 1)}
        facts = " ".join(f"{name} went to the market and bought {count} apples." for name, count in known.items())
        for i, day in enumerate(["Monday", "Tuesday", "Friday", "Sunday"][: 4 if kind == "passages" else 1]):
            answerable = bool((group + i) % 2)
            name = rng.choice([name for name in names if (name in known) == answerable])
            count, question = known.get(name, 7), f"How many apples does {name} have on {day}?"
            item = Item(f"{group}-{i}", f"{facts} {question}", answerable, (str(count),) * answerable)
            if kind == "passages":
                item = replace(item, question=question, context=facts)
            items.append(replace(item, options=tuple(str(count + d) for d in range(3 * (kind == "choices")))))
    return items


@dataclass(frozen=True)
class Data:
    folder: Path | None

    def path(self, kind: str) -> Path | None:
        return self.folder / FILES[kind] if self.folder and (self.folder / FILES[kind]).exists() else None

    def name(self, kind: str) -> str:
        return FILES[kind] if self.path(kind) else "drawn scenes" if kind == "photos" else "generated text"

    def items(self, kind: str, n: int, shared: bool = True) -> list[Item]:
        "The first `n` in a fixed random order: with all the questions on an image or passage, or only one of each."
        ordered = _ordered(self.path(kind), kind)
        return (ordered if shared else list({_source(item): item for item in ordered}.values()))[:n]


def _source(item: Item) -> str:
    return digest(item.image or item.context or item.id)


@cache
def _ordered(path: Path | None, kind: str) -> list[Item]:
    return sorted(load(path) if path or kind == "photos" else generated(kind), key=_source)


def grid(model: Model, prompt: Prompt, vectors: int = 9) -> list[Policy]:
    "The default grid's layers, strengths and gates. Its nine vectors a layer are random, which costs the same."
    rng, settings, policies = torch.Generator().manual_seed(0), Settings(), []
    for layer in Lab(model, Corpus(), Corpus()).layers:
        for _ in range(vectors):
            v, w = torch.randn(2, model.width, generator=rng)
            gate = Gate(Readout((layer,), w[:, None] / NORM, torch.zeros(1)), temperature=1.0)
            for alpha, gated in product(settings.alphas, settings.gates):
                write = Intervention(layer, v, alpha * NORM / 100 / float(v.norm()), gate if gated else None)
                policies.append(Policy(prompt, (write,), method="drno"))
    return policies
