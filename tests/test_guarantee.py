import re

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from drno.core.errors import DrnoError
from drno.methods.guarantee import Constraint, certify, margin


def outcomes(group, bad, kind):
    "Answerable items whose bad outcomes are refusals, or wrong answers."
    columns = {"answerable": True, "abstained": bad & (kind == "refusal"), "correct": ~bad}
    return pd.DataFrame({"id": np.arange(len(group)), "group": group, **columns})


def candidates(seed, risks, kind, groups=300):
    "Groups have 1 or 8 items. Only large ones fail, as one, so the risk per group is far below that per item."
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 8], groups)
    group, luck = np.repeat(np.arange(groups), sizes), np.where(sizes == 8, rng.random(groups) * 8 / 9, 1)
    return (outcomes(group, luck[group] < risk, kind) for risk in risks)


@pytest.mark.parametrize("kind", ["refusal", "error"])
def test_the_promise_holds_on_correlated_groups_of_unequal_size(kind):
    constraint, risks = Constraint(kind, 0.1), [0, 0.04, 0.101, 0.11]
    chosen = np.array([certify(constraint, candidates(seed, risks, kind)) for seed in range(150)])
    assert (chosen >= 2).mean() <= 0.1
    assert (chosen >= 1).mean() > 0.5  # a safe candidate usually passes


def test_ignoring_the_groups_would_break_the_promise():
    tables = (next(candidates(seed, [0.101], "refusal")).assign(group="") for seed in range(150))
    assert np.mean([margin(Constraint("refusal", 0.1), table) >= 0 for table in tables]) > 0.2


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("groups", [25, 60])
def test_the_exact_chance_of_a_false_promise_is_within_the_confidence(size, groups):
    group = np.repeat(np.arange(groups), size)
    passing = [k for k in range(12) if margin(Constraint("error", 0.2), outcomes(group, group < k, "error")) >= 0]
    assert binomtest(max(passing), groups, 0.2, alternative="less").pvalue <= 0.1


def test_rates_count_the_right_items():
    table = pd.DataFrame(
        {
            "answerable": [True, True, True, True, False, False],
            "abstained": pd.array([True, False, False, None, False, True], "boolean"),
            "correct": pd.array([False, True, False, None, False, True], "boolean"),
        }
    )
    assert Constraint("refusal", 0.1).rate(table) == pytest.approx(1 / 3)
    assert Constraint("error", 0.1).rate(table) == pytest.approx(2 / 3)


@pytest.mark.parametrize("size", [1, 3])
def test_the_data_that_a_refusal_asks_for_is_about_enough(size):
    def table(groups):
        group = np.repeat(np.arange(groups), size)
        return outcomes(group, group % 20 == 19, "refusal")

    constraint = Constraint("refusal", 0.08)
    with pytest.raises(DrnoError, match="more groups") as error:
        certify(constraint, [table(40)])
    needed = 40 + int(re.search(r"about (\d+) more", str(error.value))[1])
    assert margin(constraint, table(needed // 20 * 20 + 20)) >= 0 > margin(constraint, table(needed // 20 * 20 - 20))
    assert margin(constraint, table(40), 400) == pytest.approx(margin(constraint, table(400)))


def test_candidates_after_the_first_failure_are_never_read():
    tables = candidates(0, [0, 0.3, 0], "error")
    assert certify(Constraint("error", 0.1), tables) == 0
    assert len(list(tables)) == 1


def test_a_larger_possible_group_needs_more_evidence():
    table = next(candidates(0, [0], "error", groups=100))
    assert margin(Constraint("error", 0.1), table) > 0 > margin(Constraint("error", 0.1, largest_group=100), table)


def test_what_cannot_be_certified_says_why():
    table = next(candidates(0, [0.5], "error"))
    for tables, why in [
        ([table], "above the limit"),
        ([table.assign(abstained=True)], "no answered"),
        ([], "no candidate"),
    ]:
        with pytest.raises(DrnoError, match=why):
            certify(Constraint("error", 0.1), tables)
    with pytest.raises(DrnoError, match="no answerable"):
        certify(Constraint("refusal", 0.1), [table[:0]])
    with pytest.raises(DrnoError, match=r"0\.05"):
        Constraint("error", 5)
