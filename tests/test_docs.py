"""The manual's code runs as written, with tiny models and our own tables under the names that it uses."""

import json
import re
import shlex
import shutil
from pathlib import Path

import formats
import papermill
import pytest
from PIL import Image

from drno.app.cli import main, parser
from drno.core.tiny import tiny_folder
from drno.corpus import load

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ELSEWHERE = {"cluster", "reproducing"}  # test_cluster and test_presets make these calls, with a cluster and stand-ins


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    tiny_folder(folder / "HuggingFaceTB/SmolVLM-500M-Instruct", depth=13)
    tiny_folder(folder / "HuggingFaceTB/SmolLM2-360M-Instruct", "llama")
    shutil.copytree(ROOT / "data", folder / "data", ignore=lambda _, names: set(names) - {"questions.csv"})
    formats.write_all(folder / "data")
    shutil.copy(folder / "data/selfaware/SelfAware.json", folder)
    Image.new("RGB", (40, 30), "red").save(folder / "a.jpg")
    for seed, name in enumerate(["questions", "val", "test"]):
        table = load(seed=seed, limit=320 if name == "questions" else 80).to_frame()
        table = table.drop(columns=["group", "split"]).assign(
            id=name + table.id, question=table.id + name + table.question
        )
        table.assign(options=table.options.map(json.dumps), answer=table.answer.map(json.dumps)).to_csv(
            folder / f"{name}.csv", index=False
        )
    return folder


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p.stem not in ELSEWHERE], ids=lambda page: page.stem
)
def test_the_code_of_each_page_runs(page, desk, monkeypatch):
    monkeypatch.chdir(desk)
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("drno ") and ("questions.csv" in line or line.startswith("drno ask")):
            assert main(shlex.split(line, comments=True)[1:]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_name_real_options_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    for command in re.findall(r"^drno (.*)", "\n".join(re.findall(r"^```.*?^```", text, re.S | re.M)), re.M):
        assert parser().parse_args(shlex.split(command, comments=True)).command
    for notebook, options in re.findall(r"papermill (nbs/\S+\.ipynb)([^`\n]*)", text):
        assert set(re.findall(r"-p (\w+)", options)) <= set(papermill.inspect_notebook(ROOT / notebook))
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link
