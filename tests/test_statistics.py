import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn.metrics import roc_auc_score

from drno.core.errors import DrnoError
from drno.core.statistics import separation


@given(st.integers(0, 10_000), st.sampled_from([0, 0.1, 0.6, 1]))
def test_statistics_equal_dense_computations_with_ties_and_negative_values(seed, density):
    rng = np.random.default_rng(seed)
    x = rng.choice([-2, -0.5, 0.5, 1, 3], (30, 5)) * (rng.random((30, 5)) < density)
    y = rng.permutation(30) < 11
    scores = separation(csr_array(x.astype(np.float32)), y)
    delta, pooled = x[y].mean(0) - x[~y].mean(0), np.sqrt((11 * x[y].var(0) + 19 * x[~y].var(0)) / 28)
    assert scores.auroc.tolist() == pytest.approx([roc_auc_score(y, column) for column in x.T])
    assert scores.mean_abstain.tolist() == pytest.approx(x[y].mean(0))
    assert scores.delta.tolist() == pytest.approx(delta)
    assert (scores.cohens_d * pooled).tolist() == pytest.approx(delta)
    assert scores.frequency.tolist() == pytest.approx((x != 0).mean(0))


def test_stored_zeros_and_duplicates_are_read_as_values_and_left_alone():
    acts = csr_array(([0.0, 1, 1, 2, 0], [0, 1, 1, 1, 0], [0, 3, 5, 5]), (3, 2))
    assert separation(acts, [True, False, False]).equals(separation(csr_array(acts.toarray()), [True, False, False]))
    assert acts.nnz == 5


def test_a_matrix_too_large_to_make_dense_is_fine():
    acts = csr_array(([1.0], ([0], [7])), (200_000, 200_000))
    assert separation(acts, np.arange(200_000) < 2).auroc[7] == 0.75


@pytest.mark.parametrize(("value", "labels"), [(1, [True, True]), (1, [True, False, True]), (np.nan, [True, False])])
def test_unusable_input_is_refused(value, labels):
    with pytest.raises(DrnoError):
        separation(csr_array([[value], [0.0]]), labels)
