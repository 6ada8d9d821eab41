"""The containers that were left alone. A later worker, with a later policy, must not judge them again."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from vsysfs.base.memory_files import StateFiles


class SkippedContainers:
    """An empty file for each, named by its id."""

    def __init__(self, runtime_dir: str, files: StateFiles | None = None) -> None:
        self._folder, self._files = Path(runtime_dir, "skipped"), files or StateFiles()

    def ids(self) -> list[str]:
        return [unquote(name) for name in self._files.names(self._folder)]

    def add(self, id: str) -> None:
        with suppress(OSError):  # no reason to stop a container
            self._files.replace(self._folder / quote(id, safe=""), b"")

    def discard(self, id: str) -> None:
        self._files.remove(self._folder / quote(id, safe=""))
