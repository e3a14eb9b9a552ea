"""Writes docker/constraints.txt: what the product and its extras for serving need, at the installed versions."""

import tomllib
from importlib.metadata import distribution

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.tools import CHECKOUT

CONSTRAINTS = CHECKOUT / "docker/constraints.txt"


def direct_requirements():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    return applicable(project["dependencies"] + extras["generation"] + extras["onnx"])


def applicable(lines, extras=()):
    return [
        requirement
        for requirement in map(Requirement, lines)
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


def installed_versions(requirements):
    versions = {}
    for requirement in requirements:
        package = distribution(requirement.name)
        versions[canonicalize_name(requirement.name)] = package.version
        versions |= installed_versions(applicable(package.requires or (), requirement.extras))
    return versions


if __name__ == "__main__":
    pins = [f"{name}=={version}\n" for name, version in sorted(installed_versions(direct_requirements()).items())]
    CONSTRAINTS.write_text("".join(["# Written by `make pins`.\n", *pins]))
