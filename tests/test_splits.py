from collections import Counter
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from drno.core.errors import DrnoError
from drno.core.items import Corpus, Item, Native
from drno.core.pictures import Picture
from drno.corpus import load, prepare

seeds = st.integers(0, 10_000)


def pairs(count, name="q", **fields):
    "Pairs of an answerable and an unanswerable question, sorted by label."
    return Corpus(
        Item(f"{label}{n}", f"{name} {n} {label}?", label, group=f"g{n}", **fields)
        for label in (True, False)
        for n in range(count)
    )


def renamed(items, prefix):
    return [replace(item, id=prefix + item.id, group=prefix + item.group) for item in items]


def places(corpus):
    return {item.id: (item.split, item.group) for item in corpus}


def sizes(corpus):
    return Counter(item.split for item in corpus)


@st.composite
def tangled(draw):
    "Pairs that are linked at random by contexts, and by repeating a question."
    rng, items = Random(draw(seeds)), pairs(draw(st.integers(20, 40)))
    items = [replace(item, context=f"text {rng.randrange(6)}") if rng.random() < 0.1 else item for item in items]
    return Corpus([*items, *(replace(item, id=f"again{item.id}", group="") for item in rng.sample(items, 3))])


@given(tangled(), seeds, st.booleans())
def test_nothing_that_is_shared_crosses_a_split(items, seed, calibration):
    corpus = prepare(items, seed=seed, calibration=calibration)
    assert len(corpus) == len(items)
    splits = {}
    for before, after in zip(items, corpus, strict=True):
        for link in filter(None, (before.group, before.context, before.key, after.group)):
            assert splits.setdefault(link, after.split) == after.split


@given(tangled(), seeds, st.sampled_from([None, 40]))
def test_splits_depend_on_neither_order_nor_labels(items, seed, limit):
    corpus = prepare(items, seed=seed, limit=limit)
    assert places(prepare(Random(seed).sample(items, len(items)), seed=seed, limit=limit)) == places(corpus)
    tested = {item.id for item in corpus.part("test")}
    flipped = [replace(item, answerable=item.answerable != (item.id in tested)) for item in items]
    assert places(prepare(flipped, seed=seed, limit=limit)) == places(corpus)


@given(seeds)
def test_the_shares_hold_and_calibration_leaves_the_test_split_alone(seed):
    plain, calibrated = prepare(pairs(60), seed=seed), prepare(pairs(60), seed=seed, calibration=True)
    assert sizes(plain) == {"mine": 60, "validation": 24, "test": 36}
    assert sizes(calibrated) == {"mine": 40, "validation": 16, "calibration": 28, "test": 36}
    assert plain.part("test") == calibrated.part("test")


def test_the_seed_changes_the_split():
    assert places(prepare(pairs(30), seed=0)) != places(prepare(pairs(30), seed=1))


def test_one_image_under_two_names_is_one_group_and_one_question_on_two_images_is_not(tmp_path):
    for name, colour in {"a.png": "red", "b.png": "red", "c.png": "blue"}.items():
        Image.new("RGB", (2, 2), colour).save(tmp_path / name)
    asked = {"a.png": "Why?", "b.png": "How?", "c.png": "Why?"}
    items = [Item(name, question, True, image=Picture.of(tmp_path / name)) for name, question in asked.items()]
    a, b, c = prepare([*items, *pairs(20)])[:3]
    assert a.group == b.group != c.group


def test_three_corpora_serve_the_three_splits_with_distinct_ids():
    two, three = prepare(pairs(14), test=pairs(5, "t")), prepare(pairs(14), pairs(3, "v"), pairs(5, "t"))
    assert sizes(two) == {"mine": 20, "validation": 8, "test": 10}
    assert sizes(three) == {"mine": 28, "validation": 6, "test": 10}
    assert {(item.split[0], item.question[0]) for item in three} == {("m", "q"), ("v", "v"), ("t", "t")}
    assert len({item.id for item in three}) == 44 and len({item.group for item in three}) == 22


def test_own_splits_are_respected_and_a_missing_one_comes_from_mining():
    own = Corpus([*pairs(14, split="mine"), *renamed(pairs(3, "t", split="test"), "t")])
    corpus = prepare([*own, Item("late", "Unsplit?", True, group="tg0")])
    assert sizes(corpus) == {"mine": 20, "validation": 8, "test": 7}
    assert places(corpus)["late"][0] == "test"
    assert sizes(prepare(pairs(7, "other"), test=own))["test"] == 6
    assert sizes(prepare(pairs(7, "other"), validation=own))["validation"] == 34
    assert sizes(prepare(own, test=pairs(2, "other"))) == {"mine": 20, "validation": 8, "test": 4}


def test_a_file_of_test_rows_alone_is_split_afresh(caplog):
    assert sizes(prepare(pairs(10, split="test"))) == {"mine": 10, "validation": 4, "test": 6}
    assert "split afresh" in caplog.text


def test_recurring_items_stay_only_in_the_most_protected_split(caplog):
    corpus = prepare(pairs(10), validation=pairs(5), test=pairs(2))
    assert sizes(corpus) == {"mine": 10, "validation": 6, "test": 4}
    assert len({item.key for item in corpus}) == 20
    assert "10 items of the mine split recur" in caplog.text and "4 items of the validation split" in caplog.text


def test_a_passage_shared_by_given_splits_is_reported(caplog):
    prepare(pairs(1, context="Same."), pairs(1, "v"), pairs(1, "t", context="Same."))
    assert "2 items outside the test split share" in caplog.text


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (pairs(2), "Too few items"),
        (pairs(20, context="One passage."), "40 items in 1 groups"),
        (pairs(20)[:20], "same label.*unanswerable ones"),
        (pairs(20)[20:], "same label.*needs answerable ones"),
        (pairs(5) * 2, "several items have the id"),
        ([], "no items"),
    ],
)
def test_a_corpus_that_cannot_be_split_says_why(items, message):
    with pytest.raises(DrnoError, match=message):
        prepare(items)


@given(st.integers(8, 150), seeds)
def test_a_limit_keeps_whole_groups_and_both_labels(limit, seed):
    kept = load(pairs(100), seed=seed, limit=limit)
    assert abs(len(kept) - limit) <= 1
    assert set(Counter(item.group for item in kept).values()) == {2}


def test_a_limit_finds_a_rare_label():
    items = [Item(str(n), f"{n}?", n > 0) for n in range(500)]
    assert Counter(item.answerable for item in load(items, limit=10)) == {True: 10, False: 1}


def test_a_limit_thins_large_groups_but_never_a_benchmarks_passes():
    articles = [replace(item, group=f"article{int(item.group[1:]) % 12}") for item in pairs(1200)]
    assert sizes(prepare(articles, limit=100)) == {"mine": 50, "validation": 20, "test": 30}
    passes = [replace(item, native=Native("Which?", {"A": "x"})) for item in articles]
    assert set(Counter(item.group for item in load(passes, limit=100)).values()) == {200}


def test_a_limit_leaves_items_in_a_small_given_split():
    own = [*pairs(500, split="mine"), *renamed(pairs(10, "t", split="test"), "t")]
    assert sizes(load(own, limit=60)) == {"mine": 50, "test": 10}
