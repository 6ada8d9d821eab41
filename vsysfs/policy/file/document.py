"""Parses YAML into plain lists, mappings and text, and keeps the line of every value.

Scalars stay text, and each key's own rule reads them. Left to YAML, the label `1.10` and the id `1e10`
would become numbers, and lose their spelling.

Policies are often pasted from elsewhere, so this accepts UTF-16, a byte order mark, CRLF, curly quotes and
non-breaking spaces. It expands anchors and `<<`. It refuses repeated keys, tabs as indentation and a second
document.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from vsysfs.policy.file.files import MAX_BYTES
from vsysfs.policy.file.wording import Place, quoted

MAX_VALUES = 10_000  # keys and values, with each alias counted as all that it stands for
MAX_DEPTH = 16

_NULLS = ("", "~", "null", "Null", "NULL")
_CURLY = "\u201c\u201d\u201e\u2018\u2019"
# What word processors, chat programs and web pages make of YAML. Text in straight quotes is kept as it is.
_PASTED = re.compile(
    r"""(?P<kept>"[^"\n]*"|'[^'\n]*'|^ *\t)"""
    r"|(?<!\w)[\u201c\u201d\u201e](?P<double>[^\u201c\u201d\u201e\n]*)[\u201c\u201d]"
    r"|(?<!\w)[\u2018\u2019](?P<single>[^\u2018\u2019\n]*)\u2019"
    r"|(?P<spaces>[\t\u00a0\u2000-\u200a\u202f\u3000]+)"
    r"|[\u200b\u2060\ufeff]+"
)


class Malformed(Exception):
    """The file is not YAML that a policy can be read from. `line` says where."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@dataclass
class _Value:
    data: object
    line: int
    inner: dict[str | int, tuple[int, "_Value"]] = field(default_factory=dict)  # with the line of each key
    count: int = 1  # of keys and values, for MAX_VALUES
    size: int = 0  # of its text, for MAX_BYTES
    depth: int = 0


@dataclass(frozen=True)
class Document:
    _top: _Value

    @property
    def data(self) -> object:
        return self._top.data

    def line(self, place: Place) -> int:
        """Return the line of a value or, if it was left out, of the nearest thing that holds it."""
        line, value = self._top.line, self._top
        for step in place:
            if step not in value.inner:
                break
            line, value = value.inner[step]
        return line


def read_document(data: bytes) -> Document:
    """Parse a YAML file, or raise Malformed. The data of a file with nothing but comments is None."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Malformed(line, "this is not UTF-8 text; save the file as UTF-8") from None
    lines, numbers = _lines_that_count(text)
    text = "\n".join(lines) + "\n"
    try:
        return Document(_Builder(YAML(typ="safe", pure=True).parse(text), numbers).only_document())
    except ReaderError as error:
        line = numbers[text.count("\n", 0, error.position)]
        raise Malformed(line, f"the control character U+{error.character:04X} is not allowed") from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, lines, numbers) from None
    except (AssertionError, ValueError, OverflowError) as error:  # ruamel's, for `%YAML 1.9` and bad escapes
        raise Malformed(1, f"not valid YAML: {error}") from None


def _lines_that_count(text: str) -> tuple[list[str], list[int]]:
    """Return the lines that are neither blank nor comments, and their numbers.

    The parser would take seconds over a megabyte of such lines.
    """
    lines, numbers = [], []
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.lstrip()[:1] not in ("", "#"):
            lines.append(_PASTED.sub(_as_typed, line.rstrip()))
            numbers.append(number)
            if len(lines) > MAX_VALUES:
                raise Malformed(number, f"more than {MAX_VALUES:,} lines, without blank ones and comments")
    return lines, numbers


def _as_typed(found: re.Match[str]) -> str:
    """Return the plain quotes or spaces that replace a match of `_PASTED`."""
    if found.lastgroup in ("double", "single"):
        return "'" + found[found.lastgroup].replace("'", "''") + "'"
    return found["kept"] or " " * len(found["spaces"] or "")


def _syntax_error(error: MarkedYAMLError, lines: list[str], numbers: list[int]) -> Malformed:
    at = min((error.problem_mark or error.context_mark).line, len(lines) - 1)
    opened = numbers[min(error.context_mark.line, at) if error.context_mark else at]
    context = error.context or ""
    problem = f"not valid YAML: {error.problem}"
    if lines[at].lstrip(" ").startswith("\t"):
        problem = "a tab indents this line; YAML allows only spaces there"
    elif lines[at].startswith("```"):
        problem = "this is Markdown's code fence, not YAML; remove the ``` lines"
    elif "alias" in context:
        problem = "a value that starts with * must be in quotes"
    elif "simple key" in context:
        return Malformed(opened, "not valid YAML: a key needs ': ' after it")
    elif "flow" in context or "quoted" in context:
        problem += f"; check the bracket or quote that opens on line {opened}"
    elif "block" in context or "not allowed here" in problem:
        problem += "; check the indentation, and that a space follows each key's colon"
    return Malformed(numbers[at], problem)


class _Builder:
    """Builds values from the parser's events, and gives a file up as soon as it passes a limit."""

    def __init__(self, stream: Iterator[events.Event], numbers: list[int]) -> None:
        self._stream = stream
        self._numbers = numbers
        self._anchors: dict[str, _Value] = {}
        self._count = self._size = 0

    def only_document(self) -> _Value:
        top = _Value(None, 1)
        for event in self._stream:
            if isinstance(event, events.NodeEvent):
                value = self._value(event, 0)
                if value.data is not None:
                    if top.data is not None:
                        raise Malformed(value.line, "a second document starts here; a policy is just one")
                    top = value
        return top

    def _value(self, event: events.NodeEvent, depth: int) -> _Value:
        line = self._numbers[min(event.start_mark.line, len(self._numbers) - 1)]
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                problem = f"no anchor {quoted(event.anchor)} is complete above this alias"
                raise Malformed(line, f"{problem}; a glob that starts with * must be in quotes")
            value = self._anchors[event.anchor]
            self._count_against_limits(line, value.count, value.size, depth + value.depth)
            return value
        tag = getattr(event, "tag", None)
        if tag and not tag.startswith("tag:yaml.org,2002:"):
            raise Malformed(line, f"{quoted(tag)} is a YAML tag; to leave a device out, use `exclude`")
        count, size = self._count, self._size
        if isinstance(event, events.ScalarEvent):
            text = event.value
            # Text such as `0, 1` may stand for a list, so each of its words counts as a value.
            self._count_against_limits(line, 1 + text.count(",") + text.count(" "), len(text), depth)
            if not event.style and text.startswith(tuple(_CURLY)):
                raise Malformed(line, f"{quoted(text)} starts with a curly quote; use straight quotes")
            value = _Value(None if not event.style and text in _NULLS else text, line)
        else:
            self._count_against_limits(line, 1, 0, depth)
            items = self._items(depth + 1)
            value = (
                _mapping(items, line) if isinstance(event, events.MappingStartEvent) else _list(items, line)
            )
            value.depth = 1 + max((inner.depth for _, inner in value.inner.values()), default=0)
        value.count, value.size = self._count - count, self._size - size
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _items(self, depth: int) -> Iterator[_Value]:
        while isinstance(event := next(self._stream), events.NodeEvent):
            yield self._value(event, depth)

    def _count_against_limits(self, line: int, count: int, size: int, depth: int) -> None:
        self._count += count
        self._size += size
        if depth > MAX_DEPTH:
            raise Malformed(line, f"nested more than {MAX_DEPTH} levels deep")
        if self._count > MAX_VALUES:
            raise Malformed(line, f"more than {MAX_VALUES:,} keys and values, counting what aliases repeat")
        if self._size > MAX_BYTES:
            raise Malformed(line, "larger than 1 MiB, counting what aliases repeat")


def _list(items: Iterator[_Value], line: int) -> _Value:
    values = list(items)
    return _Value([item.data for item in values], line, {n: (v.line, v) for n, v in enumerate(values)})


def _mapping(items: Iterator[_Value], line: int) -> _Value:
    own: dict[str | int, tuple[int, _Value]] = {}
    for key in items:
        if not isinstance(key.data, str):
            raise Malformed(key.line, "a key must be text; is a template's {{ }} or a stray colon left here?")
        if key.data in own:
            raise Malformed(key.line, f"the key {quoted(key.data)} is repeated from line {own[key.data][0]}")
        own[key.data] = key.line, next(items)
    if "<<" in own:
        at, merged = own.pop("<<")
        for source in [v for _, v in merged.inner.values()] if isinstance(merged.data, list) else [merged]:
            if not isinstance(source.data, dict):
                raise Malformed(at, "<< takes a mapping, or a list of them")
            own = source.inner | own
    return _Value({key: value.data for key, (_, value) in own.items()}, line, own)
