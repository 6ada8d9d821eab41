"""What a daemon was started with."""

from typing import Any, NamedTuple


class Settings(NamedTuple):  # `dataclasses` would add a quarter to the keeper's start
    """`vsysfs restart` passes these to the next release, so a new field needs a default."""

    runtime_dir: str
    #: The runtime folder was made for this daemon alone, and goes with it.
    temporary: bool = False
    #: The devices of the one view that `run` or `mount` has asked for, as an `Assignment` in JSON.
    only_view: dict[str, Any] | None = None
    host: str | None = None  # the folder of a replayed host
    policy: str | None = None
    #: The vendor and device ids that count as GPUs, for a daemon that reads no policy.
    extra_gpus: tuple[tuple[int, int], ...] = ()
    #: Where the mount is in the daemon's own namespace; None if it has a private one.
    mountpoint: str | None = None
    #: A line for standard output, once the daemon serves.
    greeting: str = ""
    nri_socket: str | None = None
    metrics: str | None = None
    node: bool = False
    #: Another daemon holds the runtime folder, and is to hand its connection over.
    take_over: bool = False
    #: `serve --on-stop detach`.
    detach_on_stop: bool = False

    @property
    def takes_containers(self) -> bool:
        """False for the daemon of `run` or `mount`, which saves nothing and ends with its one view."""
        return self.only_view is None
