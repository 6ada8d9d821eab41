"""What a daemon was started with.

The keeper passes it to every worker, whose code may be newer or older than its own: see compatible.py.
"""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

from vsysfs.base.typed_json import FIRST_SETTINGS, from_json, join, split

_ADDED = "added="


class Settings(NamedTuple):  # `dataclasses` would add a quarter to the keeper's start
    mode: Literal["serve", "mount", "run"]
    runtime_dir: str
    #: The runtime folder was made for this daemon alone, and goes with it.
    temporary: bool = False
    host: str | None = None  # the folder of a replayed host
    policy: str | None = None
    #: Where the mount is in the daemon's own namespace; None if it has a private one.
    mountpoint: str | None = None
    #: The one view of `mount` and `run`, as compatible.py saves an assignment.
    assignment: dict[str, Any] | None = None
    extra_gpus: Sequence[tuple[int, int]] = ()
    #: The command that the daemon lives for. It waits for a message on the descriptor "start".
    command_pid: int | None = None
    nri_socket: str | None = None
    metrics: str | None = None
    node: bool = False
    take_over: bool = False
    #: `serve --on-stop detach`.
    detach_on_stop: bool = False
    #: The pid of a worker that was started before the keeper, and the descriptor of its channel.
    early_worker: tuple[int, int] | None = None

    def to_arguments(self) -> list[str]:
        """Return the settings as words of a command line. The first release reads only the first word."""
        first, added = split(self._asdict(), FIRST_SETTINGS)
        return [json.dumps(first), _ADDED + json.dumps(added)]

    @classmethod
    def from_arguments(cls, words: Sequence[str]) -> "Settings":
        """Undo `to_arguments`. Other words may follow the first, and the first release adds no fields."""
        added = next((word.removeprefix(_ADDED) for word in words if word.startswith(_ADDED)), "{}")
        return cast(Settings, from_json(cls, join(json.loads(words[0]), json.loads(added))))
