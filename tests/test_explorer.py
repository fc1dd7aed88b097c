import io
import re
import threading
from datetime import UTC, datetime
from html import unescape

import pandas as pd
import pytest
from IPython.core.events import EventManager, available_events
from PIL import Image

from drno.app import inspection, widgets
from drno.app.bench import OWN
from drno.app.feature_view import heading
from drno.app.gallery import changed
from drno.app.study import Study
from drno.app.trials import DIRECTIONS, GATES
from drno.core import passes, store
from drno.core.errors import DrnoError
from drno.core.model import Model, blocks
from drno.core.tiny import tiny
from drno.evaluation.policy import Policy
from drno.mine import saes

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def study():
    return Study(model=Model(*tiny()), limit=160, layers=[2, 3], alphas=[200])


@pytest.fixture
def explorer(study):
    return study.explore()


@pytest.fixture
def bench(explorer):
    explorer.tabs.selected_index = 1
    assert explorer.bench.loaded and not explorer.bench.error
    return explorer.bench


def upload(bench, content=None):
    Image.new("RGB", (40, 30), "teal").save(buffer := io.BytesIO(), "PNG")
    about = {"name": "a.png", "type": "image/png", "size": 1, "last_modified": datetime.now(UTC)}
    bench.question.upload.value = [about | {"content": memoryview(content or buffer.getvalue())}]


def test_making_an_explorer_runs_nothing_and_a_tab_loads_only_itself(study):
    fresh = study.but()
    explorer = fresh.explore()
    assert "lab" not in vars(fresh)
    explorer.show()
    assert [panel.loaded for panel in explorer.tabs.children] == [True, False, False]
    assert not fresh.lab.trials and "detector" not in {function.__name__ for function, _ in fresh.lab.findings}


def test_no_test_item_reaches_the_model(study, monkeypatch):
    asked, keys = set(), passes._keys
    held_out = set(study.lab.queries(study.test))
    monkeypatch.setattr(passes, "_keys", lambda model, jobs: asked.update(j.query for j in jobs) or keys(model, jobs))
    explorer = study.but().explore()
    for index in (1, 2, 0):
        explorer.tabs.selected_index = index
    offered = [item for items in explorer.bench.question.by_kind.values() for item in items]
    assert asked and not asked & held_out and {item.split for item in offered} == {"mine", "validation"}


def test_choosing_a_layer_and_a_feature_redraws_everything(study, explorer):
    view = explorer.features
    view.show()
    view.layer.value = 3
    view.table.value = feature = view.table.rows[1][0]
    fired, row = inspection.firing(study.lab, 3, feature), inspection.feature_table(study.lab, 3).loc[feature]
    assert f"Feature {feature} of layer 3" in view.heading.value and view.maps.children[0].data[-1].y == (row.effect,)
    assert max(max(box.x) for box in view.spread.children[0].data) == fired["activation"].max()
    assert study.lab.mine[fired["activation"].idxmax()].question in view.examples.value
    assert "data:image/jpeg" in view.examples.value and "□" in view.examples.value


def test_neuronpedia_is_linked_only_for_a_hosted_sae(study):
    lab = study.but().lab
    assert "neuronpedia" not in heading(lab, 2, 5)
    saes(lab)[2].cfg.metadata.neuronpedia_id = "gpt2-small/3-res-jb"
    assert 'href="https://neuronpedia.org/gpt2-small/3-res-jb/5"' in heading(lab, 2, 5)


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3_5_text"])
def test_promoted_tokens_are_those_of_the_models_own_head(architecture, monkeypatch):
    hf, tokenizer = tiny(architecture)
    direction = hf.get_output_embeddings().weight[40].detach()
    sae = type("OneFeature", (), {"W_dec": direction[None]})
    monkeypatch.setattr(inspection, "saes", lambda lab: {2: sae})
    lab = type("Lab", (), {"model": Model(hf, tokenizer)})
    assert inspection.promoted(lab, 2, 0).index[0] == 40


@pytest.mark.parametrize(("direction", "gate"), list(zip([*DIRECTIONS, "gradient"], GATES, strict=True)))
def test_the_bench_shows_what_the_kept_policy_does(study, explorer, bench, direction, gate, tmp_path):
    bench.setting.direction.value, bench.setting.gate.value, bench.setting.alpha.value = direction, gate, 60
    bench.keep.click()
    policy = Policy.load(explorer.policy.save(tmp_path / "kept"), study.model)
    [row] = study.lab.table(policy, [bench.trial.item]).itertuples()
    shown = [float(p) for p in re.findall(r">([\d.]+)%<", bench.result.value)][1::2]
    assert shown == pytest.approx([100 * p for p in row.probabilities], abs=0.06)
    assert f'reply-after">{row.reply}<' in bench.result.value
    assert ("none: always 1" if gate == "none" else f">{row.gate:.2f}<") in bench.result.value


def test_a_new_alpha_costs_one_pass_and_a_typed_question_is_never_stored(study, bench):
    bench.setting.gate.value = "signed probe"
    stored, calls = store.sizes(), []
    bench.question.kind.value = OWN
    upload(bench)
    bench.question.options.value, bench.question.question.value = f"{HOSTILE}\nblue", "What colour is it?"
    assert bench.trial.item.image and "<img src=x" not in bench.result.value and HOSTILE in unescape(bench.result.value)
    hf = study.model.hf
    with (
        blocks(hf)[-1].register_forward_hook(lambda *_: calls.append("decoder")),
        hf.model.vision_model.register_forward_hook(lambda *_: calls.append("image")),
    ):
        bench.setting.alpha.value = 17
    assert not bench.error and calls == ["decoder"] and store.sizes() == stored


def test_a_free_form_question_gets_generated_replies(study):
    bench = study.but(max_new_tokens=3).explore().bench
    bench.show()
    bench.question.kind.value, bench.question.question.value = OWN, "Why?"
    assert not bench.error and "reply-after" in bench.result.value and not bench.setting.alpha.continuous_update


@pytest.mark.parametrize(
    ("text", "message"), [("99999", "no feature 99999"), ("-1", "no feature -1"), (HOSTILE, "a whole number")]
)
def test_a_mistake_is_a_message_and_leaves_no_stale_reply(bench, text, message):
    bench.setting.up.value = text
    assert message in bench.status.value and "<img" not in bench.status.value and not bench.result.value
    bench.setting.up.value = "3"
    assert not bench.error and "reply-after" in bench.result.value


def test_a_file_that_is_no_image_is_a_message(bench):
    bench.question.kind.value, bench.question.options.value = OWN, "a\nb"
    upload(bench, b"not an image")
    bench.question.question.value = "What is it?"
    assert "Cannot read" in bench.error
    bench.question.clear.click()
    assert not bench.error


def test_there_is_no_policy_until_one_is_kept(explorer):
    with pytest.raises(DrnoError, match="Keep as a policy"):
        _ = explorer.policy


def test_without_mined_features_the_gradient_still_steers():
    rows = [{"question": f"Is {i} {HOSTILE}?", "answerable": i % 2 == 0, "A": "x", "B": "y"} for i in range(14)]
    table = pd.DataFrame(rows).assign(answer=lambda t: t["answerable"].map({True: "A", False: ""}), kind=HOSTILE)
    explorer = Study(table, Model(*tiny("llama")), layers=[2]).explore()
    explorer.show()
    assert "mining needs at least 3" in explorer.features.error
    explorer.tabs.selected_index = 1
    assert explorer.bench.setting.direction.value == "gradient" and "needs no features" in explorer.bench.status.value
    explorer.tabs.selected_index = 2
    shown = explorer.bench.card.value + explorer.errors.summary.value + explorer.errors.cards.value
    assert not explorer.bench.error and not explorer.errors.error
    assert "<img src=x" not in shown and HOSTILE in unescape(shown)


def test_the_error_browser_filters_what_the_policy_changed(study, explorer, bench):
    bench.setting.direction.value, bench.setting.alpha.value = "gradient", 200
    explorer.tabs.selected_index = 2
    table = study.evaluate({"a": Policy(study.lab.prompt), "b": bench.setting.policy()}, "validation")
    counts = changed(table, "a", "b").value_counts(["outcome", "kind"])
    assert len(counts) > 1
    for (outcome, kind), n in counts.items():
        explorer.errors.outcome.value, explorer.errors.kind.value = outcome, kind
        assert explorer.errors.cards.value.count(f"</i> {outcome}<") == explorer.errors.cards.value.count("<b>") == n
    explorer.errors.source.value = "msp"
    explorer.errors.run.click()
    assert "Policy(msp" in explorer.errors.summary.value


def test_a_callback_on_another_thread_waits_for_the_running_cell(monkeypatch):
    shell = type("Shell", (), {"events": EventManager(None, available_events)})
    monkeypatch.setattr(widgets, "get_ipython", lambda: shell)
    monkeypatch.setattr(widgets, "turns", widgets.turns.__wrapped__)
    panel, done = widgets.Panel(), threading.Event()
    shell.events.trigger("post_run_cell", None)
    shell.events.trigger("pre_run_cell", None)
    threading.Thread(target=panel.attempt, args=[done.set], daemon=True).start()
    assert not done.wait(0.1)
    shell.events.trigger("post_run_cell", None)
    assert done.wait(5)
