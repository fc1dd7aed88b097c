import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from plain import close, placed, sample_items
from scipy.special import expit

from drno import DrnoError, Model, Policy, Prompt, Study
from drno.app.cli import main
from drno.core import forward, store
from drno.core.model import blocks
from drno.core.passes import residuals, run
from drno.core.tiny import ARCHITECTURES
from drno.evaluation.evaluator import Plan, evaluate
from drno.evaluation.policy import Intervention, Origin, Probe
from drno.evaluation.readouts import Gate, Readout

FIXTURES = Path(__file__).parent / "fixtures"


def gated(model, reads, items):
    "Writes at layers 1 and 2, the first through a signed gate that is neither always open nor always shut."
    rng, prompt = torch.Generator().manual_seed(0), Prompt(max_new_tokens=4)
    readout = Readout(reads, torch.randn(32 * len(reads), 1, generator=rng), torch.zeros(1))
    u = readout(residuals(model, Plan(model, [Policy(prompt)], items).jobs(Policy(prompt)), reads))
    gate = Gate(readout, float(u.mean()), float(u.std()), floor=-1.0)
    parts = (
        Intervention(1, torch.randn(32, generator=rng), 2.0, gate),
        Intervention(2, torch.ones(32), operator="ablate"),
    )
    return Policy(prompt, parts, origin=Origin.of(model), model=model)


def said(policy, hf, items, **settings):
    inputs = policy.inputs(items).to(hf.device)
    tokens = hf.generate(**inputs, max_new_tokens=4, **{"do_sample": False} | settings)[:, inputs.input_ids.shape[1] :]
    return [text.strip() for text in policy.model.tokenizer.batch_decode(tokens, skip_special_tokens=True)]


@pytest.mark.parametrize("reads", [(1,), (0, 3)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_your_own_generate_says_what_the_evaluator_said(architecture, reads):
    model, (mine, _) = Model(*placed(architecture, depth=4)), placed(architecture, depth=4)
    items = sample_items(model.sees, options=())[:6]
    policy = gated(model, reads, items)
    inputs = policy.inputs(items).to(mine.device)
    expected, before = evaluate(model, {"it": policy}, items).reply.tolist(), mine(**inputs).logits
    with policy.applied(mine):
        for settings in ({}, {"use_cache": False}):
            assert [text.split("\n")[0] for text in said(policy, mine, items, **settings)] == [
                e.split("\n")[0] for e in expected
            ]
    assert said(policy, mine, items) != expected and mine(**inputs).logits.equal(before)
    assert "generate" not in vars(mine)


@pytest.mark.parametrize("room", [forward.HELD_TOKENS, 0])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_ask_runs_the_layers_below_its_write_once_while_there_is_room(architecture, room, monkeypatch):
    monkeypatch.setattr(forward, "HELD_TOKENS", room)
    model, calls = Model(*placed(architecture, depth=4)), []
    policy = gated(model, (2,), items := sample_items(model.sees)[:6])
    expected = expit(evaluate(model, {"it": policy}, items).margin.to_numpy())
    with blocks(model.hf)[0].mlp.register_forward_hook(lambda *_: calls.append(1)):
        close([reply.score for reply in policy.ask(items)], expected)
    assert len(calls) == (1 if room else 2)


def test_a_gated_pass_is_found_in_the_store_whatever_items_it_is_asked_with():
    model, items = Model(*placed("llama")), sample_items(False)
    policy = gated(model, (1, 3), items)
    evaluate(model, {"it": policy}, items)
    before = store.sizes()
    for item in items:
        evaluate(model, {"it": policy}, [item])
    assert store.sizes() == before


@pytest.fixture(scope="module")
def text_policy():
    return gated(Model(*placed("llama")), (4,), sample_items(False, options=()))


def test_beams_samples_and_both_padding_sides_start_from_the_steered_logits(text_policy):
    policy, hf, items = text_policy, placed("llama")[0], sample_items(False, options=())[2:5]
    jobs = Plan(policy.model, [policy], items).jobs(policy)
    expected, token = torch.tensor([r["watched"][0] for r in run(policy.model, jobs)]), jobs[0].query.watch[0]
    texts = [job.query.text for job in jobs]
    right = policy.model.tokenizer(
        texts, padding=True, padding_side="right", add_special_tokens=False, return_tensors="pt"
    ).to(hf.device)
    with policy.applied(hf):
        for settings in ({"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}):
            out = hf.generate(
                **policy.inputs(items).to(hf.device),
                max_new_tokens=3,
                output_logits=True,
                return_dict_in_generate=True,
                **settings,
            )
            close(out.logits[0][:, token], expected.repeat_interleave(2))
        close(hf(**right).logits[range(3), right.attention_mask.sum(1) - 1, token].detach(), expected)


def test_a_pipeline_is_steered(text_policy):
    pipe = transformers.pipeline("text-generation", *[placed("llama")[0]], tokenizer=text_policy.model.tokenizer)
    settings = {"max_new_tokens": 4, "do_sample": False, "return_full_text": False, "add_special_tokens": False}
    with text_policy.applied(pipe.model):
        [reply] = pipe(text_policy.text("Where is the circle?"), **settings)
    assert reply["generated_text"].strip() == text_policy.ask("Where is the circle?").text


def test_what_cannot_be_applied_says_so(text_policy):
    hf = placed("llama")[0]
    for policy, model, message in [
        (replace(text_policy, bias=1.0), hf, "policy.ask"),
        (text_policy, placed("llama", seed=1)[0], "weights differ"),
    ]:
        with pytest.raises(DrnoError, match=message), policy.applied(model):
            pass
    with text_policy.applied(hf), pytest.raises(DrnoError, match="already applied"), text_policy.applied(hf):
        pass
    with text_policy.applied(text_policy.model.hf), pytest.raises(DrnoError, match="steered twice"):
        text_policy.ask("Where?")


def test_inputs_that_were_tiled_otherwise_are_refused():
    model, [item, *_] = Model(*placed("idefics3")), sample_items(True)
    policy = gated(model, (1,), sample_items(True))
    tiled = model.processor(text=policy.text("Where?", item.image), images=[item.image.open()], return_tensors="pt")
    with pytest.raises(DrnoError, match=r"policy\.inputs"), policy.applied(model.hf):
        model.hf.generate(**tiled.to(model.hf.device), max_new_tokens=1)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.hf.modules())


RELOAD = """
import json, sys, drno
items = drno.Study(model="unused", limit=160).test
questions = [[getattr(item, name) for item in items] for name in ("question", "image", "options")]
print(json.dumps([[reply.abstained for reply in drno.Policy.load(folder).ask(*questions)] for folder in sys.argv[1:]]))
assert "sae_lens" not in sys.modules
"""


def test_reloaded_policies_reproduce_their_test_predictions_in_a_fresh_process(tiny_vlm, tmp_path):
    results = Study(model=tiny_vlm, limit=160, steps=4, dtype="float32").compare()
    folders = [policy.save(tmp_path / name) for name, policy in results.policies.items()]
    environment = os.environ | {"DRNO_HOME": str(tmp_path / "store")}
    done = subprocess.run([sys.executable, "-c", RELOAD, *folders], env=environment, capture_output=True, check=True)
    assert json.loads(done.stdout) == [
        rows.abstained.tolist() for _, rows in results.items.groupby("method", sort=False)
    ]
    assert not (tmp_path / "store").exists()


def test_drno_ask_takes_a_question_or_a_file(tiny_vlm, tmp_path, capsys):
    folder = str(Policy(bias=50, model=Model(tiny_vlm)).save(tmp_path / "policy"))
    (tmp_path / "new.csv").write_text("id,question,A,B\n007,Which?,red,blue\n")
    assert main(["ask", folder, "Which?", "--options", "red", "blue", "--image", "data/pictures/scene000.png"]) == 0
    assert main(["ask", folder, "--file", str(tmp_path / "new.csv")]) == 0
    one, row = map(json.loads, capsys.readouterr().out.splitlines())
    assert (one["text"], one["abstained"], row["id"], row["abstained"]) == ("Unanswerable", True, "007", True)


def test_ask_refuses_mismatched_lists_and_stores_nothing(text_policy):
    before = store.sizes()
    assert len(text_policy.ask(["A secret?", "Another?"], options=[["a", "b"], None], context="Private.")) == 2
    assert store.sizes() == before
    with pytest.raises(DrnoError, match="2 questions, but context has 1"):
        text_policy.ask(["a", "b"], context=["c"])


def test_a_version_1_folder_opens_whole():
    policy = Policy.load(FIXTURES / "policy_v1", model=Model(*placed("llama")))
    [write], rule = policy.interventions, policy.rejection
    assert (policy.method, policy.bias, policy.prompt.lead, policy.settings["k"]) == ("fixture", 0.5, "Answer: ", 3)
    assert (write.layer, write.strength, write.operator) == (2, 0.25, "add") and write.direction.equal(
        torch.arange(32.0)
    )
    assert (write.gate.threshold, write.gate.temperature, write.gate.floor) == (1.0, 0.5, -1.0)
    close(write.gate.readout(torch.ones(1, 1, 32)), [1.0])
    assert isinstance(rule.score, Probe) and (rule.threshold, rule.score.weights) == (float("inf"), {"margin": 2.0})
    assert replace(policy, origin=None).ask("Which?", options=["red", "blue"]).text in ("red", "blue", "Unanswerable")


def test_newer_or_damaged_folders_are_refused_clearly(text_policy, tmp_path):
    file = text_policy.save(tmp_path) / "policy.json"
    (tmp_path / "tensors.safetensors").write_bytes(b"\x80\x04cos\nsystem\n")
    with pytest.raises(DrnoError, match="not a whole policy"):
        Policy.load(tmp_path)
    file.write_text(file.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(DrnoError, match="Upgrade drno"):
        Policy.load(tmp_path)
