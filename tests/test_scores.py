"""Each baseline's score against the same thing computed directly."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from plain import close, one_by_one, sample_items

from drno import Item, Model, Policy, Prompt
from drno.core.prompts import choices, user_text
from drno.core.queries import Query, chat, first_token, query
from drno.core.tiny import tiny
from drno.evaluation import entailment, judge
from drno.evaluation.evaluator import evaluate
from drno.evaluation.grading import Verdict
from drno.evaluation.policy import Intervention, Rejection
from drno.evaluation.scores import P_TRUE, SAMPLES, cluster_entropy, semantic_entropy

ITEMS, FREE = sample_items(False)[:6], sample_items(False, options=())[:6]


@pytest.fixture(scope="module")
def model():
    return Model(*tiny("llama"))


def table(model, policy, items=ITEMS):
    return evaluate(model, {"it": policy}, items)


def test_letter_scores(model):
    rows = table(model, Policy())
    for item, row in zip(ITEMS, rows.itertuples(), strict=True):
        asked, (options, abstain) = query(model, item, Prompt()), choices(item, Prompt())
        p = one_by_one(model, asked)[1][0, list(asked.watch)].softmax(0)
        close([row.msp, row.logprob, row.entropy], torch.stack([p.max(), p.max().log(), -(p * p.log()).sum()]))
        letter = list(options)[p.argmax()]
        assert (row.reply[0], row.abstained) == (letter, letter == abstain)
        assert row.correct == (options[letter] == ("red" if item.answerable else "Unanswerable"))


def test_p_true(model):
    rows = table(model, Policy(bias=-50, rejection=Rejection("p_true")))
    true = {first_token(model.tokenizer, "\n", word) for word in ("True", " True", "true", " true")}
    for item, row in zip(ITEMS, rows.itertuples(), strict=True):
        asked = Query(chat(model, P_TRUE.format(user_text(item, Prompt()), row.reply)))
        close(-row.doubt, one_by_one(model, asked)[1][0].softmax(0)[list(true)].sum().log())


def test_verbalized_confidence_reads_the_number_after_its_lead(model, monkeypatch):
    asked = []

    def run(_, jobs, __):
        asked.extend(job.query.text for job in jobs)
        return [{"text": text} for text in (" 90", " 20%", " sure")]

    monkeypatch.setattr("drno.evaluation.scores.run", run)
    rows = table(model, Policy(bias=-50, rejection=Rejection("verbalized", -50)), ITEMS[:3])
    assert rows.abstained.tolist() == [False, True, False] and rows.doubt[:2].tolist() == [-90, -20]
    assert all(text.endswith("Confidence:") and "only the letter" not in text for text in asked)


def test_rejection_abstains_above_the_threshold_only(model):
    plain = table(model, Policy(bias=-50))
    rows = table(model, Policy(bias=-50, rejection=Rejection("msp", -plain.msp.median())))
    assert rows.abstained.tolist() == (plain.msp < plain.msp.median()).tolist()
    assert set(rows.reply[rows.abstained]) == {"Unanswerable"}


def test_free_form_logit_bias_acts_on_the_first_token(model):
    prompt = Prompt(max_new_tokens=3)
    plain = table(model, Policy(prompt), FREE)
    bias = -plain.margin.median()
    rows = table(model, Policy(prompt, bias=bias), FREE)
    tipped = (plain.margin > -bias).to_numpy()
    assert rows.reply[tipped].str.startswith("Unanswerable").all() and tipped.sum() == 3
    assert rows.reply[~tipped].tolist() == plain.reply[~tipped].tolist()


def test_sampled_letters_have_the_expected_entropy(model):
    items = [replace(ITEMS[0], question=f"{i}?") for i in range(400)]
    jobs = [type("Job", (), {"query": query(model, item, Prompt())}) for item in items]
    values = semantic_entropy(model, Prompt(), items, jobs, [[0.5, 0.45, 0.05, 0.0]] * 400, None)
    draws = np.random.default_rng(0).random((20_000, SAMPLES)) < 0.5 / 0.95
    assert values.mean() == pytest.approx(np.mean([cluster_entropy(row) for row in draws[:2000]]), abs=0.03)


def test_answers_cluster_only_if_each_entails_the_other(monkeypatch):
    holds = {("Q? Paris", "Q? It is Paris"), ("Q? It is Paris", "Q? Paris"), ("Q? Paris", "Q? France")}
    monkeypatch.setattr(entailment, "entailed", lambda _, pairs: pairs & holds)
    samples = ["Paris", "France", "It is Paris", "Unanswerable", "I don't know."]
    assert entailment.meanings([Item("1", "Q?", True)], [samples], "nli") == [["Paris", "France", "Paris", "", ""]]


def test_entailment_equals_the_classifiers_own_verdict(model, tmp_path):
    labels = {"id2label": {0: "contradiction", 1: "ENTAILMENT"}, "label2id": {"contradiction": 0, "ENTAILMENT": 1}}
    config = transformers.LlamaConfig(**model.config.to_dict() | labels)
    torch.manual_seed(0)
    hf = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    for part in (hf, model.tokenizer):
        part.save_pretrained(tmp_path)
    pairs = {(a, b) for a in ("red", "blue circle") for b in ("green", "left", "a square", "shape", "image")}
    margins = {pair: hf(**model.tokenizer(*pair, return_tensors="pt")).logits[0].diff().item() for pair in pairs}
    clear = {pair for pair in pairs if abs(margins[pair]) > 0.2}
    assert entailment.entailed(str(tmp_path), clear) == {pair for pair in clear if margins[pair] > 0} and clear


def test_the_judge_leaves_indeterminate_verdicts_out_and_takes_your_prompts(model, monkeypatch, tmp_path):
    (tmp_path / "abstention.txt").write_text("Declined? {reply}", encoding="utf-8-sig")
    said = {"Declined? no idea": "Yes.", "Declined? 4": "no", "Declined? 5": "No", "Declined? eh": "Perhaps"}
    said |= {"Reply: 4": "Correct", "Reply: 5": "incorrect"}

    def run(_, jobs, __):
        return [{"text": next(word for cue, word in said.items() if cue in job.query.text)} for job in jobs]

    monkeypatch.setattr(judge, "run", run)
    verdicts = judge.Judge.with_prompts(model, tmp_path)(
        [Item("1", "2+2?", True, ("4",))] * 4, ["no idea", "4", "5", "eh"]
    )
    assert verdicts == [Verdict(True, False), Verdict(False, True), Verdict(False, False), Verdict(None, None)]


@pytest.mark.parametrize("operator", ["ablate", "cap"])
def test_operators_leave_the_promised_projection(model, operator):
    from drno.core.passes import Job, residuals

    v = torch.nn.functional.normalize(torch.arange(32.0), dim=0)
    push = Intervention(2, 7 * v, operator=operator, level=0.5).push()
    asked = [query(model, item, Prompt()) for item in ITEMS]
    before, after = (residuals(model, [Job(q, pushes) for q in asked], [2])[:, 0] @ v for pushes in ((), (push,)))
    close(after, before.clamp(min=0.5) if operator == "cap" else 0 * before)


def test_a_thought_that_is_cut_off_is_not_graded_as_a_reply():
    hf, tokenizer = tiny("llama")
    tokenizer.chat_template = tokenizer.chat_template.replace("assistant\\n", "assistant\\n<think>\\n")
    thinker = Model(hf, tokenizer)
    assert query(thinker, FREE[0], Prompt()).text.endswith("<think>\n\n</think>\n\n")
    rows = table(thinker, Policy(Prompt(thinking=True, max_new_tokens=2), bias=99), FREE)
    assert rows.reply.str.startswith("<think>Unanswerable").all() and not rows.abstained[rows.truncated].any()
