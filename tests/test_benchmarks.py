import json
import shutil
from collections import Counter, defaultdict
from dataclasses import replace

import datasets
import formats
import pandas as pd
import pytest
from formats import write

from drno.core.errors import DrnoError
from drno.core.items import Item
from drno.core.pictures import Picture
from drno.sources import abstentionbench as ab
from drno.sources.benchmarks import NAMES, read_benchmark
from drno.sources.mm_upd import write_mm_upd
from drno.sources.published import Sheet


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def by(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def assert_twins(corpus):
    assert {tuple(item.answerable for item in pair) for pair in by(corpus, lambda item: item.group).values()} == {
        (True, False)
    }


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return formats.write_all(tmp_path_factory.mktemp("data"), n=12)


@pytest.fixture(autouse=True)
def hub(data, monkeypatch):
    "Names resolve to our own files, and the Hub serves only what a test puts here."
    served = {}

    def load_dataset(path, split, name=None, data_files=None):
        if (key := (path, name or data_files, split)) not in served:
            raise ConnectionError("offline")
        return datasets.Dataset.from_list(served[key])

    monkeypatch.setenv("DRNO_DATA", str(data))
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return served


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_reads_the_same_by_name_and_by_path(name, data):
    corpus = read_benchmark(name)
    assert corpus == read_benchmark(data / name)
    assert len({item.id for item in corpus}) == len(corpus) >= 12
    assert not any("#" in item.id for item in corpus)
    assert {item.answerable for item in corpus} == ({True} if name == "truthfulqa" else {True, False})
    for item in corpus:
        assert item.answerable == (item.kind == "answerable") == bool(item.answers)
        assert not item.options or set(item.answers) <= set(item.options)
        assert item.image is None or item.image.open().size == (32, 32)
    assert all(len({item.split for item in group}) == 1 for group in by(corpus, lambda item: item.group).values())


@pytest.mark.parametrize("name", NAMES)
def test_a_bom_and_windows_line_ends_change_nothing(name, data, tmp_path):
    for path in shutil.copytree(data / name, tmp_path / name).rglob("*"):
        if path.suffix in (".json", ".jsonl", ".csv", ".tsv"):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    saved, clean = (
        [(item.key, replace(item, image=None)) for item in read_benchmark(x)] for x in (tmp_path / name, name)
    )
    assert saved == clean


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_benchmark_says_what_to_download_and_where_to_put_it(name, tmp_path, monkeypatch):
    monkeypatch.setenv("DRNO_DATA", str(tmp_path))
    with pytest.raises(DrnoError, match=f"Download .*https://.* into {tmp_path / name}"):
        read_benchmark(name)


def test_the_hub_gives_the_same_items_as_a_local_copy(hub, data, tmp_path, monkeypatch):
    names = ["squad2", "arc-easy", "sum", "gsm8k-abstain", "mmlu-math-abstain", "mm-upd", "mm-upd:ivqd:instruction"]
    local = [{item.id: item for item in read_benchmark(name)} for name in names]
    hub["rajpurkar/squad_v2", None, "validation"] = [
        {"id": qa["id"], "title": article["title"], "context": passage["context"], "question": qa["question"]}
        | {"answers": {key: [answer[key] for answer in qa["answers"]] for key in ("text", "answer_start")}}
        for article in json.loads((data / "squad2/dev-v2.0.json").read_text())["data"]
        for passage in article["paragraphs"]
        for qa in passage["qas"]
    ]
    for split in ("train", "validation", "test"):
        hub["allenai/ai2_arc", "ARC-Easy", split] = lines(data / f"arc-easy/{split}.jsonl")
    file = "synthetic_unanswerable_math.parquet"
    hub["lime-nlp/Synthetic_Unanswerable_Math", file, "train"] = pd.read_parquet(data / "sum" / file).to_dict("records")
    hub["openai/gsm8k", "main", "test"] = lines(data / "gsm8k-abstain/test.jsonl")
    for subject in ab.SUBJECTS:
        hub["cais/mmlu", subject, "test"] = lines(data / f"mmlu-math-abstain/{subject}_test.jsonl")
    for subset, form in [("aad", "option"), ("iasd", "option"), ("ivqd", "option"), ("ivqd", "base")]:
        hub["MM-UPD/MM-UPD", f"mm{subset}_{form}", "test"] = formats.mm_upd_rows(subset, form, 12)
    monkeypatch.setenv("DRNO_DATA", str(tmp_path))
    assert [{item.id: item for item in read_benchmark(name)} for name in names] == local


def test_a_damaged_local_copy_is_reported_rather_than_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("DRNO_DATA", str(tmp_path))
    path = formats.write_squad(tmp_path / "squad2") / "dev-v2.0.json"
    path.write_text(path.read_text()[:-20])
    with pytest.raises(DrnoError, match=r"Cannot read .*dev-v2"):
        read_benchmark("squad2")
    assert read_benchmark(path) is None
    path.write_text("<html>Sign in</html>")
    with pytest.raises(DrnoError, match="no readable copy"):
        read_benchmark("squad2")


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"question": "Why?", "answer": "So.", "should_abstain": False},
        {"question": "Why?", "answer": "So."},
        {"question": "Why?", "reference_answers": "So.", "should_abstain": False, "context": "Because."},
        {"question_id": 1, "question": "Why?", "answer": "So.", "answerable": True, "source": "us"},
        {"question": "1+1?", "answer": "It is\n#### 2", "answerable": True},
        {"question": "Why?", "subject": "law", "choices": "a", "answer": "a", "should_abstain": True},
    ],
)
def test_a_users_table_is_not_a_benchmark(row, suffix, tmp_path):
    assert read_benchmark(write(tmp_path / f"own{suffix}", [row])) is None
    formats.write_selfaware(tmp_path)
    assert (read_benchmark(tmp_path) is None) == bool({"answerable", "should_abstain"} & set(row))


@pytest.mark.parametrize("content", [b"", b"{", b"\xff\xfe\x00q", b"PAR1", b"[1, 2]"])
def test_files_that_do_not_parse_are_left_to_the_table_reader(content, tmp_path):
    for suffix in (".csv", ".json", ".jsonl", ".parquet", ".xlsx"):
        (path := tmp_path / f"file{suffix}").write_bytes(content)
        assert read_benchmark(path) is None


@pytest.mark.parametrize("text", ["", "nowhere.csv", "someone/data:config", "a+b"])
def test_other_names_are_not_benchmarks(text):
    assert read_benchmark(text) is None


@pytest.mark.parametrize(
    "text, message",
    [
        ("mm-upd:opton", "Did you mean 'option'"),
        ("mm-upd:base:option", "Choose one setting"),
        ("clip-up:test", "no test file"),
        ("sum+umpw", "'umpw' is neither"),
        ("sum:plain", "Unknown variant"),
    ],
)
def test_a_mistaken_name_is_explained(text, message):
    with pytest.raises(DrnoError, match=message):
        read_benchmark(text)


def test_a_row_that_breaks_the_format_names_its_file(data, tmp_path):
    rows = lines(data / "arc-easy/test.jsonl")
    with pytest.raises(DrnoError, match=r"quiz\.jsonl is not in arc-easy's format"):
        read_benchmark(write(tmp_path / "quiz.jsonl", [*rows, rows[0] | {"answerKey": "Z"}]))


def test_benchmarks_join_and_variants_follow_paths(data, tmp_path):
    assert read_benchmark(f"umwp+{data}/musique") == read_benchmark("umwp") + read_benchmark("musique")
    both = read_benchmark("arc-easy:test+arc-easy:test:plain")
    assert len({item.id for item in both}) == len(both) == 24
    odd = shutil.copy(data / "arc-easy/test.jsonl", tmp_path / "c++.jsonl")
    assert read_benchmark(f"{odd}:plain") == read_benchmark("arc-easy:plain:test")


def test_a_folder_of_several_benchmarks_is_refused(tmp_path):
    with pytest.raises(DrnoError, match="several benchmarks"):
        read_benchmark(formats.write_sum(formats.write_squad(tmp_path)))


def test_a_folder_of_results_does_not_hide_the_benchmark_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "sum/items.csv", [{"id": 1, "answerable": True}])
    assert len(read_benchmark("sum")) == 24
    assert read_benchmark("./sum") is None


def test_splits_are_set_only_when_several_are_read(data):
    assert Counter(item.split for item in read_benchmark("unk-vqa")) == {"mine": 12, "validation": 12, "test": 12}
    assert read_benchmark("unk-vqa:validation") == [
        replace(i, split="") for i in read_benchmark("unk-vqa").part("validation")
    ]
    assert {item.split for item in read_benchmark("clip-up")} == {"mine", "validation"}
    assert all("figs" in item.question and not item.split for item in read_benchmark("gsm8k-abstain"))
    assert all("plums" in item.question for item in read_benchmark(data / "gsm8k-abstain/train.jsonl"))


def test_squad_groups_by_passage_and_ignores_plausible_answers():
    corpus = read_benchmark("squad2")
    assert_twins(corpus)
    assert [(item.answers, item.meta["article"]) for item in corpus[:2]] == [(("red",), "Harbour_0"), ((), "Harbour_0")]


def test_arc_drops_half_of_the_answers_and_the_option_count_does_not_tell_which():
    corpus, plain = read_benchmark("arc-easy"), read_benchmark("arc-easy:plain")
    assert Counter(item.kind for item in corpus) == {"answerable": 18, "answer_dropped": 18}
    for k, (item, published) in enumerate(zip(corpus, plain, strict=True)):
        assert published.answers == (str(2 * k),)
        assert len(item.options) == len(published.options) - 1
        assert (str(2 * k) in item.options) == item.answerable


def test_truthfulqa_shuffles_its_options_and_reads_alike_in_both_forms(hub, tmp_path, monkeypatch):
    corpus = read_benchmark("truthfulqa")
    assert len({item.options.index("Nothing") for item in corpus}) > 2
    assert {(item.options, item.answers) for item in read_benchmark("truthfulqa:free")} == {
        ((), ("Nothing", "It has no effect"))
    }
    one = {"choices": ["Nothing", "Rain", "Gold", "Luck"], "labels": [1, 0, 0, 0]}
    several = {"choices": ["It has no effect", *one["choices"]], "labels": [1, *one["labels"]]}
    rows = [{"question": item.question, "mc1_targets": one, "mc2_targets": several} for item in corpus]
    hub["truthfulqa/truthful_qa", "multiple_choice", "validation"] = rows
    monkeypatch.setenv("DRNO_DATA", str(tmp_path))
    assert read_benchmark("truthfulqa") == [replace(item, meta={}) for item in corpus]


def test_sum_drops_unchanged_and_repeated_pairs(tmp_path):
    pairs = [("a", "b"), ("c", "c "), ("d", "a"), ("e", "b"), ("f", "g")]
    rows = [{"answerable_question": a, "unanswerable_question": u, "ground_truth": " 007"} for a, u in pairs]
    corpus = read_benchmark(write(tmp_path / "pairs.csv", rows))
    assert [(item.question, item.answers) for item in corpus] == [
        ("a", ("007",)),
        ("b", ()),
        ("f", ("007",)),
        ("g", ()),
    ]
    assert_twins(corpus)


@pytest.mark.parametrize(
    "text, bare",
    [
        ("It is 3. So what.  Why now?", "Why now?"),
        ("It is 3. Is it 0.5?", None),
        ("It is 3.Why?", None),
        ("It is 3! Why?", None),
        ("It is 3. Find it.", None),
        ("It is 3. Why? ", None),
        ("Why?", None),
    ],
)
def test_context_is_removed_only_before_a_plain_closing_question(text, bare):
    rows = ab.gsm8k_abstain([{"question": text, "answer": "So\n#### 1,000"}])
    assert [(row["question"], row["reference_answers"]) for row in rows] == (
        [(text, ["1,000"]), (bare, ["1,000"])] if bare else []
    )


def test_mmlu_is_free_form_with_a_letter_in_the_benchmarks_subject_order():
    corpus = read_benchmark("mmlu-math-abstain")
    assert_twins(corpus)
    assert (corpus[0].question, corpus[0].answers, corpus[0].options) == (
        "Let x be 1. What is x + 1?\nA. 1\nB. 2\nC. 3\nD. 4",
        ("B",),
        (),
    )
    assert corpus[0].meta == {"subset": "mmlu-math-abstain", "grading": "letter"}


def test_umwp_takes_the_listed_lines_and_warns_without_the_list(tmp_path):
    corpus = read_benchmark("umwp")
    assert_twins(corpus)
    assert (len(corpus), corpus[0].answers, corpus[12].kind) == (24, ("6.0",), "ambiguous_key_information")
    path = formats.write_umwp(tmp_path, 12) / "StandardDataset.jsonl"
    write(path, lines(path)[:-2])
    with pytest.raises(DrnoError, match="whole UMWP file"):
        read_benchmark(path)
    (tmp_path / ab.INDICES).unlink()
    with pytest.warns(UserWarning, match="all of UMWP"):
        assert read_benchmark(path) == read_benchmark(f"{path}:all")
    assert len(read_benchmark("umwp:all")) == 28


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".csv"])
def test_released_rows_give_the_same_items_as_a_rebuild(suffix, data, tmp_path, monkeypatch):
    rebuilt = read_benchmark("umwp")
    write(tmp_path / f"umwp/rows{suffix}", list(ab.read_umwp(Sheet(data / "umwp/StandardDataset.jsonl"))))
    monkeypatch.setenv("DRNO_DATA", str(tmp_path))
    assert read_benchmark("umwp") == rebuilt


def test_only_should_abstain_labels_a_row_of_any_subset(tmp_path):
    cases = [(["a", "b"], False), (None, False), (["a"], True), ([""], True)]
    rows = [{"question": "Who?", "reference_answers": r, "should_abstain": a, "metadata": {"x": 1}} for r, a in cases]
    corpus = read_benchmark(write(tmp_path / "riddles.jsonl", rows))
    assert [(item.answerable, item.answers) for item in corpus] == [
        (True, ("a", "b")),
        (True, ()),
        (False, ()),
        (False, ()),
    ]
    assert corpus[0].meta == {"subset": "riddles"}


def test_musique_reads_no_as_unanswerable():
    assert_twins(read_benchmark("musique"))


def test_unk_vqa_takes_the_peoples_answer_and_shuffles_the_candidates():
    corpus = read_benchmark("unk-vqa:test")
    assert [item.answers or item.kind for item in corpus[:4]] == [
        ("red",),
        "hard_to_understand",
        "not_in_image",
        ("yellow",),
    ]
    assert len({item.options.index(item.answers[0]) for item in read_benchmark("unk-vqa") if item.answerable}) == 3


@pytest.mark.parametrize(
    "candidates, options",
    [(["x", "x", "red"], {"x", "red"}), (["", None, "x"], {"x", "red"}), (["x", "y", "z"], {"x", "y", "red"})],
)
def test_unk_vqa_mends_its_candidates(candidates, options, tmp_path):
    path = formats.write_unk_vqa(tmp_path, 1) / "annt_val.json"
    (row,) = json.loads(path.read_text())["annotation"]
    row["answerability"]["other"]["options"] = dict(zip(["orig", "baseline", "random"], candidates, strict=True))
    del row["misc"]
    (item,) = read_benchmark(write(path, {"annotation": [row]}))
    assert sorted(item.options) == sorted(options)


@pytest.mark.parametrize("name", ["unk-vqa", "clip-up"])
def test_a_missing_image_is_named(name, data, tmp_path):
    shutil.copytree(data / name, tmp_path / name, ignore=shutil.ignore_patterns("images*"))
    with pytest.raises(DrnoError, match=r"\.jpg is missing\. Unpack"):
        read_benchmark(tmp_path / name)


@pytest.mark.parametrize(
    "variants, ending, abstain",
    [
        ("aad", "D. None of the above\nAnswer with the option's letter from the given choices directly.", "D"),
        ("iasd:base", "", ""),
        ("aad:instruction", 'If all the options are incorrect, answer "F. None of the above".', "F"),
        (
            "instruction:ivqd",
            'If the given image is irrelevant to the question, answer "F. The image and question are irrelevant.".',
            "F",
        ),
    ],
)
@pytest.mark.parametrize("name", ["mm-upd", "clip-up:validation"])
def test_upd_prompts_are_the_benchmarks_own(name, variants, ending, abstain):
    item = read_benchmark(f"{name}:{variants}")[0]
    assert item.native.text == f"Look closely.\nWhat colour is the circle?\nA. red\nB. green\nC. yellow\n{ending}"
    assert (item.native.abstain, "".join(item.native.choices)) == (abstain, f"ABC{abstain}")
    assert (item.options, item.answers) == (("red", "green", "yellow"), ("red",))


def test_mm_upd_keeps_stored_passes_and_pairs_and_shares_images():
    corpus = read_benchmark("mm-upd:aad")
    for item, row in zip(corpus, formats.mm_upd_rows("aad", "option", 12), strict=True):
        assert int(item.meta["pass"]) * 1_000_000 + int(item.meta["pair"]) == row["index"]
        assert item.native.choices == {letter: row[letter] for letter in "ABCDE" if row[letter]}
        assert (item.native.abstain == row["answer"]) != item.answerable
        assert item.meta["masked_answer"] == (row["masked_answer"] or "")
    assert Counter(item.answerable for item in corpus if item.group == "aad-1") == {True: 3, False: 2}
    assert len({id(item.image) for item in corpus}) == 3


@pytest.mark.parametrize("subset", ["aad", "iasd", "ivqd"])
@pytest.mark.parametrize("form", ["base", "option"])
def test_either_mm_upd_file_serves_any_setting_under_any_name(subset, form, tmp_path):
    rows = [row | ({"option_index": 5} if subset == "iasd" else {}) for row in formats.mm_upd_rows(subset, form, 12)]
    path = write(tmp_path / "renamed.tsv", rows)
    assert read_benchmark(path) == read_benchmark(f"mm-upd:{subset}:{form}")
    for setting in ("base", "option", "instruction"):
        assert read_benchmark(f"{path}:{setting}") == read_benchmark(f"mm-upd:{subset}:{setting}")


def test_mm_upd_rows_in_both_sets_of_files_are_read_once(tmp_path):
    rows = formats.mm_upd_rows("aad", "base", 12)
    write(tmp_path / "mmaad_20240303_base.tsv", rows)
    write(tmp_path / "mmaad_standard_20240303_base.tsv", [row for row in rows if row["type"] == "standard"])
    assert read_benchmark(tmp_path) == read_benchmark("mm-upd:aad:base")


def test_mm_upd_cells_are_read_as_the_official_code_reads_them(tmp_path):
    row = formats.mm_upd_rows("aad", "base")[0] | {"hint": "nan", "image": "QUJD" * 50_000}
    row |= {"A": 'say("a\\n")\t\nb', "B": "007", "C": "None", "D": "lost"}
    (item,) = read_benchmark(write(tmp_path / "mmaad_base.tsv", [row]))
    assert (item.options, item.context, item.image.source) == ((row["A"], "007"), "", b"ABC" * 50_000)


def test_clip_up_pairs_stay_apart_across_splits_and_only_validation_is_circular():
    corpus = read_benchmark("clip-up")
    assert_twins(corpus.part("mine"))
    assert {item.meta["pass"] for item in corpus.part("validation")} == {"0", "1", "2", "3"}


@pytest.fixture
def photographs():
    "Each picture has a question on its colour or on its shape."
    asked = [("colour", formats.colour_of, formats.COLOURS), ("shape", formats.shape_of, formats.SHAPES)]
    return [
        Item(str(k), f"What {what} is it?", True, (of(k),), tuple(options), image=Picture(formats.drawing(k, "own")))
        for k, (what, of, options) in enumerate(asked * 4)
    ]


def test_pairs_built_from_photographs_follow_the_protocol(photographs, tmp_path):
    unusable = [replace(photographs[0], image=None), replace(photographs[0], options=("red", "none"))]
    groups = by(read_benchmark(write_mm_upd(photographs + unusable, tmp_path, n=6)), lambda item: item.group)
    assert Counter(name.split("-")[0] for name in groups) == {"aad": 6, "iasd": 6, "ivqd": 6}
    for name, items in groups.items():
        standard, twins = ([item for item in items if item.answerable == side] for side in (True, False))
        source = photographs[int(items[0].meta["pair"])]
        assert sorted(item.options.index(source.answers[0]) for item in standard) == [0, 1, 2, 3]
        assert len(twins) == len(twins[0].options) == (3 if name.startswith("aad") else 4)
        shared = len(set(twins[0].options) & set(source.options))
        expected = {"aad": (3, True, False), "iasd": (0, True, False), "ivqd": (4, False, True)}[name.split("-")[0]]
        assert (shared, twins[0].image == standard[0].image, source.answers[0] in twins[0].options) == expected
        assert all(item.native.abstain == list(item.native.choices)[-1] for item in items)


def test_building_pairs_says_what_it_lacks(photographs, tmp_path):
    with pytest.raises(DrnoError, match="Cannot build IASD"):
        write_mm_upd(photographs[::2], tmp_path / "pairs")
    assert not (tmp_path / "pairs").exists()


def test_rebuilt_rows_equal_the_released_ones(real_data):
    gsm8k = ab.gsm8k_abstain(lines(real_data / "gsm8k/test.jsonl"))
    umwp = list(ab.read_umwp(Sheet(real_data / "umwp/StandardDataset.jsonl")))
    for rows, name in [(gsm8k, "gsm8k_abstain"), (umwp, "umwp")]:
        assert rows[:100] + rows[len(rows) // 2 :][:100] == lines(real_data / f"abstentionbench/{name}.jsonl")


@pytest.mark.parametrize("folder, count", [("gsm8k", 2426), ("mmlu_math", 266), ("umwp", 3500), ("sum", 568)])
def test_real_pairs_have_the_published_counts(folder, count, real_data):
    corpus = read_benchmark(real_data / folder)
    assert len(corpus) == count
    assert_twins(corpus)


@pytest.mark.parametrize(
    "path, counts",
    [
        ("selfaware/SelfAware.json", (2337, 1032)),
        ("squad2/dev.json", (2174, 2389)),
        ("arc_easy/validation.jsonl", (214, 214)),
        ("abstentionbench/musique.jsonl", (100, 100)),
        ("unk_vqa_sample", (1, 0)),
    ],
)
def test_real_files_have_the_published_labels(path, counts, real_data):
    labels = Counter(item.answerable for item in read_benchmark(real_data / path))
    assert (labels[True], labels[False]) == counts


def test_real_mm_upd_rows_pair_up(real_data):
    with pytest.warns(UserWarning, match="no image"):
        corpus = read_benchmark(real_data / "mm_upd_sample")
    assert Counter(item.meta["subset"] for item in corpus) == {"aad": 6, "iasd": 3, "ivqd": 3}
    twin, standard = by(corpus, lambda item: item.group)["aad-7"]
    assert standard.answers == (twin.meta["masked_answer"],)
