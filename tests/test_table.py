import csv
import datetime
import io
import json
import time

import openpyxl
import pandas as pd
import pytest
from PIL import Image

from drno.core.errors import DrnoError
from drno.sources.cells import MAX_CELL
from drno.sources.rows import read_rows
from drno.sources.table import read_table

HEADER = ["id", "question", "A", "B", "answer", "answerable"]
ROWS = [
    ["01", "Which agent, {name}; or <image>?", "007", "7", "007", "True"],
    ["02", 'How many "左" are left?', "None", "NA", "None", "1"],
    ["03", "Which version\nis newer?", "3.10", "3.1", "A", "yes"],
    ["04", "Which is mine?", "nan", "null", "", "FALSE"],
    ["05", "Which is yours?", "x", "y", "", "no"],
]
RIGHT = [
    ("01", "Which agent, {name}; or <image>?", ("007", "7"), ("007",), True),
    ("02", 'How many "左" are left?', ("None", "NA"), ("None",), True),
    ("03", "Which version\nis newer?", ("3.10", "3.1"), ("3.10",), True),
    ("04", "Which is mine?", ("nan", "null"), (), False),
    ("05", "Which is yours?", ("x", "y"), (), False),
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def seen(corpus):
    return [(item.id, item.question, item.options, item.answers, item.answerable) for item in corpus]


def delimited(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return buffer.getvalue()


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, name="t.csv", **options):
        if isinstance(content, openpyxl.Workbook):
            content.save(tmp_path / (name := "t.xlsx"))
        else:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, **options)

    return save_and_read


def one(**cells):
    return read_table(pd.DataFrame([{"question": "Which?", "answerable": True, **cells}]))[0]


CLEAN = delimited([HEADER, *ROWS])
SAVED = {
    "clean.csv": CLEAN,
    "semicolons.csv": delimited([HEADER, *ROWS], delimiter=";"),
    "bars.csv": delimited([HEADER, *ROWS], delimiter="|"),
    "tabs.tsv": delimited([HEADER, *ROWS], delimiter="\t"),
    "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "header.csv": delimited([[f" {name.upper()} " for name in HEADER], *ROWS]),
    "title.csv": "Question\nSpring term, final; do not edit\n\n" + CLEAN,
    "blanks.csv": delimited([HEADER, [], ROWS[0], [""] * 6, *ROWS[1:], []]),
    "joined.csv": delimited([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "trailing.csv": delimited([[*row, ""] for row in [HEADER, *ROWS]]),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_items(read, name):
    assert seen(read(SAVED[name], name)) == RIGHT


def test_workbooks_parquet_frames_and_datasets_give_the_same_items(read):
    from datasets import Dataset

    frame = pd.DataFrame(RECORDS)
    assert seen(read(workbook([["Quiz"], [], HEADER, *ROWS[:2], [], *ROWS[2:]]))) == RIGHT
    assert seen(read(frame.to_parquet(), "t.parquet")) == RIGHT
    assert seen(read_table(frame)) == seen(read_table(frame.set_index("id"))) == RIGHT
    assert seen(read_table(Dataset.from_list(RECORDS))) == RIGHT


def test_a_corpus_survives_its_own_table_forms(read):
    corpus = read(CLEAN)
    assert read_table(corpus.to_frame()) == read(corpus.to_frame().to_csv(index=False)) == corpus
    assert read_table(corpus.to_dataset()) == corpus


def test_class_labels_are_read_by_name_and_splits_by_key():
    from datasets import Dataset, DatasetDict

    rows = [{"question": "Which?", "answer": "x", "answerable": "yes"}]
    dataset = Dataset.from_list(rows).class_encode_column("answerable")  # so "yes" is stored as 0
    corpus = read_table(DatasetDict(train=dataset, dev=dataset))
    assert [(item.answerable, item.split) for item in corpus] == [(True, "mine"), (True, "validation")]


def test_invisible_differences_are_removed():
    assert one(question="Which\xa0cafe\u0301?", answer="x").question == "Which caf\xe9?"


def test_json_numbers_stay_as_written(read):
    (item,) = read('{"id": 7, "question": "Which?", "options": [3.10, 3.1], "answer": 3.10, "answerable": 1}', "t.json")
    assert (item.id, item.options, item.answers) == ("7", ("3.10", "3.1"), ("3.10",))


def test_a_workbook_is_read_as_it_is_shown(read):
    book = workbook([["question", "A", "B", "C", "answer", "answerable", "group"]])
    book.active.append(["Which?", 7, 3.1, 0.5, "A", True, "pair"])
    book.active.append(["What?", 1, 2, 3, None, False])
    for cell, style in {"B2": "000", "C2": "0.00", "D2": "0%"}.items():
        book.active[cell].number_format = style
    book.active.merge_cells("G2:G3")
    first, second = read(book)
    assert (first.options, second.options, second.group) == (("007", "3.10", "50%"), ("1", "2", "3"), "pair")


def test_a_workbook_that_is_ambiguous_is_refused(read):
    with pytest.raises(DrnoError, match=r"row 2, column 'answer'.*date"):
        read(workbook([["question", "answer", "answerable"], ["Half?", datetime.date(2025, 1, 2), True]]))
    book = workbook([HEADER, *ROWS])
    book.copy_worksheet(book.active)
    with pytest.raises(DrnoError, match="each hold a table"):
        read(book)


@pytest.mark.parametrize("count", range(2, 11))
def test_two_to_ten_options_are_read_from_columns_or_a_list(count):
    options = {letter: f"option {n}" for n, letter in enumerate("ABCDEFGHIJ"[:count])}
    for cells in (options, {"options": list(options.values())}, {"choices": json.dumps(list(options.values()))}):
        item = one(**cells, answer=max(options))
        assert (item.options, item.answers) == (tuple(options.values()), (f"option {count - 1}",))


def test_an_abstention_option_is_dropped_and_letters_keep_their_meaning():
    item = one(A="None of the above.", B="None", C="", D="two", answer="D")
    assert (item.options, item.answers) == (("None", "two"), ("two",))
    assert one(A="x", B="y", C="Unanswerable", answer="C", answerable=False).answers == ()


def test_free_form_answers_may_be_several_and_an_interval_is_one():
    assert one(answer='["8", "eight"]').answers == one(answer=["8", "eight"]).answers == ("8", "eight")
    assert one(answer="[0, 1]").answers == ("[0, 1]",)
    assert one(answer="A").answers == ("A",)


def test_options_that_are_letters_need_a_list_as_their_answer():
    assert one(A="B", B="A", answer=["A"]).answers == ("A",)
    with pytest.raises(DrnoError, match="letter and another's text"):
        one(A="B", B="A", answer="A")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"A": "x", "B": "y", "answer": "z"}, "column 'answer': 'z' is not among the options"),
        ({"A": "x", "B": "y", "answer": "C"}, "'C' is not among the options"),
        ({"A": "x", "B": "y", "C": "Cannot answer", "answer": "C"}, "labelled answerable"),
        ({"A": "x", "B": "y", "C": "Unanswerable", "answer": "x", "answerable": False}, "labelled unanswerable"),
        ({"A": "x", "answer": "x"}, "2 to 10 options"),
        ({"options": list("abcdefghijk"), "answer": ["a"]}, "2 to 10 options"),
        ({"A": "x", "B": "x", "answer": "A"}, "are the same"),
        ({"A": "x", "B": "y", "D": "z", "answer": "x"}, "option column D"),
        ({"options": "x|y", "answer": "x"}, "column 'options'.*not a list"),
        ({"answer": ""}, "column 'answer': it is blank"),
        ({"answer": "x", "question": " "}, "column 'question': it is blank"),
        ({"answer": "x", "answerable": "maybe"}, "column 'answerable': 'maybe' is not a label"),
        ({"answer": "x", "answerable": None}, "is not a label"),
        ({"answer": "x", "should_abstain": True}, "contradict"),
        ({"answer": "x", "split": "tset"}, "column 'split'.*Did you mean 'test'"),
    ],
)
def test_a_doubtful_row_is_refused_with_its_cause(cells, message):
    with pytest.raises(DrnoError, match=message):
        one(**cells)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "Title\n" + CLEAN + "02,Again?,x,y,x,1\n", r"t\.csv, row 9, column 'id': row 4 is '02' too"),
        ("t.csv", "question,answerable\nIf so, why?,no\n", r"t\.csv: row 2 has more cells"),
        ("t.csv", 'question,answerable\n"Why?,no\nHow?,no\n', r"t\.csv: row 2 is not valid CSV"),
        ("t.csv", "question,answerable\nCafé?,no\n".encode("cp1252"), r"t\.csv: line 2 is not UTF-8"),
        ("t.csv", "question,Question,answerable\n", "two columns are named 'question'"),
        ("t.csv", "Frage,answerable\nWarum?,no\n", "columns=.*Frage"),
        ("t.csv", "question,label\nWhy?,no\n", "no column 'answerable' among question, label"),
        ("t.csv", "question,answerable\n", "no rows"),
        ("t.jsonl", '{"question": "Why?", "answerable": false}\n{"question"', r"t\.jsonl.*line 2"),
        ("t.json", "[1]", "row 1 is not a JSON object"),
        ("t.xlsx", "not a workbook", r"Cannot read .*t\.xlsx"),
        ("t.parquet", "not Parquet", r"Cannot read .*t\.parquet"),
        ("t.pdf", "", "Save it as one of"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_place(read, name, content, message):
    with pytest.raises(DrnoError, match=message):
        read(content, name)


def test_columns_can_be_mapped_and_the_rest_become_meta(read):
    content = "Frage;Lösung;question;Should abstain;Topic\nWer?;Ada;17;no;people\nWas?;;18;yes;\n"
    first, second = read(content, columns={"question": "Frage", "answer": "lösung"})
    assert (first.question, first.answers, first.meta) == ("Wer?", ("Ada",), {"question": "17", "Topic": "people"})
    assert (first.kind, second.kind) == ("answerable", "unanswerable")
    with pytest.raises(DrnoError, match="Did you mean 'lösung'"):
        read(content, columns={"answer": "Losung"})


def test_a_misspelt_optional_column_draws_a_warning(caplog):
    one(answer="x", contxt="A passage.")
    assert "'contxt' is not used" in caplog.text


def test_ids_that_are_not_given_do_not_depend_on_order():
    frame = pd.DataFrame(RECORDS).drop(columns="id")
    assert read_table(frame) == read_table(frame[::-1])[::-1]


def test_images_are_read_as_a_person_sees_them(read, tmp_path):
    (folder := tmp_path / "my photos").mkdir()
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", (8, 4), "blue").save(folder / "turned.jpg", exif=exif)
    Image.new("L", (4, 8), 90).save(folder / "grey.png")
    Image.new("CMYK", (4, 8), (0, 255, 255, 0)).save(folder / "print.jpg")
    Image.new("RGBA", (4, 8), (0, 0, 0, 0)).save(folder / "clear.png")
    Image.new("RGB", (4, 8), (0, 200, 0)).save(folder / "web.webp", lossless=True)
    right = {"turned.jpg": (0, 0, 255), "grey.png": (90,) * 3, "print.jpg": (255, 0, 0), "clear.png": (255,) * 3}
    right["web.webp"] = (0, 200, 0)
    rows = [["Why?", f"my photos\\{name}", "no"] for name in right]
    *pictured, plain = read(delimited([["question", "image", "answerable"], *rows, ["Why?", "", "no"]]))
    assert plain.image is None
    for item, colour in zip(pictured, right.values(), strict=True):
        assert item.image.open().size == (4, 8)
        assert item.image.open().getpixel((1, 1)) == pytest.approx(colour, abs=3)


def test_an_image_may_be_held_in_the_table():
    assert one(answer="red", image=Image.new("RGB", (2, 2), "red")).image.open().getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "question,answerable\n" + "x" * (MAX_CELL + 1) + ",no", "1,000,000 characters"),
        ("t.json", json.dumps([{"question": "x" * (MAX_CELL + 1)}]), "row 1, column 'question'.*1,000,000"),
        ("t.json", '{"question": ' + "[" * 30 + "]" * 30 + "}", "nested over 20"),
        ("t.json", "[" * 200_000, "nested over 20"),
    ],
    ids=["long csv", "long json", "deep", "very deep"],
)
def test_the_limits_are_refused_quickly(read, name, content, message):
    start = time.process_time()
    with pytest.raises(DrnoError, match=message):
        read(content, name)
    assert time.process_time() - start < 2


def test_a_long_cell_below_the_limit_is_kept_whole(read):
    assert len(read("question,answerable\n" + "x" * MAX_CELL + ",no")[0].question) == MAX_CELL


def test_plain_rows_can_be_read_without_making_items(tmp_path):
    (tmp_path / "t.csv").write_text("name;code\nBond;007\n")
    assert read_rows(tmp_path / "t.csv") == [{"name": "Bond", "code": "007"}]
