"""The lock files and the chart keep up with pyproject.toml."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ruamel.yaml import YAML

from vsysfs.base.version import VERSION

CHECKOUT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())


def test_the_locked_versions_meet_the_requirements():
    locked = dict(re.findall(r"(?m)^(\S+)==(\S+)", (CHECKOUT / "packaging/python.lock").read_text()))
    for need in map(
        Requirement, PYPROJECT["project"]["dependencies"] + PYPROJECT["build-system"]["requires"]
    ):
        assert locked[canonicalize_name(need.name)] in need.specifier, need


def test_the_chart_has_the_projects_version():
    chart = YAML(typ="safe").load(CHECKOUT / "packaging/helm/vsysfs/Chart.yaml")
    assert chart["version"] == chart["appVersion"] == VERSION
