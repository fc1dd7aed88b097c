"""Both sides of the rows that need no model, on seeded synthetic arrays."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from .sides import Done

SAMPLE = 256  # features for the loop to time, and results to compare


def _features(items: int, features: int) -> tuple[sparse.csr_array, np.ndarray]:
    "128 active features an item, as in drno's own SAEs."
    rng = np.random.default_rng(0)
    acts = sparse.random_array((items, features), density=128 / features, format="csr", rng=rng)
    return acts, rng.random(items) < 0.5


def auroc(items: int, features: int) -> Callable[[], Done]:
    from drno.core.statistics import separation

    acts, y = _features(items, features)
    return lambda: Done(features, separation(acts, y)[["delta", "auroc"]].to_numpy()[:SAMPLE])


def auroc_loop(items: int, features: int) -> Callable[[], Done]:
    acts, y = _features(items, features)
    columns = acts[:, :SAMPLE].T.toarray()
    return lambda: Done(SAMPLE, [[x[y].mean() - x[~y].mean(), roc_auc_score(y, x)] for x in columns])


def _layers(layers: int, items: int, width: int) -> tuple[list[np.ndarray], np.ndarray]:
    "Correlated columns whose variance falls off as a power law, with a signal that grows with depth."
    rng = np.random.default_rng(0)
    y, rank = rng.random(items) < 0.3, width // 8
    mixing = rng.standard_normal((rank, width), np.float32) / np.arange(1, rank + 1, dtype=np.float32)[:, None] ** 0.5
    made = []
    for signal in np.linspace(0.3, 0.6, layers):
        latent = rng.standard_normal((items, rank), np.float32)
        latent[y, :32] += signal
        made.append(latent @ mixing + rng.standard_normal((items, width), np.float32))
    return made, y


def probes(layers: int, items: int, width: int) -> Callable[[], Done]:
    from drno.core.logistic import cross_validate, fold_scores

    x, y = _layers(layers, items, width)

    def timed() -> Done:
        values, fold = cross_validate(x, y)
        return Done(layers, fold_scores(values, y, fold).mean(1))

    return timed


def probes_loop(layers: int, items: int, width: int) -> Callable[[], Done]:
    x, y = _layers(layers, items, width)
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=5000))
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return lambda: Done(layers, [cross_val_score(probe, h, y, cv=folds, scoring="balanced_accuracy").mean() for h in x])


def _verdicts(methods: int, items: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random((methods, items)) < 0.7, rng.random(items) < 0.5


def resamples(draws: int, methods: int, items: int) -> Callable[[], Done]:
    import pandas as pd

    from drno.evaluation.bootstrap import resampled_scores

    correct, answerable = _verdicts(methods, items)
    rows = pd.DataFrame({"id": range(items), "answerable": answerable})
    table = pd.concat([rows.assign(method=str(i), correct=right) for i, right in enumerate(correct)])
    return lambda: Done(draws, resampled_scores(table, "item", draws, seed=0).to_numpy()[1 : SAMPLE + 1])


def resamples_loop(draws: int, methods: int, items: int) -> Callable[[], Done]:
    (correct, answerable), rng = _verdicts(methods, items), np.random.default_rng(0)

    def draw() -> np.ndarray:
        drawn = rng.integers(items, size=items)
        right, label = correct[:, drawn], answerable[drawn]
        a, u = right[:, label].mean(1), right[:, ~label].mean(1)
        return 200 * a * u / (a + u)

    return lambda: Done(draws, [draw() for _ in range(draws)][:SAMPLE])
