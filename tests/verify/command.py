"""Runs `vsysfs verify`, with its views whole or broken, and reads its report."""

import json
from dataclasses import dataclass
from pathlib import Path

from tests.support.sandbox import VSYSFS


def breaking(script):
    """Return the variables under which each view of `verify` is first changed by a shell script."""
    return {"PYTHONPATH": str(Path(__file__).with_name("broken_view")), "BREAK_VIEW": script}


def serving(policy):
    """Return the variables under which `verify` gets this policy's view in place of each of its own."""
    return breaking("true") | {"OTHER_POLICY": str(policy)}


def beside_cpus(device, mask):
    """Return a script after which a device is near other CPUs. hwloc asks the first bridge on its way."""
    paths = [device.function.path, "/".join(device.function.path.split("/")[:3])]
    return "\n".join(with_value(f"/sys/{path}/local_cpus", mask) for path in paths)


def without_node(path):
    """Return a script after which a node does not open."""
    return f"mount --bind -o nodev {path} {path}"


def with_value(path, value):
    """Return a script after which a file of /sys has another value."""
    return f'file=$(mktemp -p /run); echo {value} >"$file"; mount --bind "$file" {path}'


@dataclass(frozen=True)
class Verified:
    exit_code: int
    report: dict

    def results(self, program):
        """Return the set of a program's results over all the views."""
        return {check["result"] for check in self.report["checks"] if check["program"] == program}

    @property
    def differences(self):
        """The first difference of each program that has one."""
        checks = reversed(self.report["checks"])
        return {check["program"]: check["detail"] for check in checks if check["result"] == "differs"}

    def detail(self, program):
        return next(check["detail"] for check in self.report["checks"] if check["program"] == program)


def verified(sandbox, *arguments, programs=(), command=(), **options):
    chosen = [f"--program={name}" for name in programs]
    argv = [VSYSFS, "verify", "--json", *arguments, *chosen, *(["--", *command] if command else [])]
    done = sandbox.run(argv, check=False, timeout=280, **options)
    assert done.stdout and "Traceback" not in done.stderr, done.stderr
    return Verified(done.returncode, json.loads(done.stdout))
