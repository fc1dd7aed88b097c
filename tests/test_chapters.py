"""The chapters as papermill experiments. nbdev_test runs their cells; here the parameters must arrive."""

import json
from pathlib import Path

import papermill
import pytest

from drno.app.runs import gather

NBS = Path(__file__).parent.parent / "nbs"


def run(chapter, out, **parameters):
    return papermill.execute_notebook(NBS / f"{chapter}.ipynb", out, parameters, progress_bar=False)


def test_alpha_arrives_and_changes_the_result(tiny_vlm, tmp_path):
    for alpha in (0, 90):
        notebook = run("05_steer", tmp_path / f"{alpha}.ipynb", model=tiny_vlm, limit=160, alpha=alpha, gate="false")
    runs = gather(f"{tmp_path}/*.ipynb").set_index(["alpha", "method"])
    assert not runs.gate.any() and runs.hm[0].nunique() == 1
    assert runs.hm[90, "no steering"] == runs.hm[0, "no steering"] and runs.hm[90].nunique() > 1
    assert "α = 90" in json.dumps([cell.get("outputs") for cell in notebook.cells], ensure_ascii=False)


@pytest.mark.parametrize(
    ("parameters", "message"), [({"alhpa": 5}, "Did you mean 'alpha'"), ({"gate": "maybe"}, "true or false")]
)
def test_a_bad_parameter_fails_before_any_model_loads(tmp_path, parameters, message):
    with pytest.raises(papermill.PapermillExecutionError, match=message):
        run("05_steer", tmp_path / "out.ipynb", model="/no/such/model", **parameters)


@pytest.mark.parametrize("path", sorted(NBS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_every_chapter_takes_data_model_and_seed(path):
    assert {"data", "model", "seed"} <= set(papermill.inspect_notebook(path))
