"""Builds the package from what settings.ini declares."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

parser = ConfigParser()
parser.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    version=settings["version"],
    install_requires=settings["requirements"].split(),
    extras_require={name: settings[f"{name}_requirements"].split() for name in ("notebooks", "ray", "qwen", "dev")},
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
