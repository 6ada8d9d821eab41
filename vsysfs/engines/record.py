"""Reads and writes installed.json, which records what `install` did so that it can be undone exactly.

Fields that this release does not know are kept.
"""

from typing import Literal

import pydantic

from vsysfs.base.errors import BadInput
from vsysfs.engines.files import Change, Files


class InstalledPart(pydantic.BaseModel, extra="allow"):
    on_error: str = "fail"
    changes: list[Change] = []


class InstallRecord(pydantic.BaseModel, extra="allow"):
    version: Literal[1] = 1
    runtime_dir: str | None = None
    policy: str | None = None
    parts: dict[str, InstalledPart] = {}  # the engines, and the service
    folders: list[str] = []  # those that were created


def read_record(files: Files, path: str) -> InstallRecord:
    try:
        return InstallRecord.model_validate_json(files.read(path) or "{}")
    except pydantic.ValidationError:
        raise BadInput(
            f"{files.shown(path)}: this is damaged, or from a later vsysfs; remove it to go on without it"
        ) from None


def write_record(files: Files, path: str, record: InstallRecord) -> None:
    # Only its owner may read it, because it quotes the engines' files, which can hold registry passwords.
    files.write(path, record.model_dump_json(indent=2) + "\n" if record.parts else None, 0o600)
