"""Readers of a policy's values. Each turns what a user typed into its one clean form, or raises Mistake."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from vsysfs.policy.file.wording import Mistake, near_match, quoted

T = TypeVar("T", covariant=True)
Schema = dict[str, Any]

SCALAR: Schema = {"type": ["string", "number", "boolean"]}
_NUMBER: Schema = {"type": "number", "minimum": 0}  # what YAML 1.1 makes of an unquoted address
_HEX = "[0-9a-fA-F]"
_ADDRESS = rf"(?:(?:0[xX])?({_HEX}{{1,8}}):)?({_HEX}{{1,2}}):([01]?{_HEX})\.([0-7])"
_PCI_ID = rf"(?:0[xX])?({_HEX}{{1,4}}):(?:0[xX])?({_HEX}{{1,4}})"
_RANGE = r"([0-9]{1,4})(?:-([0-9]{1,4}))?"
_RATE = r"([0-9]{1,5}(?:\.[0-9]{1,3})?)(?: ?[Gg](?:b(?:E|ps|(?:it)?(?:/s(?:ec)?)?))?)?"
_RDMA_NAME = r"[\w*?\[][\w.:*?\[\]!@+-]*"
_MAX_NAME = 100
_PARTITION_BITS = 0x7FFF  # of a pkey; the top bit tells full from limited membership
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_TRUE, _FALSE = ("true", "yes", "on", "y", "1"), ("false", "no", "off", "n", "0")
#: The count that stands for `nearest: true`: every port that ties for the best.
ALL_NEAREST = 0
GPU_FORMS = "an index (2), a range (0-3), a minor (nvidia2), GPU-<uuid>, a PCI address"
RDMA_FORMS = "mlx5_0, mlx4_0:2 (one port), a glob, a PCI address, a netdev's name"


@dataclass(frozen=True)
class Reader(Generic[T]):
    """How to read one kind of value, and what the JSON Schema allows for it.

    The schema helps an editor. It may pass what `read` refuses, since `vsysfs check` has the last word.
    """

    read: Callable[..., T]
    plain: Schema  # the words that an editor offers, or the values that are not text
    pattern: str = ""  # a regular expression for any other text that is allowed

    @property
    def schema(self) -> Schema:
        return either(self.plain, _matching(f"^({self.pattern})$")) if self.pattern else self.plain


def _reader(plain: Schema, pattern: str = "") -> Callable[[Callable[[object], T]], Reader[T]]:
    return lambda read: Reader(read, plain, pattern)


def either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _matching(pattern: str) -> Schema:
    return {"type": "string", "pattern": pattern}


def _any_case(*words: str) -> str:
    """Return a pattern for these words in any case, for which JSON Schema has no flag."""
    return re.sub("[A-Za-z]", lambda letter: f"[{letter[0].lower()}{letter[0].upper()}]", "|".join(words))


_FLAG_WORDS = _any_case(*filter(str.isalpha, _TRUE + _FALSE))


def refusal(value: object, allowed: str, words: Sequence[str] = ()) -> Mistake:
    """Return a Mistake that says what is allowed in place of `value`, and suggests a similar word."""
    if value is None or value == "":
        return Mistake(f"has no value; allowed: {allowed}")
    if GPU_FORMS in allowed and re.fullmatch(r"gpu-[0-9a-f]{0,7}", str(value).lower()):
        # If short UUIDs were allowed, GPU-2, meant as an index, would name a GPU whose UUID starts with 2.
        return Mistake(
            f"{quoted(value)} is too short: a UUID needs its first 8 hex digits; an index is 2 or GPU2"
        )
    hint = near_match(value, words) if isinstance(value, str) else ""
    if str(value).lower() in _FALSE and (off := {"none", "never"}.intersection(words)):
        hint = f"; did you mean '{off.pop()}'?"
    return Mistake(f"{quoted(value)} is not allowed; allowed: {allowed}{hint}")


def text(value: object, allowed: str = "text") -> str:
    if value is None or isinstance(value, dict | list) or not str(value).strip():
        raise refusal(value, allowed)
    if _CONTROL.search(str(value).strip()):
        raise Mistake(f"{quoted(value)} holds a line break or a control character")
    return str(value).strip()


def one_of(*words: str, **aliases: str) -> Reader[str]:
    """Return a reader of these words, and of `aliases` for them, in any case."""
    meanings = {word.lower(): word for word in words} | aliases

    def read(value: object) -> str:
        if isinstance(value, str) and (word := meanings.get(value.strip().lower())):
            return word
        raise refusal(value, ", ".join(words), words)

    return Reader(read, {"enum": [*words, *aliases]}, _any_case(*meanings))


@_reader({"enum": [True, False, 0, 1]}, _FLAG_WORDS)
def flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise refusal(value, "true, false", ("true", "false"))
    return word in _TRUE


@_reader({"enum": ["auto", True, False, 0, 1]}, f"{_any_case('auto')}|{_FLAG_WORDS}")
def flag_or_auto(value: object) -> bool | Literal["auto"]:
    word = str(value).strip().lower()
    if word not in ("auto", *_TRUE, *_FALSE):
        raise refusal(value, "auto, true, false", ("auto", "true", "false"))
    return "auto" if word == "auto" else word in _TRUE


def list_of(reader: Reader[T], *, split: bool = True) -> Reader[tuple[T, ...]]:
    """Return a reader of a list, a lone value or, with `split`, values with commas or spaces between them."""

    def read_all(value: object) -> tuple[T, ...]:
        found: list[T] = []
        for position, item in enumerate(value if isinstance(value, list | tuple) else [value]):
            parts: Sequence[object] = (
                item.replace(",", " ").split() if split and isinstance(item, str) else []
            )
            try:
                found += [reader.read(part) for part in parts or [item]]
            except Mistake as mistake:
                raise Mistake(str(mistake), *([position] if isinstance(value, list) else [])) from None
        return tuple(found)

    item = reader.plain
    if reader.pattern:
        item = either(item, _matching(f"^[, ]*(({reader.pattern})([, ]+|$))+$"))
    return Reader(read_all, either(item, {"type": "array", "items": item}))


def as_address(word: str) -> str | None:
    """Return the kernel's spelling of a PCI address from sysfs, lspci or nvidia-smi; None for other text."""
    found = re.fullmatch(_ADDRESS, word)
    if not found:
        return None
    domain, bus, device, function = (int(part or "0", 16) for part in found.groups())
    return f"{domain:04x}:{bus:02x}:{device:02x}.{function}"


def as_range(word: str) -> range | None:
    """Return the numbers that `2` or `0-3` stands for; None for other text."""
    found = re.fullmatch(_RANGE, word.replace("\u2013", "-"))
    return (range(int(found[1]), int(found[2] or found[1]) + 1) or None) if found else None


def as_gpu_name(word: str) -> str | None:
    """Return the clean spelling of a GPU's name, which tells an index from a minor; None for other text."""
    if indexes := as_range(re.sub(r"(?i)^gpu(?=[0-9]+$)", "", word)):  # as `devices` prints an index
        return str(indexes[0]) if len(indexes) == 1 else f"{indexes[0]}-{indexes[-1]}"
    if minor := re.fullmatch(r"(?:/dev/)?nvidia([0-9]{1,3})", word.lower()):
        return f"nvidia{int(minor[1])}"
    if uuid := re.fullmatch(r"gpu-([0-9a-f]{8}[0-9a-f-]{0,28})", word.lower()):
        return f"GPU-{uuid[1]}"
    return as_address(word)


@_reader(_NUMBER, _ADDRESS)
def address(value: object) -> str:
    if not (found := as_address(text(value, "a PCI address"))):
        raise refusal(value, "a PCI address, such as 0000:18:00.0")
    return found


@_reader({"type": "integer", "minimum": 0}, _RANGE)
def numbers(value: object) -> range:
    if not (found := as_range(text(value, "a number"))):
        raise refusal(value, "a number (1) or a range (0-3)")
    return found


@_reader({"type": ["integer", "boolean"], "minimum": 0}, f"[0-9]+|{_FLAG_WORDS}")
def nearest(value: object) -> int | None:
    """Return how many ports each GPU gets: a count, ALL_NEAREST for true, or None for false."""
    word = str(value).strip().lower()
    if word in ("true", "yes", "false", "no"):
        return ALL_NEAREST if word in _TRUE else None
    if not re.fullmatch(r"0*[1-9][0-9]{0,2}", word):
        raise refusal(value, "how many ports each GPU gets, from 1 to 999, or true for all the nearest")
    return int(word)


_GPU_WORDS = f"(/dev/)?{_any_case('nvidia')}[0-9]+|{_any_case('gpu')}([0-9]+|-{_HEX}{{8}}[0-9a-fA-F-]*)"


@_reader(_NUMBER, f"{_RANGE}|{_ADDRESS}|{_GPU_WORDS}")
def gpu_name(value: object) -> str:
    if not (found := as_gpu_name(text(value, GPU_FORMS))):
        raise refusal(value, GPU_FORMS)
    return found


@_reader(_NUMBER, _RDMA_NAME)
def rdma_name(value: object) -> str:
    word = text(value, RDMA_FORMS)
    device, _, port = word.rpartition(":")
    if found := as_address(device):
        return f"{found}:{port}"
    if len(word) > _MAX_NAME or word.endswith(".") or not re.fullmatch(_RDMA_NAME, word, re.ASCII):
        raise refusal(value, RDMA_FORMS)
    return as_address(word) or word


@_reader(_NUMBER, f"(0[xX])?{_HEX}{{1,5}}")
def pkey(value: object) -> int:
    """Return a partition's number, without the bit that tells full from limited membership."""
    allowed = "a partition key from 0x0001 to 0xffff"
    word = text(value, allowed).lower()
    if re.fullmatch(r"[0-9]{2,4}", word):
        raise Mistake(f"{quoted(word)} could be decimal or hex; write 0x{word} or {int(word):#x}")
    number = 0
    if re.fullmatch(r"[0-9]{5}", word):
        number = int(word)
    elif re.fullmatch(r"(0x)?[0-9a-f]{1,4}", word):
        number = int(word, 16)
    if number > 0xFFFF or not number & _PARTITION_BITS:
        raise refusal(value, allowed)
    return number & _PARTITION_BITS


@_reader(_NUMBER, _PCI_ID)
def pci_id(value: object) -> tuple[int, int]:
    allowed = "vendor:device in hex, as `lspci -n` prints it, such as 1bcf:001c"
    if not (found := re.fullmatch(_PCI_ID, text(value, allowed))):
        raise refusal(value, allowed)
    return int(found[1], 16), int(found[2], 16)


@_reader({"type": "number", "exclusiveMinimum": 0}, _RATE)
def rate(value: object) -> float:
    """Return a rate in Gb/s. The unit may follow as sysfs or a data sheet spells it, but GB is bytes."""
    allowed = "a rate in Gb/s, such as 200"
    found = re.fullmatch(_RATE, text(value, allowed))
    if not (found and float(found[1])):
        raise refusal(value, allowed)
    return float(found[1])


@_reader(SCALAR)
def glob(value: object) -> str:
    return text(value, "a glob, or a list of them ('*' for any value)")


@_reader(SCALAR)
def hostname(value: object) -> str:
    """Read a glob for a node's name. Refuse a Slurm host list, which as a glob would match other nodes."""
    name = glob.read(value)
    if re.search(r"\[([0-9]{2,}-[0-9]+\]|[0-9]-[0-9]{2,}\]|[^\]]*$)", name):
        raise Mistake(
            f"{quoted(name)} looks like a host list, but in a glob [] stands for one character; "
            "for gpu[01-16] write ['gpu0[1-9]', 'gpu1[0-6]']"
        )
    return name


@_reader({"type": "object", "additionalProperties": list_of(glob).schema})
def globs_by_key(value: object) -> dict[str, tuple[str, ...]]:
    if not isinstance(value, dict):
        raise refusal(value, "`key: glob` pairs, such as {team: 'ml-*'}")
    found = {}
    for key, item in value.items():
        try:
            found[key] = ("",) if item == "" else list_of(glob, split=False).read(item)
        except Mistake as mistake:
            raise Mistake(str(mistake), key, *mistake.at) from None
    return found
