"""Reads the files that users write, within one limit on their size."""

from pathlib import Path

from vsysfs.base.errors import BadInput, describe

MAX_BYTES = 1024 * 1024


def read_limited(path: Path, kind: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read the {kind}: {describe(error)}") from None
    check_size(data, path, kind)
    return data


def check_size(data: bytes, path: Path, kind: str) -> None:
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path}: larger than 1 MiB, the limit for a {kind}")
