"""Builds the package from what settings.ini declares."""

from configparser import ConfigParser
from pathlib import Path
from shutil import copytree, ignore_patterns

from setuptools import setup
from setuptools.command.build_py import build_py

parser = ConfigParser()
parser.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
settings = parser["DEFAULT"]


class BuildWithNotebooks(build_py):
    """Puts the notebooks in the wheel, for `drno notebooks`."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            copytree("nbs", Path(self.build_lib, "drno", "nbs"), ignore=ignore_patterns(".*"), dirs_exist_ok=True)


setup(
    cmdclass={"build_py": BuildWithNotebooks},
    version=settings["version"],
    install_requires=settings["requirements"].split(),
    extras_require={name: settings[f"{name}_requirements"].split() for name in ("notebooks", "ray", "qwen", "dev")},
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
