"""What a daemon was started with.

The keeper passes it to every worker, whose code may be newer than its own.
"""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Settings:
    mode: Literal["serve", "mount", "run"]
    runtime_dir: str
    #: The runtime folder was made for this daemon alone, and goes with it.
    temporary: bool = False
    host: str | None = None  # the folder of a replayed host
    policy: str | None = None
    #: Where the mount is in the daemon's own namespace; None if it has a private one.
    mountpoint: str | None = None
    #: The one view of `mount` and `run`, as state.py saves an assignment.
    assignment: dict[str, Any] | None = None
    extra_gpus: Sequence[tuple[int, int]] = ()
    #: The command that the daemon lives for. It waits for a message on the descriptor "start".
    command_pid: int | None = None
    nri_socket: str | None = None
    metrics: str | None = None
    node: bool = False
    take_over: bool = False

    def dumps(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def loads(cls, text: str) -> "Settings":
        return cls(**json.loads(text))
