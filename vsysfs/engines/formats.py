"""Reads and edits other programs' JSON and TOML files, without changing their other settings."""

import contextlib
import json
import tomllib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import tomlkit
from tomlkit.exceptions import TOMLKitError

from vsysfs.base.errors import BadInput, describe
from vsysfs.engines.files import Files

Table = dict[str, Any]
_T = TypeVar("_T")
_KINDS: dict[type, str] = {dict: "a table of keys", list: "a list", str: "a string", int: "a number"}


class ConfigFile:
    """The parsed content of a file. `name` is for messages."""

    def __init__(self, name: str, data: Any) -> None:
        if not isinstance(data, dict):
            raise BadInput(f"{name}: expected {_KINDS[dict]}")
        self.name = name
        self.data: Table = data

    def get(self, kind: type[_T], *keys: str) -> _T | None:
        """Return the value at `keys`, or None. Raises BadInput if it is not of this `kind`."""
        value: Any = self.data
        for depth, key in enumerate(keys, 1):
            value = value.get(key)
            if value is None:
                return None
            expected = kind if depth == len(keys) else dict
            if not isinstance(value, expected):
                raise BadInput(f"{self.name}: {'.'.join(keys[:depth])} must be {_KINDS[expected]}")
        return cast(_T, value)

    def make(self, kind: type[_T], *keys: str) -> _T:
        """Return the list or table at `keys`, which is added if it is missing."""
        found = self.get(kind, *keys)
        if found is None:
            parent = self.make(dict, *keys[:-1]) if keys[1:] else self.data
            found = parent[keys[-1]] = kind()
        return found

    def drop_empty(self, *keys: str) -> None:
        """Remove the list or table at `keys` if it is empty, and then its parents likewise."""
        for depth in range(len(keys), 0, -1):
            parent = self.get(dict, *keys[: depth - 1]) or {}
            if parent.get(keys[depth - 1]) in ([], {}):
                del parent[keys[depth - 1]]


def text_of(files: Files, path: str) -> str:
    """Return a file's text without a byte order mark. A missing file is empty."""
    return (files.read(path) or "").removeprefix("\ufeff")


def read_json(files: Files, path: str) -> ConfigFile:
    try:
        data = json.loads(text_of(files, path).strip() or "{}", object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{files.shown(path)}: not valid JSON: {describe(error)}") from None
    return ConfigFile(files.shown(path), data)


def write_json(files: Files, path: str, data: Table) -> None:
    """Write `data`, unless the file holds it already in some layout."""
    if files.read(path) is None or read_json(files, path).data != data:
        files.write(path, json.dumps(data, indent=2) + "\n")


def read_toml(files: Files, path: str) -> ConfigFile:
    return parse_toml(files.shown(path), files.read(path))


def parse_toml(name: str, text: str | None) -> ConfigFile:
    try:
        return ConfigFile(name, tomllib.loads((text or "").removeprefix("\ufeff")))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{name}: not valid TOML: {describe(error)}") from None


def edit_toml(files: Files, path: str, keys: Sequence[str], change: Callable[..., None], *args: Any) -> None:
    """Call `change(table, *args)` on the table at `keys`, which is added if missing. Comments stay."""
    wanted = read_toml(files, path)
    text = text_of(files, path)
    if wanted.get(dict, *keys) is None:
        text += f"\n[{'.'.join(tomlkit.key(key).as_string() for key in keys)}]\n"
    change(wanted.make(dict, *keys), *args)
    if wanted.data == read_toml(files, path).data:
        return
    with contextlib.suppress(TOMLKitError, tomllib.TOMLDecodeError):
        table: Any = (document := tomlkit.parse(text))
        for key in keys:
            table = table[key]
        change(table, *args)
        # TOML can spread a table over a file in many ways, and tomlkit may edit some of them wrongly. So
        # write the result only if it parses to the data that we wanted.
        if tomllib.loads(text := document.as_string()) == wanted.data:
            files.write(path, text)
            return
    raise BadInput(f"{wanted.name}: cannot edit {'.'.join(keys)} as it is written; give it a [table] header")


def add_items(table: Table, key: str, items: Sequence[str]) -> None:
    for item in items:
        if key not in table:
            table[key] = [item]
        elif item not in table[key]:
            table[key].append(item)


def remove_items(table: Table, key: str, items: Sequence[str]) -> None:
    for item in items:
        if item in table.get(key, ()):
            table[key].remove(item)


def _without_repeats(pairs: list[tuple[str, Any]]) -> Table:
    table: Table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is repeated")
        table[key] = value
    return table
