"""Runs `compare` in a sandbox or a guest, and brings its report back."""

import json
import sys
from types import SimpleNamespace

_PROGRAM = """
import json, sys
from vsysfs.twin.compare import compare
report = compare(*json.loads(sys.argv[1]))
known = {row: [[found.path, found.aspect] for found in all] for row, all in report.known.items()}
print(json.dumps(vars(report) | {"known": known, "faults": list(map(str, report.faults))}))
"""


def compare_argv(viewed, plain=(), skip=()):
    return [sys.executable, "-I", "-c", _PROGRAM, json.dumps([viewed, plain, None, skip], default=str)]


def parsed(output):
    return SimpleNamespace(**json.loads(output))


def compared(sandbox, viewed, plain=(), **options):
    return parsed(sandbox.run(compare_argv(viewed, plain), timeout=300, **options).stdout)
