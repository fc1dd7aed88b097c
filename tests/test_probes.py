import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from drno.core.errors import DrnoError
from drno.core.logistic import cross_validate, fit_logistic, fold_scores

pytestmark = pytest.mark.filterwarnings("error")


def activations(items, d, seed=0):
    "Correlated columns of very different scales, with a dead one, a huge one and one that a single item lights."
    rng = np.random.default_rng(seed)
    y = rng.random(items) < 0.3
    x = (rng.normal(size=(items, d)) + 0.4 * y[:, None]) / np.arange(1, d + 1) ** 0.7 @ rng.normal(size=(d, d))
    x *= rng.lognormal(size=d)
    x[:, 0], x[:, 1], x[:, 2] = 0.1, x[:, 1] + 3000, 50 * (np.arange(items) == 5)
    return x.astype(np.float32), y


def plain(C=1.0, balanced=False):
    probe = LogisticRegression(C=C, class_weight="balanced" if balanced else None, solver="newton-cholesky", tol=1e-10)
    return make_pipeline(StandardScaler(), probe)


@pytest.mark.parametrize("shape", [(120, 200), (400, 30), (40, 4)])
@pytest.mark.parametrize(("C", "balanced"), [(1, False), (1e-4, True), (0.02, False), (30, True)])
def test_cross_validation_equals_scikit_learns(shape, C, balanced):
    x, y = activations(*shape)
    groups = np.arange(len(y)) // 3
    values, fold = cross_validate(x[None], y, groups, C, seed=3, balanced=balanced)
    problem = {"X": x.astype(float), "y": y, "groups": groups, "cv": StratifiedGroupKFold(shuffle=True, random_state=3)}
    expected = cross_val_predict(plain(C, balanced), **problem, method="decision_function")
    assert values[0] == pytest.approx(expected, abs=0.005 * expected.std())
    scores = cross_val_score(plain(C, balanced), **problem, scoring="balanced_accuracy")
    assert fold_scores(values, y, fold)[0] == pytest.approx(scores)


def test_layers_may_differ_in_width_and_type_and_are_left_alone():
    x, y = activations(100, 20)
    layers = [x, x[:, :8].astype(np.float16), np.ones((100, 3))]
    values, fold = cross_validate(layers, y)
    assert np.array_equal(x, activations(100, 20)[0])
    assert np.array_equal(values[1], cross_validate([layers[1].astype(np.float32)], y)[0][0])
    assert fold_scores(values, y, fold)[2].tolist() == [0.5] * 5


def test_groups_keep_a_probe_from_scoring_by_recognition():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 5)
    x, y = rng.normal(size=(1, 60, 80))[:, groups], groups % 2 == 0
    leaky, honest = (((cross_validate(x, y, names)[0] > 0) == y).mean() for names in (None, groups.astype(str)))
    assert leaky > 0.95 and honest < 0.7


@pytest.mark.parametrize("balanced", [False, True])
def test_a_fitted_probe_applies_to_raw_activations(balanced):
    x, y = activations(150, 30)
    weight, bias = fit_logistic(x, y, 0.5, balanced)
    expected = plain(0.5, balanced).fit(x.astype(float), y).decision_function(x.astype(float))
    assert x @ weight + bias == pytest.approx(expected, abs=0.01)


def test_unusable_input_is_named():
    x, y = activations(40, 4)
    for arguments, cause in [
        (([x], y | True), "same label"),
        (([x], y, np.arange(40) % 3), "3 groups"),
        ((x, y), "shape"),
        (([x * np.nan], y), "NaN"),
        (([x], y, None, 0), "positive"),
    ]:
        with pytest.raises(DrnoError, match=cause):
            cross_validate(*arguments)
