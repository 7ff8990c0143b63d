"""Prints the oldest libraries that the package accepts: `python tools/lower_bounds.py EXTRA...`."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for extra in sys.argv[1:] for each in project["optional-dependencies"][extra]]
for requirement in (*project["dependencies"], *extras):
    if not requirement.startswith("torch>"):  # it comes from conda-forge
        print(requirement.replace(">=", "=="))
