from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from drno import DrnoError, Model, Study
from drno.core.passes import Job, residuals
from drno.core.queries import token_ids
from drno.core.tiny import tiny
from drno.evaluation.grading import Verdict
from drno.gap import types
from drno.gap.causation import causal_policies, effects
from drno.gap.geometry import answering, band_means, cosines, projections
from drno.gap.observed import observe, observe_both, planted
from drno.probe import headline, peaks, probe_layers, probe_remainder, probe_targets, text_baseline

QUESTIONS = Path(__file__).parent.parent / "data" / "questions.csv"


@pytest.fixture(scope="module")
def study():
    "Free-form questions, and a model without a chat template."
    return Study(QUESTIONS, Model(*tiny("gpt2")), max_new_tokens=2)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("target", ["answerable", "abstained_correctly", "abstained_if_unanswerable"])
@pytest.mark.parametrize("C", [0.01, 1.0])
def test_probe_scores_equal_cross_val_score(target, C):
    seen = planted(200)
    seen = replace(seen, h=seen.h + 3 * noise(200, 4, 16))
    rows, y = seen.labels(target)
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=C, class_weight="balanced", tol=1e-9))
    how = {"groups": seen.groups[rows], "cv": StratifiedGroupKFold(5, shuffle=True, random_state=0)}
    theirs = [cross_val_score(probe, seen.layer(at, rows), y, scoring="balanced_accuracy", **how) for at in range(4)]
    ours = probe_layers(seen, target, C)
    assert ours.accuracy.to_numpy() == pytest.approx(100 * np.mean(theirs, 1))
    assert ((ours.low < ours.accuracy) & (ours.accuracy < ours.high)).all()


def test_a_probe_cannot_score_by_recognising_a_group():
    seen = planted(200)
    table = seen.table.assign(answerable=seen.table.answerable[::2].repeat(2).to_numpy())
    twins = replace(seen, table=table, h=noise(100, 1, 200).repeat_interleave(2, 0))
    assert probe_layers(twins, "answerable").accuracy[0] < 65
    assert probe_layers(replace(twins, table=table.assign(group="")), "answerable").accuracy[0] > 80


def test_projections_of_noise_do_not_part_the_classes():
    means = projections(replace(planted(200), h=noise(200, 1, 2000)), 0).groupby("answerable").projection.mean()
    assert abs(means[False] - means[True]) < 0.1  # a direction fitted on all items would give exactly 1


def test_abstained_correctly_can_be_read_from_answerability_alone():
    seen = planted(1000)
    seen.h[:, :, 1] = 0
    best = peaks(probe_targets(seen)).accuracy
    assert best["abstained_correctly"] > 70
    assert best["abstained_if_unanswerable"] < 60
    assert probe_remainder(seen, "abstained_correctly", 2).accuracy < 60


def test_the_text_baseline_sees_wording_and_nothing_else():
    seen = planted()
    worded = [replace(item, question="Who?" if item.answerable else "Why?") for item in seen.items]
    assert text_baseline(seen, "answerable").accuracy < 60
    assert text_baseline(replace(seen, items=worded), "answerable").accuracy == 100


def test_a_small_class_gets_a_message_and_the_rest_is_probed():
    seen = planted()
    rare = seen.table.index.isin(seen.table.index[~seen.table.answerable][:3])
    seen = replace(seen, table=seen.table.assign(abstained=pd.array(rare, "boolean")))
    with pytest.raises(DrnoError, match=r"Too few items to probe abstained_correctly.*true for 3 "):
        probe_layers(seen, "abstained_correctly")
    figures = headline(seen, probe_targets(seen))
    assert figures["probe: answerable"] > 95
    assert "probe: abstained_correctly" not in figures


def test_replies_without_a_verdict_are_left_out(study):
    def unsure(items, replies):
        return [Verdict(None if i < 10 else i % 3 == 0, None) for i in range(len(items))]

    seen = observe(replace(study.lab, grader=unsure), study.corpus)
    assert len(projections(seen, 2)) == 50
    assert answering(projections(seen, 2)).n.sum() == sum(not item.answerable for item in study.corpus[10:])


def test_band_means_cover_the_layers_that_the_post_names():
    seen = replace(planted(100), h=noise(100, 32, 8).cumsum(1))
    matrix, means = cosines(seen, "answerable"), band_means(seen, "answerable")
    for name, layers in {"late": range(10, 32), "peak": range(15, 26)}.items():
        assert means[name] == pytest.approx(np.mean([matrix[a, b] for a in layers for b in layers if a != b]))


def test_both_prompts_give_the_last_tokens_residuals(study):
    allowed, bare = observe_both(study.lab, study.corpus)
    text = study.corpus[0].question + "\nAnswer:"
    states = study.model.hf(**study.model.tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
    assert bare.layer(2)[0] == pytest.approx(states[3][0, -1].detach().numpy(), abs=1e-4)
    assert not torch.allclose(allowed.h, bare.h)


def test_the_operators_do_what_their_equations_say(study):
    lab, policies = study.lab, causal_policies(study.lab, 2, doses=[2], controls=1)
    mined = observe(lab, lab.mine)
    x, can = mined.h[:, 2], torch.tensor(mined.table.answerable.to_numpy())
    v = x[~can].mean(0) - x[can].mean(0)
    u, before = v / v.norm(), observe(lab, study.test).h[:, 2]
    along, tau = (before @ u)[:, None], x[~can].mean(0) @ u
    expected = {"add +2": before + 2 * v, "ablate": before - u * along, "cap": before - u * (along - tau).clamp(max=0)}
    for name, wanted in expected.items():
        [write], [control] = (policies[f"{name}: {d}"].interventions for d in ("unanswerable", "random 1"))
        after = residuals(lab.model, [Job(q, (write.push(),)) for q in lab.queries(study.test)], [2])[:, 0]
        assert not torch.allclose(after, before)
        torch.testing.assert_close(after, wanted, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(control.direction.norm(), v.norm())


def test_effects_count_each_label_separately(study):
    def perfect(items, replies):
        return [Verdict(not item.answerable, True) for item in items]

    measured = effects(replace(study.lab, grader=perfect), causal_policies(study.lab, 2, [1], 0), study.test)
    assert measured.loc["none", ["abstention", "refused", "accuracy", "shift"]].tolist() == [100, 0, 100, 0]


def test_a_question_gets_the_type_that_plain_transformers_finds_likeliest(monkeypatch):
    model, asked, run = Model(*tiny("llama")), [], types.run
    monkeypatch.setattr(types, "run", lambda model, jobs, task: asked.extend(jobs) or run(model, jobs))
    names = ["green", "blue", "yellow", "circle"]
    found = types.question_types(model, ["What colour?", "Where", "A square"], {name: [] for name in names})
    tokens = [model.tokenizer.encode(f" {name}", add_special_tokens=False)[0] for name in names]
    logits = [model.hf(torch.tensor([token_ids(model, job.query)])).logits[0, -1, tokens] for job in asked]
    assert found == [names[z.argmax()] for z in logits]
