"""Interruptions, damage and edits: nothing is lost, and nothing stale is used."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from drno import DrnoError, Item, Model, Policy, Prompt, Study
from drno.app.cli import main
from drno.core import passes, store
from drno.core.pictures import Picture
from drno.core.tiny import tiny, tiny_folder
from drno.evaluation.evaluator import evaluate

ITEMS = [Item(str(i), f"What is {i}?", i % 2 == 0, ("red",), ("red", "blue")) for i in range(300)]


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("DRNO_HOME", str(tmp_path / "store"))


@pytest.fixture
def computed(monkeypatch):
    "The number of jobs in each shard that reaches the model."
    sizes, compute = [], passes.compute
    monkeypatch.setattr(passes, "compute", lambda m, jobs, tick: sizes.append(len(jobs)) or compute(m, jobs, tick))
    return sizes


def margins(model, items=ITEMS, prompt=Prompt()):
    return evaluate(model, {"none": Policy(prompt)}, items).margin.tolist()


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interrupt_or_a_full_disk_costs_at_most_one_shard(fault, computed, monkeypatch):
    model, write, calls = Model(*tiny("llama")), Path.write_bytes, []

    def failing(path, data):
        calls.append(write(path, data[: 9 if len(calls) == 400 else None]))
        if len(calls) > 400:
            raise fault

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, DrnoError)):
        patch.setattr(Path, "write_bytes", failing)
        margins(model)
    resumed = margins(model)
    assert 300 < sum(computed) <= 300 + passes.SHARD_QUERIES
    with store.unstored():
        assert resumed == pytest.approx(margins(model), abs=1e-4)


def test_damaged_entries_are_recomputed(computed):
    model = Model(*tiny("llama"))
    first, [a, b, c, *_] = margins(model), sorted((store.home() / "replies").glob("*/*"))
    a.write_bytes(b"")
    b.write_bytes(b.read_bytes().replace(b"top", b"tip"))
    shutil.copy(_[0], c)
    assert margins(model) == pytest.approx(first, abs=1e-4) and computed[-1] == 3


def test_an_edited_row_or_a_new_prompt_is_recomputed_and_nothing_else(computed):
    model = Model(*tiny("llama"))
    first, edited = margins(model, ITEMS[:9]), margins(model, [replace(ITEMS[0], context="Red."), *ITEMS[1:9]])
    assert edited[0] != first[0] and edited[1:] == first[1:]
    assert margins(model, ITEMS[:9], Prompt(cautious=True)) != first and computed == [9, 1, 9]


def test_a_replaced_image_gets_no_stale_hit(tmp_path):
    model, path, seen = Model(*tiny()), tmp_path / "a.bmp", []
    for colour in ("red", "blue"):
        Image.new("RGB", (20, 20), colour).save(path)
        os.utime(path, (0, 0))
        seen += margins(model, [replace(ITEMS[0], image=Picture.of(path))])
    assert seen[0] != seen[1]


def test_new_weights_get_no_stale_hit(tmp_path):
    first, second = (margins(Model(tiny_folder(tmp_path / "m", "llama", seed)), ITEMS[:2]) for seed in (0, 1))
    hf, tokenizer = tiny("llama")
    before = margins(Model(hf, tokenizer), ITEMS[:2])
    hf.model.norm.weight.data[5] += 1
    assert first != second and margins(Model(hf, tokenizer), ITEMS[:2]) != before


def test_a_full_disk_stops_the_comparison_and_skips_no_method(monkeypatch):
    study = Study(model=Model(*tiny()), limit=80)
    study.compare(["none"])

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(DrnoError, match="finished work is kept"):
        study.compare(["none", "prompt"])


def test_a_failed_write_leaves_the_earlier_output_whole(tiny_vlm, tmp_path, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    command = ["run", "--model", tiny_vlm, "--limit", "80", "--out", str(tmp_path / "out"), "--methods"]
    assert main([*command, "none"]) == 0
    before = contents()
    monkeypatch.setattr(pd.DataFrame, "to_csv", full)
    assert main([*command, "msp"]) == 1 and contents() == before


def test_a_run_survives_kill_9_of_another_that_shares_its_store(tiny_vlm, tmp_path, monkeypatch):
    options = [
        "--model",
        tiny_vlm,
        "--limit",
        "160",
        "--dtype",
        "float32",
        "--methods",
        "none,dense,learned",
        "--steps",
        "12",
    ]
    command = [Path(sys.executable).with_name("drno"), "run", *options, "--out"]
    victim, survivor = (subprocess.Popen([*command, tmp_path / name], stdout=subprocess.DEVNULL) for name in "ab")
    while victim.poll() is None and len(list(store.home().glob("replies/*/*"))) < 200:
        time.sleep(0.02)
    victim.send_signal(signal.SIGKILL)
    assert (victim.wait(), survivor.wait()) == (-signal.SIGKILL, 0) and not (tmp_path / "a").exists()
    assert main(["run", *options, "--out", str(tmp_path / "a")]) == 0
    monkeypatch.setenv("DRNO_HOME", str(tmp_path / "another"))
    assert main(["run", *options, "--out", str(tmp_path / "c")]) == 0
    a, b, c = (pd.read_parquet(tmp_path / name / "items.parquet").reply.tolist() for name in "abc")
    assert a == b == c


def test_the_store_shows_its_size_and_clears_only_itself(capsys):
    margins(Model(*tiny("llama")), ITEMS[:9])
    (mine := store.home().parent / "notes.txt").write_text("mine")
    assert main(["store"]) == 0 and "residuals" in capsys.readouterr().out
    assert main(["store", "--clear"]) == 0 and store.sizes() == {} and mine.exists()
