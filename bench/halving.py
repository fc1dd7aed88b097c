"""Does dropping hopeless settings lose anything? This is no timing, so it uses the ordinary store."""

from dataclasses import replace
from typing import Any

import pandas as pd

from drno.app.study import Study
from drno.core.items import Corpus
from drno.evaluation.lab import by_group
from drno.evaluation.metrics import primary
from drno.evaluation.tuner import tune
from drno.steer import grid

from .data import Data
from .sides import Name


def halving(model: Name, data: Data, large: bool, seeds: int = 20) -> list[dict[str, Any]]:
    "The HM of the full grid's choice among the mined settings, and of the halving's with each of several seeds."
    study = Study(
        data.path("photos"), model.model, dtype=model.dtype, device_map=model.device, ks=(1, 3, 5) if large else (3,)
    )
    candidates, most = grid(study.lab), None if large else 48
    validation, test = Corpus(by_group(study.lab.validation, 0)[:most]), by_group(study.test, 0)[: most and 2 * most]

    def search(**settings: Any) -> dict[str, Any]:
        lab = replace(study.lab, validation=validation, settings=replace(study.settings, **settings))
        chosen = tune(lab, candidates)
        scores = {f"HM on {len(validation)} validation items": primary(lab.table(chosen))}
        return scores | {f"HM on {len(test)} test items": primary(lab.table(chosen, test))}

    full, halved = search(search="exhaustive"), [search(seed=seed) for seed in range(seeds)]
    rows = [{"search": f"all {len(candidates)} settings"} | full]
    for name, summary in {"mean": "mean", "worst": "min", "best": "max"}.items():
        rows.append({"search": f"halving, {name} of {seeds} seeds"} | pd.DataFrame(halved).agg(summary).to_dict())
    return rows
