import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*arguments, **settings):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, **settings).stdout


def test_a_wheel_runs_outside_the_checkout_without_the_extras(tiny_vlm, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # the sdist, and the wheel from that
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"))
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["nbdev", "fastcore", "papermill", "ipywidgets", "anywidget", "ray"]))
from drno.app import cli
assert cli.__file__.startswith({str(site)!r})
assert cli.main(["run", "--model", {tiny_vlm!r}, "--limit", "160", "--ks", "1", "--steps", "2"]) == 0
assert cli.main(["notebooks", "copied"]) == 0 and cli.main(["notebooks", "copied"]) == 1
"""
    assert "Selected on validation" in python("-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert (tmp_path / "copied" / "05_steer.ipynb").read_bytes() == (ROOT / "nbs" / "05_steer.ipynb").read_bytes()


def test_the_help_imports_nothing_heavy():
    script = "import sys, drno.app.cli as c; print(c.parser().format_help(), {'torch', 'pandas'} & set(sys.modules))"
    assert python("-c", script).strip().endswith("set()")
