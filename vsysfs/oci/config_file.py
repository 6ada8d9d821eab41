"""Reads a container's config.json as leniently as runc does, so that whatever runc starts can have a view."""

import json
import os
import re
from typing import Any

from vsysfs.base.errors import Failure
from vsysfs.base.json_size import most_values
from vsysfs.oci.container import Config

MAX_BYTES = 16 << 20
MAX_VALUES = 500_000
_MAX_DEPTH = 32  # nothing that we read lies deeper than 6
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[][{}]', re.DOTALL)

_HOOKS = [{"path": str, "args": [str]}]
_DEVICE = {"type": str, "major": int, "minor": int}
#: The types of the parts that we read. The key `str` stands for any key.
_SHAPE = {
    "annotations": {str: str},
    "hooks": {"prestart": _HOOKS, "createRuntime": _HOOKS},
    "linux": {
        "devices": [_DEVICE],
        "resources": {"devices": [{**_DEVICE, "access": str}]},
        "maskedPaths": [str],
        "readonlyPaths": [str],
    },
    "mounts": [{"destination": str, "source": str, "type": str, "options": [str]}],
    "process": {"env": [str]},
    "root": {"path": str},
}


def read_config(fd: int, *, limited: bool = True) -> Config:
    """Return the config in a file. Raises Failure.

    With `limited`, a very large config is refused, to protect the daemon's memory. The hook needs no limit,
    because it serves only that one container.
    """
    size = os.fstat(fd).st_size
    if limited and size > MAX_BYTES:
        raise Failure(f"its config is over {MAX_BYTES >> 20} MiB")
    data = os.pread(fd, size, 0)
    if limited and most_values(data) > MAX_VALUES:
        raise Failure(f"its config has more than {MAX_VALUES:,} commas and brackets")
    text, decoder = data.decode(errors="replace").lstrip(), json.JSONDecoder()
    try:
        try:
            value = decoder.raw_decode(text)[0]  # runc too stops after the first value
        except RecursionError:  # runc takes 10,000 levels
            value = decoder.raw_decode(_without_deep_parts(text))[0]
    except ValueError as error:
        raise Failure(f"its config is not JSON: {error}") from None
    config: Config = _checked(value, _SHAPE, "config")
    return config


def _without_deep_parts(text: str) -> str:
    """Return JSON with null in place of each array or object that is nested too deeply."""
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
            if depth == _MAX_DEPTH:
                kept.append(text[start : token.start()])
                start = len(text)
        elif token[0] in ("]", "}"):
            if depth == _MAX_DEPTH:
                start = token.end()
            depth = max(depth - 1, 0)
    return "null".join([*kept, text[start:]])


def _checked(value: Any, shape: Any, where: str) -> Any:
    """Return `value` without its nulls, which runc takes for absent. Raises Failure for a wrong type."""
    if isinstance(shape, dict) and isinstance(value, dict):
        return {
            _whole_characters(key): _checked(item, shape.get(key, shape.get(str)), f"{where}.{key}")
            for key, item in value.items()
            if item is not None
        }
    if isinstance(shape, list) and isinstance(value, list):
        return [_checked(item, shape[0], where) for item in value if item is not None]
    if shape is str and isinstance(value, str):
        return _whole_characters(value)
    if shape is None or (shape is int and isinstance(value, int)):
        return value
    raise Failure(f"its {where[:100]} has a value of the wrong type")


def _whole_characters(text: str) -> str:
    """Replace lone surrogates such as \\ud800, which JSON allows but UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
