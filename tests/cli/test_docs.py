"""The manual of the commands, its picture and the schema say what the commands do today."""

import re
import shlex
from pathlib import Path

import typer

from vsysfs.cli.app import build_app

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "commands.md").read_text()


def test_the_examples_print_what_the_manual_shows_and_draw_its_picture(vsysfs, h100, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("site.yaml").write_text(re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1])
    examples = re.findall(r"^\$ vsysfs ([^\n]*)\n(.*?)(?=^\$ |^```)", MANUAL, re.DOTALL | re.MULTILINE)
    assert len(examples) >= 5
    for command, shown in examples:
        out = vsysfs(*(h100 if word == "h100" else word for word in shlex.split(command))).out
        pattern = ".*".join(map(re.escape, re.split(r"(?m)^\.\.\.\n", shown)))
        assert re.fullmatch(pattern, out, re.DOTALL), f"{command} prints:\n{out}"
    assert Path("view.svg").read_text() == (DOCS / "view.svg").read_text(), (
        f"copy {tmp_path}/view.svg to docs/"
    )


def test_every_command_has_its_usage_with_its_options():
    usage = {}
    for name, rest in re.findall(r"^    vsysfs (\w+)(.*(?:\n {8}.*)*)", MANUAL, re.MULTILINE):
        usage.setdefault(name, set()).update(re.findall(r"--\w[\w-]*", rest))
    assert usage == {
        name: {
            option
            for parameter in command.params
            if not getattr(parameter, "hidden", False)
            for option in parameter.opts
            if option.startswith("--")
        }
        for name, command in typer.main.get_command(build_app()).commands.items()
        if not command.hidden
    }


def test_the_host_described_in_python_builds(vsysfs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (DOCS / "hosts.md").read_text(), re.DOTALL)[1], {})
    assert vsysfs("devices", "--host", "my-host").out.startswith("2 GPUs, 0 NVSwitches, 6 RDMA ports")


def test_the_schema_in_the_docs_is_current(vsysfs):
    assert vsysfs("schema").out == (DOCS / "policy.schema.json").read_text(), (
        "vsysfs schema > docs/policy.schema.json"
    )
