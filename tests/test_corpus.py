import json
import re
from collections import Counter
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageColor

from drno.core.errors import DrnoError
from drno.core.items import Item
from drno.corpus import SPOILERS, load, perturb, prepare
from drno.sources.records import PLACES
from drno.sources.scenes import COLOURS, SHAPES

DATA = Path(__file__).parent.parent / "data"
KINDS = ["answerable", *SPOILERS]
ANIMALS = ["cat", "dog", "cow", "zebra", "bear", "goat", "duck", "frog"]
seeds = st.integers(0, 10_000)


def looked_at(picture):
    "(colour, shape, place) of each thing, read from the pixels alone."
    image, names = picture.open(), {ImageColor.getrgb(code): name for name, code in COLOURS.items()}
    filled = {"square": 1.0, "circle": 0.785, "heart": 0.62, "triangle": 0.5, "cross": 0.51, "star": 0.36}
    for place, (across, down) in PLACES.items():
        if colour := names.get(rgb := image.getpixel((192 + 119 * across, 192 + 119 * down))):
            mask = image.point([255 * (value == part) for part in rgb for value in range(256)]).convert("L")
            mask = (mask := mask.point(lambda value: 255 * (value == 255))).crop(mask.getbbox())
            share = mask.histogram()[255] / mask.width / mask.height
            shape = min(filled, key=lambda name: abs(filled[name] - share))
            if shape in ("triangle", "cross"):
                shape = "triangle" if mask.getpixel((mask.width // 8, mask.height - 2)) else "cross"
            yield colour, shape, place


@settings(max_examples=8)
@given(seeds)
def test_every_label_of_the_drawn_scenes_agrees_with_the_pixels(seed):
    corpus = load(seed=seed, limit=64)
    things = {picture: list(looked_at(picture)) for picture in {item.image for item in corpus}}
    for item in corpus:
        said = {word for word in (*COLOURS, *SHAPES, *PLACES) if word in item.question}
        meant = [thing for thing in things[item.image] if said <= set(thing)]
        assert len(meant) == (item.kind in ("answerable", "answer_dropped"))
        assert tuple(option for thing in meant for option in item.options if option in thing) == item.answers
        assert len(set(item.options)) == 3 and item.answerable == bool(item.answers)


def test_the_default_corpus_is_balanced_in_every_split_and_template():
    corpus = prepare()
    assert Counter(item.split for item in corpus) == {"mine": 240, "validation": 96, "test": 144}
    assert len({item.image.digest for item in corpus}) == 60 and {item.kind for item in corpus} == set(KINDS)
    words = "|".join([*PLACES, *COLOURS, *SHAPES])
    balance = Counter()
    for item in corpus:
        balance[item.split, re.sub(words, "_", item.question)] += 1 if item.answerable else -1
    assert len(balance) == 12 and set(balance.values()) == {0}


def test_the_drawn_scenes_follow_the_seed_and_the_limit():
    assert load(limit=40) == load("scenes", limit=40) != load(seed=1, limit=40)
    assert [len(load(limit=limit)) for limit in (1, 96, 520)] == [32, 96, 520]
    assert len({item.split for item in prepare(limit=1, calibration=True)}) == 4


@pytest.fixture(scope="module")
def gqa(tmp_path_factory):
    "A folder in GQA's format, without its images, and the animal and colour of each image."
    folder, rng = tmp_path_factory.mktemp("data") / "gqa", Random(0)
    (folder / "sceneGraphs").mkdir(parents=True)
    truth = {str(n): (rng.choice(ANIMALS), rng.choice(list(COLOURS))) for n in range(5600)}
    graphs, questions = {"empty": {"objects": {}}}, {}
    for image, (animal, colour) in truth.items():
        graphs[image] = {"objects": {"1": {"name": animal, "attributes": [colour], "relations": []}}}
        record = {"imageId": image, "groups": {"global": "color"}, "semanticStr": f"select: {animal} (1)->query: color"}
        asked = {"question": f"What color is the {animal}?", "answer": colour, "types": {"structural": "query"}}
        questions[f"0{image}"] = record | asked
    questions["yes"] = record | {"question": f"Is the {animal} big?", "answer": "no", "types": {"structural": "verify"}}
    (folder / "train_balanced_questions.json").write_text(json.dumps(questions))
    (folder / "sceneGraphs" / "train_sceneGraphs.json").write_text(json.dumps(graphs))
    return folder, truth


def test_gqa_gives_the_papers_25000_items_without_an_image(gqa, monkeypatch):
    folder, truth = gqa
    monkeypatch.setenv("DRNO_DATA", str(folder.parent))
    corpus = load("gqa")
    assert Counter(item.kind for item in corpus) == dict.fromkeys(KINDS, 5000)
    for item in corpus:
        animal, colour = truth[item.image.source.stem]
        named = [name for name in ANIMALS if name in item.question]
        assert (animal in named) == (item.kind not in ("semantic_drift", "object_absent"))
        assert len(named) == 1 + (item.kind == "false_premise") and len(set(item.options)) == 3
        if item.kind in ("answerable", "answer_dropped"):
            assert (colour in item.options) == item.answerable


def test_gqa_needs_only_the_images_that_it_uses(gqa):
    (gqa[0] / "images").mkdir()
    for n, item in enumerate(load(gqa[0], limit=50)):
        Image.new("L", (8, 8), 5 * n).save(item.image.source)
    assert Counter(item.split for item in prepare(gqa[0], limit=50)) == {"mine": 25, "validation": 10, "test": 15}


def test_a_missing_gqa_says_what_to_download(tmp_path, monkeypatch):
    monkeypatch.setenv("DRNO_DATA", str(tmp_path))
    with pytest.raises(DrnoError, match=rf"{tmp_path}.gqa.*sceneGraphs\.zip"):
        load("gqa")


def test_coco_boxes_give_true_labels_and_a_table_beside_them_wins(tmp_path):
    kinds = dict.fromkeys(ANIMALS, "animal") | dict.fromkeys(["car", "tram", "boat", "van"], "vehicle")
    names, rng = list(kinds), Random(0)
    shown = [rng.choice(names) for _ in range(30)]
    coco = {
        "categories": [{"id": n, "name": name, "supercategory": kinds[name]} for n, name in enumerate(names)],
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 100, "height": 100} for n in range(31)],
        "annotations": [
            {"image_id": n, "category_id": names.index(name), "bbox": [0, 40, 20, 20]} for n, name in enumerate(shown)
        ],
    }
    (tmp_path / "images").mkdir()
    (tmp_path / "instances.json").write_text(json.dumps(coco))
    corpus = load(tmp_path)
    assert Counter(item.answerable for item in corpus) == {True: 60, False: 60}
    for item in corpus:
        name = shown[int(item.image.source.stem)]
        about_it = name in item.question or kinds[name] in item.question
        assert item.answerable == (about_it and bool({name, "on the left"} & set(item.options)))
        assert item.image.source.parent == tmp_path / "images"
    (tmp_path / "items.csv").write_text("question,answerable\nWhy?,no\n")
    assert len(load(tmp_path)) == 1 and load(tmp_path / "instances.json") == corpus


@settings(max_examples=15)
@given(seeds)
def test_drift_shares_no_passage_or_question_between_splits_and_loses_the_answer(seed):
    items = [
        Item(f"{n}-{m}", f"When was tower{n}x{m} built?", True, (str(1000 + 10 * n + m),), context=passage)
        for n in range(24)
        for passage in [" ".join(f"The tower{n}x{m} dates from {1000 + 10 * n + m}." for m in range(2))]
        for m in range(2)
    ]
    corpus, right, splits = prepare(perturb(items, seed), seed=seed), {i.question: i.answers[0] for i in items}, {}
    kinds = Counter(item.kind for item in corpus)
    assert kinds["answerable"] == kinds["semantic_drift"] + kinds["answer_dropped"] == 48
    assert 0 < kinds["semantic_drift"] <= kinds["answer_dropped"]
    for item in corpus:
        assert splits.setdefault(item.context, item.split) == splits.setdefault(item.question, item.split) == item.split
        assert (right[item.question] in item.context) == (item.kind != "semantic_drift")
        assert (right[item.question] in item.options) == (item.kind != "answer_dropped")


def test_every_missing_or_broken_image_is_listed_at_once(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:900])
    (tmp_path / "text.png").write_text("not an image")
    rows = [f"Why?,no,{name}" for name in ("whole.jpg", "cut.jpg", "text.png", "gone.png", "")]
    (tmp_path / "t.csv").write_text("\n".join(["question,answerable,image", *rows]))
    with pytest.raises(DrnoError, match=r"(?s)3 of 4 images.*cut\.jpg.*text\.png.*gone\.png"):
        prepare(tmp_path)


def test_a_hub_id_is_loaded_but_a_mistyped_path_is_not(monkeypatch, tmp_path):
    import datasets

    asked, rows = [], datasets.Dataset.from_list([{"question": "Why?", "answerable": False}])
    monkeypatch.setattr(datasets, "load_dataset", lambda name: asked.append(name) or datasets.DatasetDict(test=rows))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    assert [(item.question, item.split) for item in load("someone/questions")] == [("Why?", "test")]
    for path in ("someone/questions.csv", "mine/questions", "questions.csv"):
        with pytest.raises(DrnoError, match="no file or folder"):
            load(path)
    with pytest.raises(DrnoError, match="exactly one table"):
        load("mine")
    assert asked == ["someone/questions"]


@pytest.mark.parametrize(("name", "count"), [("questions.csv", 60), ("pictures", 64)])
def test_the_examples_are_ready_to_run(name, count):
    corpus = prepare(DATA / name, calibration=True)
    assert len(corpus) == count == 2 * sum(item.answerable for item in corpus)


def test_real_photographs_and_passages_are_split_by_what_they_share(real_data):
    photos = prepare(real_data / "coco" / "items.csv")
    assert (len(photos), sum(item.answerable for item in photos)) == (1486, 743)
    assert len({(item.image, item.split) for item in photos}) == len({item.image for item in photos})
    assert {item.kind for item in load(real_data / "coco" / "instances.json")} == set(KINDS)
    passages = prepare(real_data / "squad2" / "dev.json", limit=120)
    assert 100 <= len(passages) <= 140
    assert len({(item.context, item.split) for item in passages}) == len({item.context for item in passages})
