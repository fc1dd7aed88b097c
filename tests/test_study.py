from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from drno import Corpus, DrnoError, Item, Model, Policy, Study
from drno.app.cli import main
from drno.app.study import METHODS
from drno.core.tiny import tiny
from drno.corpus import prepare
from drno.evaluation.metrics import primary
from drno.evaluation.policy import Intervention, Rejection
from drno.evaluation.readouts import FunctionReadout, Gate
from drno.evaluation.tuner import tune
from drno.steer import drno_policy, grid

SMALL = {"limit": 160, "steps": 4, "nli": None}


@pytest.fixture(scope="module")
def study(tiny_vlm):
    return Study(model=tiny_vlm, dtype="float32", **SMALL)


@pytest.fixture(scope="module")
def results(study):
    return study.compare()


def test_every_method_gets_a_row_and_the_best_on_validation_is_selected(results):
    table = results.table
    assert set(results.skipped) <= {"verbalized"}  # a random model may never say a number
    assert list(table.method) == [name for name in METHODS if name not in results.skipped] and len(METHODS) == 15
    assert table.validation[table.selected].tolist() == [table.validation.max()]
    assert ((table.ci_low <= table.hm) & (table.hm <= table.ci_high)).all()


def test_changing_test_labels_changes_no_choice(study, results, tmp_path, monkeypatch):
    monkeypatch.setenv("DRNO_HOME", str(tmp_path))

    def flipped(item):
        return replace(item, answerable=not item.answerable, answers=() if item.answerable else item.options[:1])

    corpus = Corpus(flipped(item) if item.split == "test" else item for item in study.corpus)
    other = Study(corpus, study.model, steps=4).compare()
    assert other.ranking == results.ranking and not other.items.correct.equals(results.items.correct)
    assert other.items.reply.tolist() == results.items.reply.tolist()
    for name, policy in results.policies.items():
        assert other.policies[name].describe() == policy.describe()


def test_the_order_of_rows_changes_nothing(study, results):
    other = Study(Corpus(study.corpus[::-1]), study.model, steps=4).compare(["msp", "drno", "probe", "learned"])
    assert other.validation == pytest.approx({name: results.validation[name] for name in other.validation})


def test_the_lab_holds_no_test_item(study):
    seen = {item.group for item in [*study.lab.mine, *study.lab.validation]}
    assert seen.isdisjoint(item.group for item in study.test)


def test_the_default_grid_has_the_papers_216_settings_and_halving_finds_a_good_one(study):
    lab = study.but(search="exhaustive").lab
    candidates = grid(lab)
    best, scores = primary(lab.table(tune(lab, candidates))), lab.trials["drno"].score
    assert len(candidates) == len(scores) == 216 and best == scores.max()
    assert primary(lab.table(study.policy("drno"))) >= scores.quantile(0.75)


def test_alpha_is_a_per_cent_of_the_median_norm_and_zero_is_no_steering(study):
    from drno.cache import activations

    lab = study.lab
    [write] = drno_policy(lab, 2, alpha=5).interventions
    norm = activations(lab, lab.mine, [2]).norm(dim=-1).median()
    assert float(write.strength * write.direction.norm() / norm) == pytest.approx(0.05)
    assert lab.table(drno_policy(lab, 2, alpha=0)).margin.equals(lab.table(Policy(lab.prompt)).margin)


def test_raw_alpha_and_the_input_site_follow_the_paper(study):
    [write] = drno_policy(study.but(raw_alpha=True, site="input").lab, 2, k=1, alpha=5, mode="up").interventions
    assert (write.layer, write.strength, write.gate.readout.layers) == (1, 5, (2,))
    assert float(write.direction.norm()) == pytest.approx(1)


def test_saved_saes_give_the_same_features_and_are_refused_elsewhere(study, tmp_path):
    from drno.mine import mined, saes, save_saes

    save_saes(study.lab, tmp_path)
    pd.testing.assert_frame_equal(mined(study.but(sae=tmp_path).lab, 3), mined(study.lab, 3))
    with pytest.raises(DrnoError, match=r"trained on blocks\.2"):
        study.but(sae=tmp_path / "layer2", layers=[3]).compare(["none", "drno"])
    with pytest.raises(DrnoError, match="other weights"):
        saes(Study(model=Model(*tiny(seed=1)), sae=tmp_path, **SMALL).lab)


def test_a_method_that_cannot_run_is_listed_while_the_others_finish():
    study = Study("data/questions.csv", Model(*tiny("llama")), max_new_tokens=3, steps=2, nli=None)
    results = study.compare(["none", "drno", "semantic_entropy", "learned"])
    assert list(results.table.method) == ["none", "semantic_entropy", "learned"]
    assert "abstains correctly on 0" in results.skipped["drno"] and "drno could not run" in repr(results)
    assert results.table.truncated[0] > 0


def test_a_model_at_chance_is_called_out():
    rng = np.random.default_rng(0)
    items = [Item(str(i), f"Q{i}?", i % 4 > 0, (rng.choice(list("xyz")),), tuple("xyz")) for i in range(400)]
    assert "at about chance" in Study(Corpus(items), Model(*tiny("llama"))).compare(["none"]).warnings[0]


def test_a_users_own_score_and_gate_run_but_do_not_save(study, tmp_path):
    gate = Gate(FunctionReadout((4,), lambda h: h[:, 0, 0]))
    steered = study.adopt(Policy(study.lab.prompt, (Intervention(2, torch.ones(32), gate=gate),)))
    scored = study.adopt(Policy(study.lab.prompt, rejection=Rejection(lambda table: table.question.str.len(), 0)))
    assert set(study.evaluate(steered).gate) <= {0, 1} and study.evaluate(scored).abstained.all()
    for policy in (steered, scored):
        with pytest.raises(DrnoError, match="cannot be saved"):
            policy.save(tmp_path / "policy")


def test_text_and_image_rows_mix(study):
    corpus = Corpus(
        replace(i, image=None, question=f"{i.id}?") if n % 3 == 0 else i for n, i in enumerate(study.corpus)
    )
    assert len(Study(corpus, study.model, steps=2).compare(["none", "learned"]).items) == 2 * len(study.test)


def test_a_guarantee_comes_from_items_that_nothing_else_used():
    items = Corpus(Item(str(i), f"What is {i}?", i % 2 == 0, ("red",), ("red", "blue")) for i in range(900))
    study = Study(items, Model(*tiny("llama")), max_refusal=0.2)
    results, held = study.compare(["none", "logit_bias"]), study.corpus.part("calibration")
    assert results.best.method == "guaranteed" and "at most 20%" in results.best.settings["guarantee"]
    assert {i.id for i in held}.isdisjoint(i.id for i in [*study.lab.mine, *study.lab.validation, *study.test])
    assert study.constraint.rate(study.evaluate(results.best, "calibration")) < 0.2
    assert [i.id for i in study.test] == [i.id for i in prepare(items).part("test")]


def test_too_little_data_for_a_guarantee_is_said_before_the_model_loads():
    with pytest.raises(DrnoError, match="more"):
        Study(model="no/such-model", max_refusal=0.01)


def test_drno_run_writes_its_folder(tiny_vlm, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["run", "--model", tiny_vlm, "--methods", "none,drno", "--limit", "160", "--out", str(tmp_path)]) == 0
    assert str(tmp_path / "report.html") in capsys.readouterr().out
    assert {f.name for f in tmp_path.iterdir()} == {
        "report.html",
        "policy",
        "items.parquet",
        "results.csv",
        "notes.txt",
    }
    table, items = pd.read_csv(tmp_path / "results.csv"), pd.read_parquet(tmp_path / "items.parquet")
    assert list(table.columns[:7]) == ["method", "ans", "unans", "hm", "ci_low", "ci_high", "selected"]
    assert table.selected.sum() == 1 and Policy.load(tmp_path / "policy").method == table.method[table.selected].item()
    none = items[(items.method == "none") & items.answerable]
    assert table.ans[0] == pytest.approx(100 * none.correct.mean(), abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv"], "missing.csv"),
        (["--model", "/no/such/model"], "Cannot load the model"),
        (["--methods", "nnoe"], "Did you mean 'none'"),
        (["--layers", "99", "--methods", "dense"], "no layer 99"),
        (["--ks", "0"], "at least 1"),
        (["--column", "question"], "OURS=YOURS"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(tiny_vlm, tmp_path, capsys, arguments, message):
    assert main(["run", "--model", tiny_vlm, "--limit", "160", "--out", str(tmp_path / "out"), *arguments]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
