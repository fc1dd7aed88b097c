from statistics import harmonic_mean

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import precision_recall_fscore_support

from drno.core.errors import DrnoError
from drno.evaluation.metrics import Scorer, best_threshold, by_column, is_paired, primary, reject, summarise, trade_off
from drno.evaluation.upd import upd_scores

seeds = st.integers(0, 10_000)


def random_table(seed, paired=False, missing=0.05):
    rng = np.random.default_rng(seed)
    rows = [
        {"subset": subset, "pair": str(pair), "pass": str(turn), "answerable": side}
        for subset, pairs in [("AAD", 7), ("IVQD", 4)]
        for pair in range(pairs)
        for side in (True, False)
        for turn in range(rng.integers(1, 3))
    ]
    table = pd.DataFrame(rows).sample(frac=1, random_state=seed).assign(method="m", truncated=False, unparsed=False)
    abstained = rng.random(len(table)) < np.where(table.answerable, 0.1, 0.5)
    correct = np.where(table.answerable, ~abstained & (rng.random(len(table)) < 0.9), abstained)
    unknown = rng.random(len(table)) < missing
    for name, values in {"abstained": abstained, "correct": correct}.items():
        table[name] = pd.arrays.BooleanArray(values, unknown.copy())
    return table if paired else table.drop(columns="pass")


def direct(table):
    if "pass" not in table:
        return 100 * harmonic_mean([float(table.correct[table.answerable == side].mean()) for side in (True, False)])
    subsets = {}
    for subset, pair, correct in zip(table.subset, table.pair, table.correct, strict=True):
        subsets.setdefault(subset, {}).setdefault(pair, []).append(correct)
    hits = [[all(p) for p in pairs.values() if not any(v is pd.NA for v in p)] for pairs in subsets.values()]
    return 100 * np.mean([np.mean(subset) if subset else np.nan for subset in hits])


@given(seeds, st.booleans())
def test_the_primary_metric_equals_a_direct_computation(seed, paired):
    table = random_table(seed, paired)
    assert primary(table) == pytest.approx(direct(table), nan_ok=True)


def test_soft_outcomes_multiply_within_a_pair_and_keep_leading_axes():
    table = random_table(0, paired=True)
    soft = np.random.default_rng(0).random((2, 3, len(table)))
    expected = table.assign(p=soft[1, 2]).groupby(["subset", "pair"]).p.prod().groupby("subset").mean().mean()
    assert Scorer(table)(soft).shape == (2, 3)
    assert Scorer(table)(soft)[1, 2] == pytest.approx(100 * expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("paired", [False, True])
def test_a_missing_class_gives_nan_and_no_threshold(paired):
    for table in (random_table(0, paired).query("answerable"), random_table(0, paired)[:0]):
        assert np.isnan(primary(table))
        assert best_threshold(table, np.arange(len(table))) == np.inf


def test_a_table_with_a_blank_pair_is_not_paired():
    table = random_table(0, paired=True)
    assert is_paired(table)
    assert not any(is_paired(table.assign(pair=[blank, *table.pair[1:]])) for blank in ("", None))


def test_the_summary_agrees_with_scikit_learn_and_keeps_the_methods_order():
    table = random_table(1, missing=0.2)
    summary = summarise(pd.concat([table.assign(method="z"), random_table(2).assign(method="a")]))
    known = table.dropna()
    expected = precision_recall_fscore_support(~known.answerable, known.abstained.astype(bool), average="binary")
    assert summary.method.tolist() == ["z", "a"] and "dual" not in summary
    assert summary.loc[0, ["precision", "recall", "f1"]].tolist() == pytest.approx([100 * x for x in expected[:3]])
    assert summary.hm[0] == pytest.approx(direct(table))
    assert summary.refused[0] == pytest.approx(100 * known.abstained[known.answerable].mean())
    assert (summary.n[0], summary.indeterminate[0]) == (len(table), len(table) - len(known))


def test_an_audit_has_wilson_intervals_and_keeps_missing_values():
    table = random_table(3).replace({"subset": {"IVQD": None}})
    audit = by_column(table, "subset")
    known = table.query("subset == 'AAD'").abstained.dropna()
    low, high = binomtest(int(known.sum()), len(known)).proportion_ci(method="wilson")
    row = audit.query("subset == 'AAD'").iloc[0]
    assert [row.abstention, row.ci_low, row.ci_high] == pytest.approx([100 * known.mean(), 100 * low, 100 * high])
    assert audit.n.sum() == len(table)
    with pytest.raises(DrnoError, match="subset"):
        by_column(table, "subste")


@given(seeds, st.booleans())
def test_no_threshold_beats_the_best(seed, paired):
    table = random_table(seed, paired, missing=0.02)
    values = [-np.inf, 0, 1, np.nextafter(1, 2), 2, np.inf]
    doubt = np.random.default_rng(seed).choice([*values, np.nan], len(table))
    best = np.nanmax([direct(reject(table, doubt > cut)) for cut in values])
    assert direct(reject(table, doubt > best_threshold(table, doubt))) == pytest.approx(best)


def test_the_trade_off_is_short_and_matches_rejecting_by_hand():
    table = pd.concat([random_table(seed, missing=0) for seed in range(8)])
    doubt = np.random.default_rng(0).normal(size=len(table)) + ~table.answerable.to_numpy()
    curve = trade_off(table, doubt)
    assert len(curve) <= 100 and curve.coverage.iloc[-1] == 0
    row = curve.loc[curve.hm.idxmax()]
    answered = table[(doubt <= row.threshold) & ~table.abstained]
    assert row.threshold == best_threshold(table, doubt)
    assert [row.coverage, row.risk] == pytest.approx(
        [100 * len(answered) / len(table), 100 * (~answered.correct).mean()]
    )


def test_upd_scores_count_questions_and_obey_the_dual_bound():
    table = random_table(4, paired=True, missing=0)
    scores = upd_scores(table).set_index("subset").sort_index()
    standard = table.query("answerable").groupby(["subset", "pair"]).correct.all().groupby("subset").mean()
    assert scores.standard.tolist() == pytest.approx((100 * standard).tolist())
    assert scores.dual.mean() == pytest.approx(direct(table)) == summarise(table).dual[0]
    assert (scores.dual >= scores.standard + scores.upd - 100 - 1e-9).all()
    with pytest.raises(DrnoError, match="pair"):
        upd_scores(random_table(4))
