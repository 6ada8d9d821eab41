"""What Podman and CRI-O share: they read hooks from the folders that the setting `hooks_dir` names.

We give each engine a folder of its own. The standard folder would not do, because both read it, and CRI-O
refuses the stage `precreate` that Podman needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vsysfs.engines.files import Files
from vsysfs.engines.formats import add_items, edit_toml, read_json, read_toml, remove_items, write_json
from vsysfs.engines.wiring import HEADER, Hook
from vsysfs.oci.hook_entry import is_ours

STANDARD_FOLDER = "/usr/share/containers/oci/hooks.d"


@dataclass(frozen=True)
class ListSetting:
    """A setting whose value is a list, in a series of TOML files. The last file that sets it wins."""

    files: Files
    keys: tuple[str, ...]
    editable: Sequence[str]
    drop_in: str  # the file to create if no editable one sets it
    default: Sequence[str] = ()
    inherited: Sequence[str] = ()  # files that come first, and are not ours to edit

    def value(self) -> list[str]:
        value = list(self.default)
        for path in [*self.inherited, *self.editable]:
            if (items := self._items_in(path)) is not None:
                kept = value if {"append": True} in items else []
                value = kept + [item for item in items if isinstance(item, str)]
        return value

    def add(self, item: str) -> None:
        if setters := [path for path in self.editable if self._items_in(path) is not None]:
            path, items = setters[-1], [item]
        else:
            path, items = self.drop_in, [*self.value(), item]
            self.files.write(path, self.files.read(path) or HEADER)
        edit_toml(self.files, path, self.keys[:-1], add_items, self.keys[-1], items)

    def remove(self, item: str) -> None:
        for path in self.editable:
            if item in (self._items_in(path) or ()):
                edit_toml(self.files, path, self.keys[:-1], remove_items, self.keys[-1], [item])

    def _items_in(self, path: str) -> list[Any] | None:
        return read_toml(self.files, path).get(list, *self.keys)


class HooksFolder:
    """Our folder of hook files for one engine, and the engine's `hooks_dir`, which must name it."""

    def __init__(self, path: str, hooks_dir: ListSetting) -> None:
        self.path, self._hooks_dir, self._files = path, hooks_dir, hooks_dir.files

    def add(self, hooks: dict[str, Hook]) -> None:
        # Hooks run in the order of their files' names. Ours starts with zz, because it must see the nodes
        # that other hooks make. A user's file has the same name as the machine's, and so replaces it.
        for stage, hook in hooks.items():
            content = {"version": "1.0.0", "hook": hook, "when": {"always": True}, "stages": [stage]}
            write_json(self._files, f"{self.path}/zz-vsysfs-{stage}.json", content)
        self._hooks_dir.add(self.path)

    def remove(self) -> None:
        self._hooks_dir.remove(self.path)
        for path in self._files.matching(f"{self.path}/zz-vsysfs-*.json"):
            self._files.write(path, None)

    def find(self) -> tuple[list[Hook], list[str]]:
        files = [read_json(self._files, path) for path in self._files.matching(f"{self.path}/*.json")]
        hooks = [hook for file in files if is_ours(hook := file.get(dict, "hook") or {})]
        if hooks and self.path not in self._hooks_dir.value():
            return [], [f"its hooks_dir no longer names {self.path}"]
        return hooks, []
