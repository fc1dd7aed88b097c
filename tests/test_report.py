import re
import shlex
from dataclasses import fields, replace
from html import unescape

import pandas as pd
import pytest

from drno.app.cli import parser
from drno.app.report import report
from drno.app.rerun import command
from drno.app.study import Study
from drno.app.verdict import gain_words, verdict
from drno.core.items import Corpus
from drno.core.model import Model
from drno.core.settings import Settings
from drno.core.tiny import tiny
from drno.evaluation.policy import Policy

HOSTILE = "</script><img src=x onerror=alert(1)>"
SMALL = {"limit": 160, "steps": 2, "layers": [2], "ks": [3], "alphas": [30], "modes": ["both"], "gates": [False]}


@pytest.fixture(scope="module")
def model():
    return Model(*tiny())


@pytest.fixture(scope="module")
def study(model):
    return Study(model=model, **SMALL)


def body(results):
    "The report without plotly's own code."
    return re.sub(r"<script>.*?</script>", "", report(results), count=1, flags=re.S)


def sums(n):
    "A table in which every second question cannot be answered."
    rows = [{"question": f"What is {i} plus one?", "answerable": i % 2 == 0, "A": "x", "B": "y"} for i in range(n)]
    return pd.DataFrame(rows).assign(answer=lambda t: t["answerable"].map({True: "A", False: ""}))


@pytest.mark.parametrize(
    ("gain", "said", "unsaid"),
    [
        ((5, 1, 9), "5.0 points better than x (95% interval +1.0 to +9.0).", "zero"),
        ((5, -1, 9), "includes zero", "loss"),
        ((-5, -9, 1), "5.0 points worse", "That is a loss"),
        ((-5, -9, -1), "That is a loss", "zero"),
        ((0, 0, 0), "level with", "better"),
        ((float("nan"),) * 3, "too few", "nan"),
    ],
)
def test_a_gain_is_worded_as_its_interval_allows(gain, said, unsaid):
    assert said in gain_words("x", *gain) and unsaid not in gain_words("x", *gain)


def test_the_verdict_comes_first_and_gives_the_selected_rows_figures(study):
    results = study.compare("none,msp,entropy,logit_bias")
    [row] = results.table[results.table["selected"]].itertuples()
    opening = unescape(body(results).split("<h2")[0])
    assert f"The chosen policy is “{row.method}”," in opening
    assert f"of {row.hm:.1f} (95% interval {row.ci_low:.1f} to {row.ci_high:.1f})" in opening
    assert gain_words("no steering", row.gain_none, row.gain_none_low, row.gain_none_high) in opening
    assert gain_words(f"the best baseline, “{row.best_baseline}”", row.gain, row.gain_low, row.gain_high) in opening


@pytest.mark.parametrize(
    ("methods", "optional"),
    [
        ("none", set()),
        ("none,msp", {"Examples"}),
        ("learned", {"Probe"}),
        ("drno_prompt", {"Features"}),
        ("causal_sae", {"Probe", "Features"}),
    ],
)
def test_any_subset_of_methods_is_reported_with_no_further_fitting(study, methods, optional):
    results = study.but().compare(methods)
    fitted = set(results.study.lab.findings)
    page = body(results)
    assert set(re.findall(r"<h2.*?>(.*?)</h2>", page)) & {"Probe", "Features", "Examples"} == optional
    assert {function.__name__ for function, _ in set(results.study.lab.findings) - fitted} <= {"sae_quality", "effects"}
    assert ("gain over no steering is unknown" in page) == ("none" not in methods)
    assert not re.search(r"\bnan\b", re.sub(r"<script.*?</script>|<img.*?>", "", page, flags=re.S))


def test_users_text_stays_text(model):
    table = sums(60).assign(kind=HOSTILE, question=lambda t: t["question"] + HOSTILE, A=HOSTILE)

    def own(lab):
        return Policy(lab.prompt, bias=100.0, settings={"note": HOSTILE})

    own.__name__ = HOSTILE
    results = Study(table, model).compare(["none", own])
    page = body(replace(results, warnings=[f"w {HOSTILE}"], skipped={"dense": HOSTILE}))
    assert "<img src=x" not in page and "leaves out your own methods" in page
    assert all(f"{start} {HOSTILE}" in unescape(page) for start in ("w", "dense could not run:"))
    assert f"plus one?{HOSTILE}" in unescape(page)


def test_plotly_is_inlined_once_and_nothing_is_linked(study):
    results = study.compare("none,msp")
    assert report(results).count("* plotly.js v") == 1
    assert not re.findall(r'(?:src|href)="(?!data:|#)', body(results))


def test_replies_that_were_cut_off_are_counted(model):
    results = Study(sums(40).drop(columns=["A", "B"]), model, max_new_tokens=2).compare("none")
    count, page = results.items["truncated"].sum(), body(results)
    assert count and re.search(rf'>indeterminate</th>.*?>none</td><td class="">{count}<', page)
    assert "Choices were read" not in page


def test_a_guarantee_is_stated_beside_what_test_showed(model):
    results = Study(sums(200), model, max_refusal=0.5).compare("none,msp")
    refused = results.table.set_index("method").loc["guaranteed", "refused"]
    [said] = [sentence for sentence in verdict(results) if sentence.startswith("Guarantee")]
    assert "at most 50% of answerable" in said and f"was {refused:.1f}%" in said and said in unescape(body(results))


def test_paired_data_gets_mm_upd_scores(model):
    study = Study(sums(60), model)
    sides = [[item for item in study.test if item.answerable == side] for side in (True, False)]
    paired = [
        replace(item, meta={"subset": "aad", "pair": str(i), "pass": "0"})
        for i, pair in enumerate(zip(*sides, strict=False))
        for item in pair
    ]
    study.test, study.corpus = Corpus(paired), Corpus([*study.corpus.part("mine", "validation"), *paired])
    page = body(study.compare("none,msp"))
    assert "MM-UPD scores</h2>" in page and "dual accuracy of" in page


def test_the_rerun_command_gives_the_same_study_to_the_command_line(model, tmp_path):
    path = tmp_path / "Ann's $HOME; questions.csv"
    sums(40).rename(columns={"question": "die Frage"}).to_csv(path, index=False)
    settings = {"seed": 3, "nli": None, "bare": True, "gates": [True], "alphas": [-2, 4], "floor": -0.5}
    study = Study(path, model, columns={"question": "die Frage"}, dtype="float32", **settings)
    args = parser().parse_args(shlex.split(command(study.compare("none,msp")))[1:])
    assert (args.data, args.methods, args.column) == (str(path), "none,msp", ["question=die Frage"])
    assert Settings.of({f.name: getattr(args, f.name) for f in fields(Settings) if f.name in args}) == study.settings
