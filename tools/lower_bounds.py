"""Prints the oldest libraries that the package accepts."""

import argparse
import tomllib
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("extras", nargs="*")
parser.add_argument("--extras-only", action="store_true", help="leave out what all installs need")
arguments = parser.parse_args()

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for extra in arguments.extras for each in project["optional-dependencies"][extra]]
for requirement in extras if arguments.extras_only else (*project["dependencies"], *extras):
    if not requirement.startswith("torch>"):  # it comes from conda-forge
        print(requirement.replace(">=", "=="))
