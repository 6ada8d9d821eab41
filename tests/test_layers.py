"""Data flows one way: each package imports only those before it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import vsysfs

PACKAGE = Path(vsysfs.__file__).parent
ORDER = [
    "base",
    "oci",
    "mounts",
    "host",
    "policy",
    "view",
    "twin",
    "fs",
    "keeper",
    "daemon",
    "frontends",
    "launch",
    "engines",
    "report",
    "verify",
    "cli",
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_by(part):
    paths = [PACKAGE / part] if part.endswith(".py") else list((PACKAGE / part).rglob("*.py"))
    assert paths
    names = {name.removeprefix("vsysfs.").partition(".")[0] for path in paths for name in imports_of(path)}
    return names - sys.stdlib_module_names


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_none_that_comes_after_it(package):
    assert imported_by(package).isdisjoint(ORDER[ORDER.index(package) + 1 :])


def test_the_hook_needs_only_the_standard_library_and_a_view_no_fuse():
    for part in ("base", "oci", "mounts", "hook.py"):
        assert imported_by(part) <= {"base", "oci", "mounts"}
    assert imported_by("view").isdisjoint({"pyfuse3", "trio"})
    assert not list(imports_of(PACKAGE / "__init__.py"))


def test_reports_leave_printing_to_the_commands():
    assert imported_by("report").isdisjoint({"rich", "typer"})


@pytest.mark.parametrize("module", ["keeper.main", "launch.command", "mounts.mounter"])
def test_the_small_processes_load_without_any_library(module):
    code = f"import sys; sys.path.append({str(PACKAGE.parent)!r}); import vsysfs.{module}"
    assert subprocess.run([sys.executable, "-I", "-S", "-c", code]).returncode == 0
