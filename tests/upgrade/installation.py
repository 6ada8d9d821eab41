"""A Python environment with some version of vsysfs in it, which a test can replace in place."""

import compileall
import json
import os
import shutil
import site
import subprocess
import sysconfig
import tomllib
import venv
from pathlib import Path

from tests.support.needs import need, need_tool

#: The commit of the last release.
RELEASE = "95d7e71"
CHECKOUT = Path(__file__).parents[2]

# Starting Python takes most of a command's time, so this runs many in one process.
_RUN_EACH = """
import contextlib, io, json, runpy, sys
script, results = sys.argv[1], []
for args in json.load(sys.stdin):
    sys.argv, code = [script, *args], 0
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as end:
            code = end.code
    if code:
        sys.exit(f"vsysfs {' '.join(args)} exited with {code}")
    results.append(output.getvalue())
print(json.dumps(results))
"""


def release_source(folder):
    """Unpack the release's commit in `folder`."""
    # The tests run as root, also in a user's checkout.
    git = [need_tool("git"), "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT]
    archive = subprocess.run([*git, "archive", RELEASE], capture_output=True)
    need(
        archive.returncode == 0,
        f"git cannot read the release's commit {RELEASE}; a shallow clone needs `git fetch --unshallow` "
        f"({archive.stderr.decode().strip()})",
    )
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
    return _prepared(folder)


def checkout_source(folder, edit=None):
    """Copy this checkout's package to `folder`. `edit` may change the copy."""
    shutil.copytree(CHECKOUT / "vsysfs", folder / "vsysfs", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(CHECKOUT / "pyproject.toml", folder)
    if edit:
        edit(folder / "vsysfs")
    return _prepared(folder)


def _prepared(folder):
    assert compileall.compile_dir(folder / "vsysfs", quiet=1)
    return folder


class Installation:
    """A virtual environment that borrows the libraries of the one that runs the tests, and needs no pip."""

    def __init__(self, folder, source):
        venv.create(folder, symlinks=True)
        self.folder, self.python, self.vsysfs = folder, folder / "bin/python", folder / "bin/vsysfs"
        self.package = Path(sysconfig.get_path("purelib", "venv", {"base": folder}), "vsysfs")
        (self.package.parent / "libraries.pth").write_text("\n".join(site.getsitepackages()))
        self.install(source)

    def install(self, source):
        """Replace the package and its scripts with those of `source`, as pip does."""
        shutil.rmtree(self.package, ignore_errors=True)
        shutil.copytree(source / "vsysfs", self.package, copy_function=os.link)
        project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
        for name, entry_point in project["scripts"].items():
            module, function = entry_point.split(":")
            script = self.folder / "bin" / name
            script.write_text(f"#!{self.python}\nfrom {module} import {function}\nexit({function}())\n")
            script.chmod(0o755)
        found = self.run(self.python, "-c", "import vsysfs; print(vsysfs.__path__[0])")
        assert found == f"{self.package}\n"

    def run(self, *argv, cwd="/", **options):
        """The output of a command that must succeed."""
        result = subprocess.run(argv, capture_output=True, text=True, cwd=cwd, **options)
        assert result.returncode == 0, f"{argv}:\n{result.stdout}{result.stderr}"
        return result.stdout

    def outputs(self, commands, **options):
        """The output of `vsysfs` for each list of arguments. All must succeed."""
        text = json.dumps([[str(word) for word in command] for command in commands])
        return json.loads(self.run(self.python, "-c", _RUN_EACH, self.vsysfs, input=text, **options))

    def reports(self, commands, **options):
        """What each of these commands prints with --json."""
        return [*map(json.loads, self.outputs([[*command, "--json"] for command in commands], **options))]

    def hooks(self, root):
        """The `hooks` of an OCI config, as `vsysfs install` writes them under the new folder `root`."""
        root.mkdir()
        self.run(self.vsysfs, "install", "crio", "--root", root)
        files = [json.loads(path.read_text()) for path in root.glob("etc/vsysfs/crio/hooks.d/*.json")]
        assert files
        return {stage: [file["hook"]] for file in files for stage in file["stages"]}
