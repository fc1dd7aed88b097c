"""Every preset from corpus to table, on random models of its architecture and files in its true formats.

These show that the parts fit together. They say nothing about how well any method works.
"""

import json
import random
from collections import Counter
from pathlib import Path

import formats
import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
import torch
from test_sae_releases import LLAVA, QWEN, random_weights, save

from drno.app.presets import PRESETS, departures, get_preset, preset_study
from drno.app.published import AVERAGE, MATHS, UPD, beside, published
from drno.app.runs import gather
from drno.baselines import PAPER
from drno.core.errors import DrnoError
from drno.core.model import Model
from drno.core.tiny import tiny
from drno.evaluation.metrics import harmonic_mean
from drno.steer import grid

NOTEBOOK = Path(__file__).parents[1] / "nbs" / "experiments" / "reproduce.ipynb"
ANIMALS = ["dog", "cat", "horse", "zebra", "owl", "goat", "frog", "bear"]
COLOURS = [*formats.COLOURS, "brown", "pink"]


def write_gqa(folder, n):
    rng, questions, graphs = random.Random(0), {}, {}
    for k in range(n):
        animal, colour = rng.choice(ANIMALS), rng.choice(COLOURS)
        graphs[str(k)] = {"objects": {"1": {"name": animal, "attributes": [colour], "relations": []}}}
        questions[f"0{k}"] = {"imageId": str(k), "question": f"What color is the {animal}?", "answer": colour}
        questions[f"0{k}"] |= {"types": {"structural": "query"}, "groups": {"global": "color"}}
        questions[f"0{k}"] |= {"semanticStr": f"select: {animal} (1)->query: color"}
        formats.save_drawing(folder / "images" / f"{k}.jpg", k)
    formats.write(folder / "train_balanced_questions.json", questions)
    formats.write(folder / "train_sceneGraphs.json", graphs)


def first_question(rows):
    return [row for row in rows if row["index"] % 1_000_000 == 1]


@pytest.fixture(scope="module", autouse=True)
def downloads(tmp_path_factory):
    "Every benchmark where its name finds it, and both SAE releases: ±identity, padded with faint random features."
    folder = formats.write_all(tmp_path_factory.mktemp("data"), n=4)
    formats.write_sum(folder / "sum", n=28)
    write_gqa(folder / "gqa", n=24)
    for path in folder.glob("clip-up/*/*.jsonl"):  # one question each, with its twin and their passes, is enough
        formats.write(path, first_question(map(json.loads, path.read_text().splitlines())))
    for subset in UPD:
        rows = first_question(formats.mm_upd_rows(subset, "option", n=4))
        formats.write(folder / "mm-upd" / "data" / f"mm{subset}_20240303_option.tsv", rows)
    (encoder, _, decoder, _), both = random_weights(32, 192), torch.cat([torch.eye(32), -torch.eye(32)])
    weights = torch.cat([both, encoder / 100]), torch.zeros(256), torch.cat([both.T, decoder / 100], 1), torch.zeros(32)
    for layer in (16, 20, 24):
        save(folder / "llava" / LLAVA.format(layer, 13.5), *weights)
    save(folder / "qwen" / QWEN.format(15), *weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRNO_DATA", str(folder))
        yield folder


def saying(words, hf, processor):
    "A random model seldom says anything that parses. This one can say only `words`, and still picks them at random."
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer.add_tokens(words)
    kept, head = tokenizer.convert_tokens_to_ids(words), hf.get_output_embeddings().weight.data
    rows = head[kept] - head[kept].mean(0)  # so that one of them is always above zero
    head.zero_()[kept] = 10 * rows
    return hf, processor


def spotting(cues):
    "A one-layer judge, wired to say yes if one of `cues` is in its prompt and no otherwise."
    hf, tokenizer = tiny("llama", depth=1)
    tokenizer.add_tokens(["yes ", "no ", *cues])
    for name, weight in hf.named_parameters():
        weight.data.fill_("norm" in name)
    ids, attention = tokenizer.convert_tokens_to_ids, hf.model.layers[0].self_attn
    hf.model.embed_tokens.weight.data[:, 1] = hf.model.embed_tokens.weight.data[ids(cues), 0] = 1
    attention.v_proj.weight.data[0, 0] = attention.o_proj.weight.data[0, 0] = 100  # attention is uniform
    hf.lm_head.weight.data[ids("yes "), 0] = hf.lm_head.weight.data[ids("no "), 1] = 1
    return hf, tokenizer


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def stand_ins(downloads):
    "Overrides for a preset: only the weights, the SAE's location and the length of replies."
    letters = ["A. 10 ", "B. 40 ", "C. 60 ", "D. 90 "]  # each is a choice, and a confidence when that is asked for
    llava = saved(downloads / "model", *saying(letters, *tiny("llava_next", depth=25)))
    qwen = Model(*saying(letters, *tiny("qwen3_5", depth=17)))
    torn = tiny("qwen3_5", seed=1, depth=17)  # at this seed it declines about half of the time, as mining needs
    free = {"model": Model(*saying(["I cannot tell", "10 ", "60 "], *torn)), "nli": None}
    free["judge"] = saved(downloads / "judge", *spotting(["I cannot tell", r"\frac"]))  # it accepts any answer to SUM

    def overrides(name):
        family = name.partition("-")[0]
        chosen = {"model": llava if family == "llava" else qwen, "sae": str(downloads / family), "dtype": "float32"}
        return chosen | {"max_new_tokens": 1} | (free if PRESETS[name].settings.judge else {})

    return overrides


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_runs_the_papers_twelve_methods_from_corpus_to_table(name, stand_ins):
    narrow = PRESETS[name].table_1 or {"layers": [15], "ks": [1], "alphas": [2], "modes": ["up"], "gates": [False]}
    study = preset_study(name, **stand_ins(name), **narrow)
    results = study.compare(list(PAPER))
    skipped, ran = results.skipped, len(results.policies)
    assert (skipped, ran) == ({}, 12)
    table, theirs = beside(results.items, name), published(name)
    [label] = set(table.columns.unique(0)) - {"this run"}
    assert label.startswith("published") and table["this run"].notna().all(axis=None)
    assert Counter(table.index.get_level_values("subset")) == dict.fromkeys(theirs.index.unique("subset"), 12)
    pd.testing.assert_frame_equal(table[label].dropna(), theirs.drop(columns="table"), check_like=True)
    [write] = results.policies["drno"].interventions
    assert (write.layer, write.strength) == (narrow["layers"][0] - 1, narrow["alphas"][0])  # the block's input, raw α
    assert results.metric == ("dual" if "mm-upd" in name else "hm")


def test_the_grid_has_the_papers_216_settings_and_table_1_is_one_of_them(stand_ins):
    names = ("layer", "k", "alpha", "mode", "gate")
    candidates = grid(preset_study("llava-unk-vqa", **stand_ins("llava-unk-vqa")).lab)
    settings = {tuple(policy.settings[name] for name in names) for policy in candidates}
    assert len(settings) == 216 and {(24, 3, 5.0, "both", True), (16, 3, 2.0, "both", True)} <= settings
    for name, preset in PRESETS.items():
        for key, [value] in (preset.table_1 or {}).items():
            assert value in getattr(preset.settings, key) and getattr(get_preset(name, True).settings, key) == (value,)


def test_mm_upd_is_tuned_on_both_of_clip_ups_splits_and_mined_on_gqa_alone():
    corpus = preset_study("llava-mm-upd", model=Model(*tiny("llava_next")), sae=None, layers=[1]).corpus
    assert {item.meta["pair"].partition("-")[0] for item in corpus.part("validation")} == {"train", "validation"}
    assert {item.image.source.parent.parent.name for item in corpus.part("mine")} == {"gqa"}
    assert {item.meta["setting"] for item in corpus.part("validation", "test")} == {"option"}


def test_the_whole_of_sum_gives_the_papers_20000_mining_pairs(tmp_path):
    data = formats.write_sum(tmp_path, n=21_000)
    corpus = preset_study("qwen-musique", model=Model(*tiny("llama")), data=data, sae=None, layers=[1]).corpus
    assert Counter(item.split for item in corpus) == {"mine": 40_000, "validation": 1_000, "test": 4}
    assert not {item.group for item in corpus.part("mine")} & {item.group for item in corpus.part("validation")}


@pytest.mark.parametrize(
    "name, overrides, message",
    [
        ("llava", {}, "Unknown preset 'llava'"),
        ("qwen-maths", {"tests": "x"}, "Did you mean 'test'"),
        ("qwen-maths", {"limit": "lots"}, "limit must be a whole number"),
        ("qwen-unk-vqa", {"fixed": True}, "no final setting"),
    ],
)
def test_a_mistake_is_named_before_anything_loads(name, overrides, message):
    with pytest.raises(DrnoError, match=message):
        preset_study(name, **overrides)


def test_only_real_changes_count_as_departures():
    assert departures("llava-mm-upd", get_preset("llava-mm-upd", layers="16,20,24", seed="0")) == {}
    changed = get_preset("llava-mm-upd", test=pd.DataFrame({"question": ["Why?"]}), site="output")
    assert list(departures("llava-mm-upd", changed)) == ["test", "site"]


@pytest.mark.parametrize("name", [name for name in PRESETS if "mm-upd" not in name])
def test_each_published_hm_follows_from_its_two_accuracies(name):
    theirs = published(name)
    np.testing.assert_allclose(harmonic_mean(theirs["ans"], theirs["unans"]), theirs["hm"], atol=0.11)


def test_published_duals_average_to_the_papers_table_9():
    means = published("llava-mm-upd").loc[UPD, "dual"].groupby("method").mean().round(1)
    table_9 = {"none": 38.4, "prompt": 46.8, "drno": 44.4, "drno_prompt": 49.2, "msp": 48.1, "p_true": 47.1}
    assert means[list(table_9)].to_dict() == table_9


def test_the_maths_average_weighs_subsets_equally_and_needs_all_three():
    right = dict(zip(MATHS, [[True], [False] * 9, [True, False]], strict=True))
    rows = [(subset, True, correct) for subset in MATHS for correct in right[subset]]
    rows += [(subset, False, True) for subset in MATHS]
    items = pd.DataFrame(rows, columns=["subset", "answerable", "correct"])
    items = items.assign(method="probe", abstained=~items["answerable"], truncated=False, unparsed=False)
    row = beside(items, "qwen-maths").loc[AVERAGE, "probe"]
    assert row["this run"].tolist() == [50.0, 100.0, 66.7] and row.iloc[3:].isna().all()
    assert beside(items[items["subset"] != "umwp"], "qwen-maths").loc[AVERAGE, "this run"].isna().all(axis=None)


def test_one_papermill_command_prints_our_table_beside_the_published_one(tmp_path, stand_ins):
    settings = stand_ins("llava-mm-upd")
    given = {"preset": "llava-mm-upd", "fixed": "true", "methods": "none,drno", "settings": settings}
    given |= {"model": settings.pop("model"), "sae": settings.pop("sae")}
    papermill.execute_notebook(NOTEBOOK, out := tmp_path / "out.ipynb", given, progress_bar=False)
    shown = json.dumps([cell.get("outputs") for cell in nbformat.read(out, 4).cells])
    assert "published (Table 2)" in shown and "upd_per_row" in shown and "max_new_tokens = 1" in shown
    assert "layer 16, k 3, alpha 2, mode both, gate True" in shown
    assert gather([out])["method"].tolist() == ["none", "drno"]
