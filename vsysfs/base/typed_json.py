"""Turns dataclasses and named tuples into JSON values, and back.

A reader passes over the fields that it does not know. So a new field of something that is saved needs only
a default, which must suit a view that is already running.
"""

import types
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints


def to_json(value: Any) -> Any:
    """Return `value` with its dataclasses and named tuples as dicts, and its sets as sorted lists."""
    if hasattr(value, "__match_args__"):
        return {name: to_json(getattr(value, name)) for name in value.__match_args__}
    if isinstance(value, tuple):
        return tuple(map(to_json, value))
    return sorted(value) if isinstance(value, frozenset) else value


@cache
def _shape_of(kind: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any] | None]:
    """Return a type's origin and arguments and, for a dataclass or a named tuple, the types of its fields."""
    has_fields = hasattr(kind, "__match_args__")
    return get_origin(kind), get_args(kind), get_type_hints(kind) if has_fields else None


def from_json(kind: Any, value: Any) -> Any:
    """Return a saved value as the type `kind`, without the fields that this release does not know.

    Raises TypeError or ValueError if it does not fit. pydantic could do this, but the keeper uses only the
    standard library, and jobs' reads would wait while a new worker imports pydantic.
    """
    if type(value) is kind:
        return value
    origin, parts, hints = _shape_of(kind)
    if hints is not None and isinstance(value, dict):
        return kind(**{name: from_json(hints[name], value[name]) for name in value if name in hints})
    if origin in (Union, types.UnionType):  # X | None
        return None if value is None else from_json(parts[0], value)
    if origin in (dict, Mapping) and isinstance(value, dict):
        return {key: from_json(parts[1], item) for key, item in value.items()}
    if origin is tuple and ... not in parts and isinstance(value, list):
        return tuple(from_json(part, item) for part, item in zip(parts, value, strict=True))
    if origin in (tuple, frozenset, Sequence) and isinstance(value, list):
        items = (from_json(parts[0], item) for item in value)
        return frozenset(items) if origin is frozenset else tuple(items)
    if kind is Any or (value in parts if origin is Literal else origin is None and isinstance(value, kind)):
        return value
    raise TypeError(f"expected {getattr(kind, '__name__', kind)}, not {value!r}")
