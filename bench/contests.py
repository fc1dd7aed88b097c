"""Playing a contest, checking that its sides agree, and its line in the table."""

import statistics
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .rows import Contest, Row
from .sides import Done, Side


def difference(ours: Any, theirs: Any) -> float:
    "The largest difference relative to the largest value; for texts, the share that differ."
    a, b = np.asarray(ours), np.asarray(theirs)
    return float((a != b).mean() if a.dtype.kind == "U" else np.abs(a - b).max() / np.abs(b).max())


def gap(ours: Done, rivals: Mapping[str, Done]) -> float:
    return float(np.max([difference(ours.output, done.output) for done in rivals.values()]))


def play(contest: Contest, side: Callable[[str], Side], repeats: int = 1) -> tuple[Done, dict[str, Done]]:
    "Each side's median round."
    turns = {"drno": contest.ours, **contest.rivals}
    rounds = [[side(name)(call) for name, call in turns.items()] for _ in range(repeats)]
    ours, *rivals = (
        next(done for done in mine if done.seconds == statistics.median_low(d.seconds for d in mine))
        for mine in zip(*rounds, strict=True)
    )
    return ours, dict(zip(contest.rivals, rivals, strict=True))


def line(row: Row, contest: Contest, ours: Done, rivals: Mapping[str, Done]) -> dict[str, Any]:
    name, best = min(rivals.items(), key=lambda pair: pair[1].seconds / pair[1].work)
    mine, theirs = contest.scale * ours.seconds, contest.scale * ours.work * best.seconds / best.work
    verdict = "" if row.target is None else f"{row.target}×, {'met' if theirs / mine >= row.target else 'MISSED'}"
    shares = {
        label: round(100 * ours.notes[key] / ours.seconds) if key in ours.notes else ""
        for label, key in {"in linear layers, %": "linear", "of peak rate, %": "floor"}.items()
    }
    return {
        "size": contest.size,
        "drno, s": f"{mine:.2f}{'*' * (contest.scale != 1)}",
        "rival": name,
        "rival, s": f"{theirs:.2f}{'*' * (contest.scale * ours.work != best.work)}",
        "ratio": f"{theirs / mine:.1f}×",
        "target": verdict,
        "peak GB": f"{ours.peak / 1e9:.1f} / {best.peak / 1e9:.1f}",
        **shares,
        "peak GFLOP/s": round(ours.notes["rate"] / 1e9) if "rate" in ours.notes else "",
    }
