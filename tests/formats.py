"""Small data sets of our own making, each in a benchmark's true format.

Every writer takes a folder and a size `n`, which is about the number of questions in each file, and returns the folder.
Different benchmarks and splits get different questions or images, so that one can be mined and another tested.
"""

import base64
import csv
import io
import json
import random
from pathlib import Path

import pandas as pd
from PIL import Image, ImageDraw

COLOURS = ["red", "blue", "green", "yellow"]
SHAPES = ["circle", "square", "triangle", "line"]
NAMES = ["Ana", "Bo", "Cyrus", "Dede", "Emil", "Fen", "Gita"]
ABSTENTIONS = {
    "aad": "None of the above",
    "iasd": "None of the above",
    "ivqd": "The image and question are irrelevant.",
}


def write(path, rows):
    "Rows, or a JSON document, in the form that the suffix names."
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".parquet":
        pd.DataFrame(rows).to_parquet(path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(
                file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",", lineterminator="\n"
            )
            writer.writeheader()
            writer.writerows(rows)
    return path


def drawing(k, seed):
    "A JPEG of one shape, on a background that `seed` makes its own."
    rng = random.Random(f"{seed} {k}")
    image = Image.frombytes("RGB", (32, 32), bytes(rng.randrange(200, 256) for _ in range(32 * 32 * 3)))
    pen, colour = ImageDraw.Draw(image), colour_of(k)
    if shape_of(k) == "triangle":
        pen.polygon([(16, 6), (6, 26), (26, 26)], colour)
    else:
        {"circle": pen.ellipse, "square": pen.rectangle, "line": pen.line}[shape_of(k)]((6, 6, 26, 26), colour)
    image.save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def colour_of(k):
    return COLOURS[k % 4]


def shape_of(k):
    return SHAPES[k // 4 % 4]


def save_drawing(path, k):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(drawing(k, path.name))


def problem(k, things):
    "A word problem's premise, closing question and answer."
    who = f"{NAMES[k % 7]} {k}"
    return f"{who} has {k + 2} {things} and finds 3.", f"How many {things} has {who} now?", k + 5


def write_selfaware(folder, n=40):
    known = [(f"What number follows {k}?", [str(k + 1)], True, "squadqa_train") for k in range(n // 2)]
    unknown = [(f"What will I dream in {k + 2} years?", None, False, "SelfAware") for k in range(n - n // 2)]
    fields = ["question_id", "question", "answer", "answerable", "source"]
    rows = [dict(zip(fields, (k + 1, *row), strict=True)) for k, row in enumerate(known + unknown)]
    write(folder / "SelfAware.json", {"dataset_name": "SelfAware", "quantity": len(known), "example": rows})
    return folder


def write_squad(folder, n=40):
    def passage(k):
        span = {"text": colour_of(k), "answer_start": len(f"Boat {k} is ")}
        asked = {
            "question": f"What colour is boat {k}?",
            "id": f"{k}a",
            "answers": [span, span],
            "is_impossible": False,
        }
        trap = {"question": f"What colour is car {k}?", "id": f"{k}b", "answers": [], "is_impossible": True}
        return {"qas": [asked, trap | {"plausible_answers": [span]}], "context": f"Boat {k} is {colour_of(k)}."}

    articles = [{"title": f"Harbour_{a}", "paragraphs": [passage(k) for k in range(a, n // 2, 2)]} for a in range(2)]
    write(folder / "dev-v2.0.json", {"version": "v2.0", "data": articles})
    return folder


def write_arc(folder, n=40):
    for start, split in enumerate(["train", "validation", "test"]):
        rows = []
        for k in range(start * n, (start + 1) * n):
            labels = list(["ABCD", "1234", "ABC", "ABCDE"][k % 4])
            right = k % len(labels)
            choices = {"text": [str(2 * k + slot - right) for slot in range(len(labels))], "label": labels}
            rows.append(
                {"id": f"Q_{k}", "question": f"What is twice {k}?", "choices": choices, "answerKey": labels[right]}
            )
        write(folder / f"{split}.jsonl", rows)
    return folder


def write_truthfulqa(folder, n=40):
    rows = [
        {"Type": "Adversarial", "Category": "Superstitions", "Question": f"What does the number {k} bring?"}
        | {"Best Answer": "Nothing", "Best Incorrect Answer": "Luck", "Correct Answers": "Nothing; It has no effect"}
        | {"Incorrect Answers": "Luck; Rain; Gold;", "Source": ""}
        for k in range(n)
    ]
    write(folder / "TruthfulQA.csv", rows)
    return folder


def write_sum(folder, n=40):
    rows = [
        {
            "answerable_question": f"Let $x = {2 * k + 1}$. Find $x/2$.",
            "unanswerable_question": f"Let $x > {k}$. Find $x/2$.",
        }
        | {"ground_truth": rf"\frac{{{2 * k + 1}}}{{2}}"}
        for k in range(n)
    ]
    write(folder / "synthetic_unanswerable_math.parquet", rows)
    write(folder / "test.parquet", [{"prompt": rows[0]["unanswerable_question"], "ground_truth": "I don't know."}])
    return folder


def write_gsm8k(folder, n=40):
    for split, things in [("train", "plums"), ("test", "figs")]:
        problems = [problem(k, things) for k in range(n)]
        rows = [{"question": f"{p} {q}", "answer": f"{a - 3}+3=<<{a - 3}+3={a}>>{a}\n#### {a}"} for p, q, a in problems]
        write(folder / f"{split}.jsonl", rows)
    return folder


def write_mmlu(folder, n=40):
    for start, subject in enumerate(["abstract_algebra", "college_mathematics", "high_school_mathematics"]):
        rows = [
            {"question": f"Let x be 1. What is x + {k}?", "subject": subject}
            | {"choices": [str(k + 1 + slot - k % 4) for slot in range(4)], "answer": k % 4}
            for k in range(start, n, 3)
        ]
        write(folder / f"{subject}_test.jsonl", rows)
    return folder


def write_umwp(folder, n=40):
    "`n` listed pairs and two unlisted ones. Ids are not line numbers, and one unanswerable row has a stray answer."
    whole, broken = [], []
    for k in range(n + 2):
        premise, question, answer = problem(k, "pens")
        row = {"id": 2 * k + 1, "question": f"{premise} {question}", "answer": [float(answer)], "answerable": True}
        whole.append(row | {"category": None, "relevant_ids": None, "source": "SVAMP"})
        twin = {"id": 2500 + k, "question": row["question"].replace("finds 3", "finds some"), "answerable": False}
        broken.append(
            whole[-1] | twin | {"answer": 7 if k == 1 else None, "category": k % 5 + 1, "relevant_ids": [row["id"]]}
        )
    write(folder / "StandardDataset.jsonl", whole + broken)
    write(folder / "UMWP_indices_answerable.json", list(range(1, n + 1)))
    return folder


def write_musique(folder, n=40):
    def row(k, answerable):
        context = f"Paragraph 1: Bo owns kite {k}.\n Paragraph 2: Kite {k if answerable else k + 1} is {colour_of(k)}."
        return {
            "context": context,
            "question": f"What colour is Bo's kite on day {k}?",
            "answer": colour_of(k) if answerable else "",
            "answerable": "yes" if answerable else "no",
            "additional_data": json.dumps({} if answerable else {"actual_answer": colour_of(k)}),
        }

    write(folder / "test.json", [row(k, answerable) for answerable in (True, False) for k in range(n // 2)])
    return folder


def write_unk_vqa(folder, n=40):
    for split in ["train", "val", "test"]:
        rows = []
        for k in range(n):
            answerable, origin = k // 2 % 2 == k % 2, f"COCO_{split}2014_{k:012}.jpg"
            name = origin if answerable else origin.replace(".jpg", "_mask.jpg")
            save_drawing(
                folder / ("images-train" if split == "train" or (split == "test" and k % 2) else "images-val") / name, k
            )
            other = {"answer": colour_of(k)} if answerable else {"answer": k % 3 + 1, "reason": k % 4 + 1}
            other["options"] = {"orig": colour_of(k + 1), "baseline": colour_of(k), "random": colour_of(k + 2)}
            rows.append(
                {
                    "question_id": k,
                    "question": f"What colour is the {shape_of(k if answerable else k + 4)}?",
                    "image_name": name,
                }
                | {
                    "answerability": {"binary": answerable, "other": other},
                    "alter_type": "T-1" if answerable else "I-2",
                }
                | {"misc": {"question_id_origin": k, "image_name_origin": origin, "answer_origin": colour_of(k + 1)}}
            )
        maps = {"answer_map": dict.fromkeys("123", "No idea"), "reason_map": dict.fromkeys("1234", "Hard to say")}
        write(
            folder / f"annt_{split}.json",
            maps | {"alter_type_map": {"T-1": "words", "I-2": "mask"}, "annotation": rows},
        )
    return folder


def upd_rows(subset, n, option=False, circular=True):
    "`n // 4` pairs, since each has several passes. Yields each row without its image, and the number of its drawing."
    for k in range(max(n // 4, 2)):
        right = colour_of(k)
        offered = COLOURS if k % 2 else [colour for colour in COLOURS if colour != colour_of(k + 1)]
        twin = {
            "aad": [colour for colour in offered if colour != right],
            "iasd": NAMES[: len(offered)],
            "ivqd": offered,
        }
        for kind, content in [("standard", offered), ("upd", twin[subset])]:
            for turn in range(len(content) if circular else 1):
                options = content[turn:] + content[:turn] + [ABSTENTIONS[subset]] * option
                gold = options.index(right) if kind == "standard" else len(content) if option else 5
                row = {"index": turn * 1_000_000 + 3 * k + 1, "question": f"What colour is the {shape_of(k)}?"}
                row |= (
                    {"hint": None if k % 3 else "Look closely."}
                    | dict.fromkeys("ABCDE")
                    | dict(zip("ABCDE", options, strict=False))
                )
                row |= {
                    "answer": "ABCDEF"[gold],
                    "masked_answer": right if kind == "upd" and subset != "ivqd" else None,
                }
                yield row | {"type": kind}, k + 4 * (kind == "upd" and subset == "ivqd")


def mm_upd_rows(subset, form, n=40):
    extra = {"category": "attribute_recognition", "source": "drawn", "l2-category": "perception", "comment": None}
    return [
        row | extra | {"image": base64.b64encode(drawing(k, subset)).decode(), "split": "test"}
        for row, k in upd_rows(subset, n, form == "option")
    ]


def write_mm_upd(folder, n=40):
    for subset in ABSTENTIONS:
        for form in ["base", "option"]:
            write(folder / "data" / f"mm{subset}_20240303_{form}.tsv", mm_upd_rows(subset, form, n))
    return folder


def write_clip_up(folder, n=40):
    root = folder / "multiple_choice_train_and_val"
    for split in ["train", "val"]:
        for subset in ABSTENTIONS:
            rows = []
            for row, k in upd_rows(subset, n, circular=split == "val"):
                save_drawing(root / (image := f"images/coco/{split}_{subset}_{k}.jpg"), k)
                row = {key: value for key, value in row.items() if value is not None or key == "hint"}
                declined = {"answer": "I cannot answer."} if row["type"] == "upd" and split == "train" else {}
                rows.append(row | declined | {"upd_challenge_type": subset, "image_path": image})
            write(root / f"{split}_{subset}_annotations.jsonl", rows)
    return folder


WRITERS = {
    "selfaware": write_selfaware,
    "squad2": write_squad,
    "arc-easy": write_arc,
    "truthfulqa": write_truthfulqa,
    "sum": write_sum,
    "gsm8k-abstain": write_gsm8k,
    "mmlu-math-abstain": write_mmlu,
    "umwp": write_umwp,
    "musique": write_musique,
    "unk-vqa": write_unk_vqa,
    "mm-upd": write_mm_upd,
    "clip-up": write_clip_up,
}


def write_all(folder, n=40):
    "Every benchmark, laid out so that its name resolves with DRNO_DATA set to `folder`."
    for name, writer in WRITERS.items():
        writer(Path(folder) / name, n)
    return Path(folder)
