"""Fails if drno/ is not exactly what the notebooks export. Run by `make lint`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def modules(root):
    return {path.relative_to(root): path.read_bytes() for path in (root / "drno").rglob("*.py")}


with tempfile.TemporaryDirectory() as folder:
    shutil.copytree(ROOT / "nbs", Path(folder) / "nbs")
    shutil.copy(ROOT / "pyproject.toml", folder)
    subprocess.run([Path(sys.executable).with_name("nbdev_export")], cwd=folder, check=True)
    fresh, kept = modules(Path(folder)), modules(ROOT)
if stale := sorted(str(path) for path in fresh | kept if fresh.get(path) != kept.get(path)):
    sys.exit(f"These differ from the notebooks; run `make export`, and delete any orphans: {', '.join(stale)}")
print("drno/ matches the notebooks.")
