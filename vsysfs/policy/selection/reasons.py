"""Writes a rule's keys as text, which messages cite as the reason why a view lacks a device."""

from vsysfs.policy.file.model import Filter, Selection
from vsysfs.policy.file.values import ALL_NEAREST

KEYS = ("gpus", "rdma", "nvswitches", "imex_channels", "umad", "peermem", "peer_stubs")
_DEFAULTS = {"umad": "only if granted", "peermem": "auto", "peer_stubs": "auto"}


def rule_text(rule: Selection, key: str) -> str:
    """Return a key's value, much as the policy has it."""
    value = getattr(rule, key, None)
    if value is None:
        return _DEFAULTS[key]
    if value == "auto" and key == "nvswitches":
        return "auto (shown with two GPUs or more, or if granted)"
    return _text(value)


def _filter_text(key: str, value: object) -> str:
    if key == "pkey" and isinstance(value, tuple):
        return _text(tuple(f"{pkey:#06x}" for pkey in value))
    if key == "pci_id" and isinstance(value, tuple):
        return _text(tuple(f"{vendor:04x}:{device:04x}" for vendor, device in value))
    if key == "min_rate":
        return f"{value:g}"
    return _text(True if key == "nearest" and value == ALL_NEAREST else value)


def _text(value: object) -> str:
    if isinstance(value, Filter):
        parts = [
            f"{field.alias or name}: {_filter_text(name, getattr(value, name))}"
            for name, field in type(value).model_fields.items()
            if getattr(value, name) != field.default
        ]
        return "{" + ", ".join(parts) + "}"
    if isinstance(value, tuple):
        return "[" + ", ".join(map(_text, value)) + "]"
    if isinstance(value, range):
        return str(value[0]) if len(value) == 1 else f"{value[0]}-{value[-1]}"
    return str(value).lower() if isinstance(value, bool) else str(value)
