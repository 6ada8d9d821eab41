"""One warning of `vsysfs check`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Concern:
    kind: str
    views: tuple[str, ...]
    devices: tuple[str, ...]
    message: str
