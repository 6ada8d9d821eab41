"""The format of the files that a later daemon reads: JSON with a version, a checksum and the content."""

import json
import zlib
from typing import Any, TypeVar, cast

from vsysfs.base.errors import Failure
from vsysfs.base.typed_json import from_json, to_json

_T = TypeVar("_T")


def _checksum(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def pack(value: object, version: int) -> bytes:
    content = to_json(value)
    return json.dumps({"version": version, "checksum": _checksum(content), "content": content}).encode()


def unpack(data: bytes, kind: type[_T], version: int, path: str) -> _T:
    """Return a file's content as the dataclass `kind`. Raises Failure, with `path`, if it does not fit."""
    try:
        saved = json.loads(data)
        if saved["version"] != version:
            raise Failure(
                f"the state file {path} has version {saved['version']}, and this release reads {version}"
            )
        content, added = saved["content"], saved.get("added", {})  # a view's file of version 1 has both parts
        is_whole = saved["checksum"] == _checksum(content)
        if is_whole and (not added or saved["added_checksum"] == _checksum(added)):
            return cast(_T, from_json(kind, _joined(content, added)))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise Failure(f"the state file {path} is damaged")


def _joined(content: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    both = {name: _joined(content[name], added[name]) for name in content.keys() & added.keys()}
    return added | content | both
