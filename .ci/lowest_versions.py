"""Prints the oldest release of each dependency that pyproject.toml allows, as constraints for pip."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for wanted in map(Requirement, project["dependencies"]):
    (lowest,) = (bound.version for bound in wanted.specifier if bound.operator == ">=")
    print(f"{wanted.name}=={lowest}")
