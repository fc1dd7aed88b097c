import numpy as np
import pandas as pd
import pytest

from drno.core.errors import DrnoError
from drno.evaluation.bootstrap import bootstrap, clusters, resampled_scores
from drno.evaluation.metrics import primary


def grouped(seed, groups=80, methods=(("none", 0.5), ("msp", 0.6), ("drno", 0.7))):
    "Groups of unequal size whose items mostly succeed together. A method's true HM is its accuracy."
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(groups), rng.integers(2, 9, groups))
    n = len(group)
    luck = np.where(rng.random(n) < 0.9, rng.random(groups)[group], rng.random(n))
    items = pd.DataFrame(
        {"id": np.arange(n).astype(str), "group": group.astype(str), "answerable": rng.random(n) < 0.5}
    )
    return pd.concat([items.assign(method=name, correct=pd.array(luck < p, "boolean")) for name, p in methods])


def paired(seed):
    table = grouped(seed, groups=30)
    table = table.assign(subset=np.where(table.group.astype(int) < 10, "AAD", "IVQD"), pair=table.group)
    return table.assign(**{"pass": table.id, "group": table.id})


@pytest.mark.parametrize("make", [grouped, paired])
def test_resamples_equal_scoring_each_resampled_table(make):
    table = make(0).reset_index(drop=True)
    table.loc[::37, "correct"] = pd.NA
    cluster, rng = clusters(table), np.random.default_rng(7)
    scores = resampled_scores(table, draws=3, seed=7)
    n = cluster.max() + 1
    for row, drawn in enumerate([np.arange(n), *rng.integers(n, size=(3, n))]):
        resample = pd.concat([table[cluster == c].assign(pair=str(copy)) for copy, c in enumerate(drawn)])
        expected = [primary(rows) for _, rows in resample.groupby("method", sort=False)]
        assert scores.iloc[row].tolist() == pytest.approx(expected)


def test_intervals_cover_the_truth_when_groups_are_resampled_and_not_when_items_are():
    covered = {"group": [], "item": []}
    for seed in range(150):
        table = grouped(seed, methods=(("none", 0.5), ("drno", 0.7)))
        for by in covered if seed < 50 else ["group"]:
            row = bootstrap(table, ["none"], by, draws=400, seed=seed).iloc[1]
            covered[by].append([row.ci_low < 70 < row.ci_high, row.gain_low < 20 < row.gain_high])
    assert all(0.89 < rate < 0.99 for rate in np.mean(covered["group"], 0))
    assert np.mean(covered["item"]) < 0.8


@pytest.mark.parametrize("by", ["group", "item"])
@pytest.mark.parametrize("make", [grouped, paired])
def test_the_order_of_rows_changes_nothing(make, by):
    tables = make(1), make(1).sample(frac=1, random_state=0)
    first, second = (bootstrap(t, ["none", "msp"], by, draws=200).set_index("method").sort_index() for t in tables)
    pd.testing.assert_frame_equal(first, second)


def test_gains_are_from_the_best_baseline_that_ran():
    table = grouped(2)
    result = bootstrap(table, ["absent", "none", "msp"], draws=200).set_index("method")
    score = {method: primary(rows) for method, rows in table.groupby("method")}
    assert set(result.best_baseline) == {"msp"}
    assert result.gain["drno"] == pytest.approx(score["drno"] - score["msp"])
    assert result.gain_none["drno"] == pytest.approx(score["drno"] - score["none"])
    assert result.gain_low["msp"] == result.gain_high["msp"] == 0


def test_without_baselines_there_are_intervals_and_no_gains():
    result = bootstrap(grouped(3).query("method == 'drno'"), ["none"], draws=50)
    assert result.filter(like="gain").isna().all(axis=None) and result.ci_low[0] < result.ci_high[0]


def test_pairs_stay_whole_and_join_the_groups_they_touch():
    table = pd.DataFrame({"subset": "AAD", "pair": list("112233"), "pass": "0", "group": list("abbcde")})
    assert clusters(table, "item").tolist() == [0, 0, 1, 1, 2, 2]
    assert clusters(table, "group").tolist() == [0, 0, 0, 0, 1, 1]


def test_bad_settings_are_named():
    with pytest.raises(DrnoError, match="group, item"):
        bootstrap(grouped(0), [], by="image")
    with pytest.raises(DrnoError, match="0 resamples"):
        bootstrap(grouped(0), [], draws=0)
