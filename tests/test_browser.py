"""The explorer in a real JupyterLab, and the report from disk, in headless Chromium.

Set DRNO_SCREENSHOTS to a folder to keep pictures of both, in light and dark.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from drno.app.study import Study
from drno.core.model import Model
from drno.core.tiny import tiny

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
HOSTILE = "<img src=x onerror=console.error('ran')> costs $1 or $2"
CELL = """
from drno import Model, Study
from drno.core.tiny import tiny
Study(model=Model(*tiny()), limit=160, layers=[2], alphas=[200]).explore()
"""
LAB_SETTINGS = {
    "notification": {"fetchNews": "false", "checkForUpdates": False},
    "themes": {"adaptive-theme": True},
}


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        page = browser.new_page(viewport={"width": 1300, "height": 2000})
        page.errors, page.addresses = [], []
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        page.on("request", lambda request: page.addresses.append(request.url))
        yield page
        browser.close()


@pytest.fixture
def jupyterlab(tmp_path):
    "The address and token of a JupyterLab on loopback, with settings of its own and one notebook."
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL.strip())], metadata=metadata)
    nbformat.write(notebook, tmp_path / "explore.ipynb")
    (settings := tmp_path / "config/lab/user-settings/@jupyterlab/apputils-extension").mkdir(parents=True)
    for name, values in LAB_SETTINGS.items():
        (settings / f"{name}.jupyterlab-settings").write_text(json.dumps(values))
    folders = {f"JUPYTER_{name.upper()}_DIR": str(tmp_path / name) for name in ("config", "data", "runtime")}
    token = secrets.token_hex()
    own = folders | {"JUPYTER_TOKEN": token, "IPYTHONDIR": str(tmp_path / "ipython"), "OMP_NUM_THREADS": "1"}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--LabApp.extension_manager=readonly"]
    options.append("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate")
    options += ["--LabApp.news_url=", "--LanguageServerManager.autodetect=False"]
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=os.environ | own)
    try:
        deadline = time.monotonic() + 60
        while not list(tmp_path.glob("runtime/jpserver-*.html")):  # written after the JSON beside it
            assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.1)
        yield json.loads(next(tmp_path.glob("runtime/jpserver-*.json")).read_text())["url"], token
    finally:
        server.terminate()
        server.wait(30)


def photograph(page, name):
    if folder := os.environ.get("DRNO_SCREENSHOTS"):
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            page.wait_for_timeout(2500 if page.url.startswith("http") else 100)  # JupyterLab reloads its theme
            page.screenshot(path=Path(folder) / f"{name}-{scheme}.png", full_page=True)


def drag(page, alpha):
    "Drag the slider to the end at `alpha`. Gives the unsteered and the steered reply."
    track = page.locator(".drno .noUi-base").bounding_box()
    page.locator(".drno .noUi-handle").hover()
    page.mouse.down()
    page.mouse.move(track["x"] + (track["width"] + 20 if alpha > 0 else -20), track["y"], steps=4)
    page.mouse.up()
    expect(page.get_by_role("columnheader", name=f"Steered, α = {alpha:.1f}")).to_be_visible()
    return [page.locator(name).inner_text() for name in (".reply-before", ".reply-after")]


def test_a_user_clicks_a_feature_moves_alpha_and_sees_the_reply_change(page, jupyterlab, tmp_path):
    address, token = jupyterlab
    expect.set_options(timeout=30_000)
    page.goto(f"{address}lab/tree/explore.ipynb?token={token}")
    expect(page.locator(".jp-StatusBar-Widget")).to_contain_text("Idle")
    page.keyboard.press("ControlOrMeta+b")  # the file browser makes room
    page.locator(".jp-Cell .cm-content").first.click()
    page.keyboard.press("ControlOrMeta+Enter")
    title, rows = page.locator(".feature-title"), page.locator(".drno tr[data-key]")
    expect(title).to_contain_text("of layer 2", timeout=120_000)

    page.get_by_role("columnheader", name="effect").click()
    effects = [float(text) for text in rows.locator("td:last-child").all_inner_texts()]
    assert effects == sorted(effects, reverse=True) and len(set(effects)) > 10

    point = page.locator(".drno .js-plotly-plot").first.evaluate(
        "plot => plot.data[0].customdata[plot.data[0].x.indexOf(Math.max(...plot.data[0].x))]"
    )
    boxes = page.locator(".drno .subplot.xy .trace").first.locator(".point")
    centre = boxes.evaluate_all("all => all.map(p => p.getBoundingClientRect()).sort((a, b) => b.x - a.x)[0].toJSON()")
    page.mouse.click(centre["x"] + centre["width"] / 2, centre["y"] + centre["height"] / 2, delay=100)
    expect(title).to_have_text(f"Feature {point} of layer 2")
    photograph(page, "features")

    strongest = rows.first.get_attribute("data-key")
    rows.first.click()
    expect(title).to_have_text(f"Feature {strongest} of layer 2")

    page.get_by_role("button", name="Push up on the bench").click()
    expect(page.get_by_label("Push up", exact=True)).to_have_value(strongest)
    for index in range(8):  # a random model's feature does not move every question
        page.get_by_label("Item", exact=True).select_option(index=index)
        (before, left), (same, right) = drag(page, -200), drag(page, 200)
        if left != right:
            break
    assert left != right and before == same
    page.get_by_role("button", name="Keep as a policy").click()
    expect(page.get_by_text("Kept as")).to_contain_text("alpha 200")
    photograph(page, "bench")

    page.get_by_label("Ask", exact=True).select_option("my own question")
    Image.new("RGB", (80, 60), "teal").save(tmp_path / "own.png")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image (0)").click()
    chooser.value.set_files(tmp_path / "own.png")
    page.get_by_label("Options").fill(f"{HOSTILE}\nblue")
    page.get_by_label("Question", exact=True).fill("What colour is this?")
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_alt_text("Your image")).to_be_visible()
    expect(page.get_by_role("cell", name=HOSTILE).first).to_be_visible()
    photograph(page, "typed")

    page.get_by_role("tab", name="Errors").click()
    expect(page.get_by_text("Page 1 of")).to_be_visible()
    photograph(page, "errors")
    expect(page.locator(".drno .warning")).to_have_count(0)
    assert page.errors == []
    assert [url for url in page.addresses if not url.startswith((address, "blob:", "data:"))] == []


def test_the_report_opens_with_no_console_error_or_request(page, tmp_path):
    study = Study(model=Model(*tiny()), limit=160, steps=4, layers=[2], ks=[3], alphas=[5, 30], modes=["both"])
    results = study.compare("none,logprob,entropy,msp,logit_bias,drno,probe,causal_sae")
    results.warnings.append(HOSTILE)
    page.goto((path := results.save(tmp_path / "out")).as_uri())
    expect(page.locator(".verdict")).to_contain_text(f"The chosen policy is “{results.ranking[0]}”")
    expect(page.locator(".js-plotly-plot .cartesianlayer")).to_have_count(5)
    expect(page.locator(".warning").last).to_have_text(HOSTILE)
    photograph(page, "report")
    ink = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        ink[scheme] = page.locator(".xtitle").first.evaluate("title => getComputedStyle(title).fill")
    assert ink["light"] != ink["dark"]
    assert page.errors == [] and [url for url in page.addresses if not url.startswith("data:")] == [path.as_uri()]
