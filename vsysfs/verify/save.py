"""Saves a report together with a capture of its host, for a bug report."""

import json
import os
import re
import socket
from dataclasses import replace
from pathlib import Path

from vsysfs.host.capture.collect import Snapshot, collect
from vsysfs.host.capture.identifiers import anonymize
from vsysfs.host.capture.output import write_archive
from vsysfs.host.tree import Host
from vsysfs.verify.report import Report

NAME = "verify.json"
_BLANK = "<identifier>"
#: Programs spell identifiers in their own ways, which a capture's table of replacements does not know.
_IDENTIFIER = (
    r"\.\.\.[0-9a-f:.-]+|[0-9a-f:.-]+\.\.\."  # what may be left of one where a long answer was cut
    r"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # a UUID
    r"|([0-9]{1,3}\.){3}[0-9]{1,3}"
    r"|[0-9a-f:]*::[0-9a-f:.]*|([0-9a-f]{1,4}:){3,}[0-9a-f]{1,4}"  # an IPv6 address, GID, GUID or MAC
    r"|[0-9a-f]{12,}"
)
_SHORTEST_VALUE = 4


def save_report(report: Report, host: Host, file: Path, *, keep_identifiers: bool) -> None:
    """Write a capture that `--host` replays, with the report's JSON beside its sys/."""
    snapshot = collect(host)
    if not keep_identifiers:
        original, snapshot = snapshot, anonymize(snapshot)
        report = _without_identifiers(report, _replaced_values(original, snapshot))
    snapshot.files[NAME] = json.dumps({"version": 1, **report.as_data()}, indent=2).encode() + b"\n"
    write_archive(snapshot, file)


def _replaced_values(original: Snapshot, anonymous: Snapshot) -> set[str]:
    """Return what the capture took for identifiers, such as serial numbers, and this machine's name."""
    kept = set(anonymous.files.values())
    values = {os.fsdecode(data).strip() for data in original.files.values() if data not in kept}
    name = socket.gethostname()
    return {value for value in values if len(value) >= _SHORTEST_VALUE} | {name, name.partition(".")[0]}


def _without_identifiers(report: Report, values: set[str]) -> Report:
    words = (
        rf"(?<![a-z0-9]){re.escape(value)}(?![a-z0-9])" for value in sorted(values, key=len, reverse=True)
    )
    pattern = re.compile("|".join([*words, _IDENTIFIER]), re.IGNORECASE)

    def blanked(names: list[str]) -> list[str]:
        return [pattern.sub(_BLANK, name) for name in names]

    return replace(
        report,
        views={name: blanked(devices) for name, devices in report.views.items()},
        checks=[replace(check, detail=pattern.sub(_BLANK, check.detail)) for check in report.checks],
        unproved=blanked(list(report.unproved)),
    )
